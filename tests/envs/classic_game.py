"""A classic environment for any release."""

import asyncio
import os

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI

OLD = not hasattr(vf.Environment, "run_group")


def rows(numbers):
    prompts = [[{"role": "user", "content": f"Question {number}"}] for number in numbers]
    return Dataset.from_dict({"prompt": prompts, "answer": list(numbers), "info": [{"tag": "kept"}] * len(numbers)})


def replies(completion):
    return [message["content"] for message in completion if message["role"] == "assistant"]


def exact(completion, answer, info, **kwargs):
    if replies(completion)[-1] == "crash":
        raise ConnectionError("the scorer broke")
    return answer + len(replies(completion)[-1].strip()) / 10 if info["tag"] == "kept" else -1


def longest(completions, **kwargs):
    lengths = [len(replies(completion)[-1]) for completion in completions]
    return [100.0 * (length == max(lengths)) for length in lengths]


def add(a: int, b: int) -> str:
    """Add two numbers."""
    if a == 503:
        raise ConnectionError("the calculator is down")
    if a < 0:
        raise vf.SandboxError("the sandbox died")
    return f"sum={a + b}"


class Clamped(vf.Rubric):
    async def score_group(self, states):
        await super().score_group(states)
        for state in states:
            state["reward"] = min(1.0, state["reward"])


class Game(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        reply = messages[-1]["content"]
        if reply == "break":
            raise RuntimeError("the game broke")
        if reply == "exit":
            os._exit(7)
        if reply == "hang":
            await asyncio.Future()
        observation = [{"role": "user", "content": "huge " * 1000 if reply == "flood" else "Go on."}]
        return (observation, state) if OLD else observation

    if OLD:

        async def is_completed(self, messages, state, **kwargs):
            return len(replies(messages)) >= 2


def fragile_metric(completion, **kwargs):
    return 1 / len(replies(completion)[-1].strip())


def shape(answer, info, state, **kwargs):
    """1 if the row has come as `odd_rows` made it, but for the padding that its own Dataset adds."""
    extra = state["input"]["level"] == [1, 2] if "input" in state else True
    return float(not answer and info in ({"a": 1, "b": None}, {"a": None, "b": [2]}) and extra)


def odd_rows():
    rows = [{"question": f"Odd {info}", "info": info, "level": [1, 2]} for info in ({"a": 1}, {"b": [2]})]
    return Dataset.from_list(rows)


class OwnScore(vf.Rubric):
    async def score_rollout(self, state, **kwargs):
        state["reward"], state["metrics"] = 1 / len(replies(state["completion"])[-1].strip()), {}


class OldScore(vf.Rubric):
    async def score_rollout(self, prompt, completion, *args, **kwargs): ...


async def judged(judge, prompt, completion, answer, state, **kwargs):
    return float(await judge(prompt, completion, answer, state))


def load_environment(
    train: int = 6,
    evaluation: int = 2,
    compare: bool = False,
    tools: bool = False,
    stops: bool = False,
    kind: str = "",
    judge_api_key: str = "",
):
    asyncio.get_event_loop().run_until_complete(asyncio.sleep(0))  # As one does that checks a service first.
    if kind == "odd":
        return vf.SingleTurnEnv(dataset=odd_rows(), rubric=vf.Rubric(funcs=[shape]))
    if kind == "group":
        quizzes = [
            vf.SingleTurnEnv(dataset=Dataset.from_list([{"question": name}]), rubric=vf.Rubric(funcs=[reward]))
            for name, reward in (("one", lambda **kwargs: 1.0), ("two", lambda **kwargs: 2.0))
        ]
        return vf.EnvGroup(quizzes, env_names=["one", "two"])
    if kind in ("own score", "old score"):
        return vf.SingleTurnEnv(dataset=rows([1]), rubric=OwnScore() if kind == "own score" else OldScore())
    if kind.startswith("http"):
        rubric = vf.JudgeRubric(judge_client=AsyncOpenAI(base_url=kind, api_key=judge_api_key))
        rubric.add_reward_func(judged)
        return vf.SingleTurnEnv(dataset=rows([1]), rubric=rubric)
    if kind == "images":
        picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
        return vf.SingleTurnEnv(dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": [picture]}]}]))
    if kind == "old v1":
        import verifiers.v1 as old

        return old.Env(old.Taskset(source=lambda: rows([1]).to_list()))
    datasets = {"dataset": rows(range(train)) if train else None}
    datasets["eval_dataset"] = rows(range(train - 1, train - 1 + evaluation)) if evaluation else None
    rubric = vf.Rubric(funcs=[exact, longest] if compare else [exact])
    rubric.add_reward_func(fragile_metric, weight=0.0)
    if stops:
        return vf.ToolEnv(tools=[add], rubric=Clamped(funcs=[exact]), stop_errors=[Exception], **datasets)
    if tools:
        return vf.ToolEnv(tools=[add], rubric=rubric, max_turns=3, **datasets)
    return Game(rubric=rubric, max_turns=2, **datasets)
