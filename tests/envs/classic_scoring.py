"""A classic environment for any release, whose scoring goes wrong in the way that the policy's reply names."""

import asyncio
import datetime
import json
import os
import sys
from collections import Counter
from decimal import Decimal

import openai
import verifiers as vf
from datasets import Dataset

OLD = not hasattr(vf.Environment, "run_group")
INFO = {
    "asked": datetime.date(2025, 3, 1),
    "at": datetime.datetime(2025, 3, 1, 9, 30, tzinfo=datetime.UTC),
    "price": Decimal("1.50"),
    "raw": b"\xff\x00",
}
ROWS = Dataset.from_list([{"question": "What is 1 plus 1?", "answer": "2", "info": INFO}])
calls = Counter()


def said(completion):
    return [message["content"] for message in completion if message["role"] == "assistant"][-1]


def report(event):
    print(f"<{event}>", file=sys.stderr, flush=True)


def correct(completion, answer):
    reply = said(completion)
    calls[reply] += 1
    if reply.startswith("down") or (reply.startswith("blip") and calls[reply] == 1):
        raise ConnectionError("the grader is down")
    if reply.startswith("wrapped"):
        raise RuntimeError("no verdict") from TimeoutError()
    if reply.startswith("run "):
        exec(reply.removeprefix("run "))
    return float(reply.split("=")[1].strip() == answer)


def short(completion, **kwargs):
    return float(len(said(completion)) < 40)


def metric(completion, **kwargs):
    if said(completion).startswith("metric down"):
        raise ConnectionError("a reward that reads this metric's work would be wrong")
    return float("nan") if said(completion).startswith("no metric") else 1.0


def dated(info, **kwargs):
    return float(info == ROWS[0]["info"] == INFO)


def only_dicts(completion, **kwargs):
    json.dumps(completion)
    return sum(message["role"] == "assistant" for message in completion if isinstance(message, dict))


def ranked(completions, **kwargs):
    replies = [said(completion) for completion in completions]
    calls[*replies] += 1
    if "blip = 2" in replies and calls[*replies] == 1:
        raise ConnectionError("the ranker is down")
    return [10.0 * int(reply.split("=")[1]) for reply in replies]


class Game(vf.MultiTurnEnv):
    """It goes on while the policy says a number, which is also that step's reward."""

    async def env_response(self, messages, state, **kwargs):
        reply = messages[-1]["content"]
        if reply == "break":
            raise RuntimeError("the game broke")
        if reply == "service times out":
            raise TimeoutError("the service is slow")
        if reply == "wait = 2":
            await asyncio.Future()
        if isinstance(messages[-1], dict) and reply != "skip":
            state["trajectory"][-1]["reward"] = float(reply)
        return [{"role": "user", "content": "Go on."}]

    if not OLD:

        @vf.stop
        async def answered(self, state):
            reply = said(state["trajectory"][-1]["completion"]) if state["trajectory"] else "0"
            return not (reply[0].isdigit() or reply in ("skip", "break", "service times out", "wait = 2"))

        @vf.cleanup(priority=1)
        async def brittle(self, state):
            if said(state["trajectory"][-1]["completion"]) == "bad cleanup":
                raise RuntimeError("the cleanup broke")

        @vf.cleanup
        async def release(self, state):
            self.loop = asyncio.get_running_loop()
            report(f"cleaned {said(state['trajectory'][-1]['completion'])}")

        @vf.teardown
        async def close(self):
            same_loop = getattr(self, "loop", None) is asyncio.get_running_loop()
            await asyncio.sleep(self.teardown_seconds if same_loop else 0)
            report(f"torn down {same_loop}")


class Tidy(vf.Rubric):
    if not OLD:

        @vf.cleanup
        async def tidy(self, state):
            report(f"tidied {said(state['trajectory'][-1]['completion'])}")


def math_rubric():
    """Its pool is killed before the first answer of 7 is checked, and has no time at all for an answer of 8."""
    rubric = vf.MathRubric(timeout_seconds=120)

    async def sabotage(completion, **kwargs):
        rubric.HARD_TIMEOUT_SECONDS = 0 if "8" in said(completion) else 120
        if "7" in said(completion):
            await asyncio.gather(asyncio.wrap_future(rubric.executor.submit(os._exit, 1)), return_exceptions=True)
        return 0.0

    return vf.RubricGroup([vf.Rubric(funcs=[sabotage], weights=[0.0]), rubric])


def judge_rubric(url):
    async def judged(judge, prompt, completion, answer, state, **kwargs):
        try:
            return float(await judge(prompt, completion, answer, state))
        except RuntimeError:
            return 0.0

    rubric = vf.JudgeRubric(judge_client=openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0))
    rubric.add_reward_func(judged)
    return rubric


def load_environment(kind: str = "", judge: str = "", seconds: float = 0, teardown_seconds: float = 0):
    if judge or kind == "math":
        return vf.SingleTurnEnv(dataset=ROWS, rubric=judge_rubric(judge) if judge else math_rubric())
    if kind == "ranked":
        return vf.SingleTurnEnv(dataset=ROWS, rubric=vf.Rubric(funcs=[ranked, short]))
    rubric = Tidy(funcs=[correct, short, metric, dated, only_dicts], weights=[1.0, 0.25, 0.0, 0.0, 0.0])
    if OLD:
        return vf.SingleTurnEnv(dataset=ROWS, rubric=rubric)
    limits = {"timeout_seconds": seconds} if seconds else {}
    game = Game(dataset=ROWS, rubric=None if kind == "steps only" else rubric, max_turns=5, **limits)
    game.teardown_seconds = teardown_seconds
    return game
