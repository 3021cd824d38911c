"""Play tasks against a chat server, through the gateway and the workers that training uses."""

import itertools
import re
from typing import IO, Any

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.evaluation.server import Server, ServerError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.arena import Arena, Entry
from skyrl_verifiers.rollout.chat_format import Reply, Tools
from skyrl_verifiers.rollout.engine import ContextFull, Engine, EngineError, Sampling
from skyrl_verifiers.rollout.generator import zero_truncated
from skyrl_verifiers.rollout.pool import Site
from skyrl_verifiers.rollout.records import Episode, Message, Task, Turn
from skyrl_verifiers.rollout.session import Limits, Policy
from skyrl_verifiers.rollout.tool_calls import MALFORMED, ToolCall, as_tool_call
from skyrl_verifiers.training.tasks import Item

# In the words of OpenAI, vLLM, SGLang, llama.cpp and Anthropic.
CONTEXT_FULL = re.compile(
    r"context_length_exceeded|maximum (context|model) length|context (size|length)|prompt is too long"
)
ENDED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
REASONING_NAMES = ("reasoning_content", "reasoning")
MOST_TOKENS = 1 << 24
# These are not OpenAI's, and a server may refuse a field that it does not know. So they are sent only if they are set.
EXTENSIONS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class ServedModel(Engine):
    """A server in the place of both the engine and the chat format.

    The gateway passes token ids from one to the other, and a server has none. So each call gets a number, and a turn
    holds that number once for each token that the server counted.
    """

    def __init__(self, server: Server, settings: dict[str, Any], cfg: RunConfig) -> None:
        self.stop_ids: list[int] = []
        self._server, self._settings, self._timeout = server, settings, cfg.rollout.engine_timeout
        total = cfg.rollout.max_episode_tokens
        self._longest_prompt = (
            min(cfg.generator.max_input_length, total - 1) if total else cfg.generator.max_input_length
        )
        self._numbers = itertools.count()
        self._requests: dict[int, tuple[list[Message], Tools]] = {}
        self._replies: dict[int, Reply] = {}
        self._reasoning_name = REASONING_NAMES[0]

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        number = next(self._numbers)
        self._requests[number] = messages, tools
        return [number]

    def extend(self, turn: Turn, history: list[Message], new: list[Message], tools: Tools) -> None:
        return None

    def parse(self, turn: Turn, tools: Tools) -> Reply:
        return self._replies.pop(turn.prompt_ids[0])

    async def sample(self, prompt_ids: list[int], params: dict[str, Any], session: str, salt: str | None) -> Turn:
        (number,) = prompt_ids
        messages, tools = self._requests.pop(number)
        request = {**self._settings, "messages": list(map(self._as_sent, messages)), "max_tokens": params["max_tokens"]}
        try:
            answer = await self._server.chat(request | ({"tools": tools} if tools else {}), self._timeout)
        except ServerError as error:
            if error.status in (400, 413, 422) and CONTEXT_FULL.search(str(error)):
                raise ContextFull from error
            raise EngineError(str(error)) from error
        choice = answer["choices"][0]
        reply, reason = self._reply(choice["message"], tools), choice.get("finish_reason")
        if reason not in (*ENDED, "length"):
            raise EngineError(f"The server ended a reply with the reason '{reason}'.")
        asked, sampled = (_count(answer, name) for name in ("prompt_tokens", "completion_tokens"))
        if asked > self._longest_prompt:  # Only now is it known that training would not have made this call.
            raise ContextFull
        # A server would drop the stop string, which training keeps. So it is not told of any, and the session cuts.
        stopped = any(text in reply.content for text in params.get("stop", ()))
        self._replies[number] = reply
        ending = "length" if reason == "length" and not stopped else "stop"
        return Turn([number] * max(asked, 1), [number] * sampled, [0.0] * sampled, ending)

    async def finish(self, session: str) -> None:
        return None

    def _reply(self, message: Message, tools: Tools) -> Reply:
        content = message.get("content") or message.get("refusal") or ""
        if isinstance(content, list):
            content = "".join(part.get("text") or "" for part in content)
        name = next((name for name in REASONING_NAMES if isinstance(message.get(name), str) and message[name]), None)
        self._reasoning_name = name or self._reasoning_name
        calls = list(map(_tool_call, message.get("tool_calls") or ())) if tools else []
        return Reply(str(content), calls, name and message[name], reasoning_ended=bool(content or calls))

    def _as_sent(self, message: Message) -> Message:
        """Reasoning goes back under the name that the server gave it."""
        return {self._reasoning_name if name in REASONING_NAMES else name: value for name, value in message.items()}


def request_settings(model: str, cfg: RunConfig) -> dict[str, Any]:
    """What every request holds besides its messages, tools and length."""
    sampling = cfg.generator.eval_sampling_params
    settings = {"model": model, "temperature": sampling.temperature, **(sampling.additional_kwargs or {})}
    if sampling.temperature:  # Otherwise the model's own default would apply.
        settings["top_p"] = sampling.top_p
    settings |= {name: value for name, usual in EXTENSIONS.items() if (value := getattr(sampling, name)) != usual}
    if cfg.generator.chat_template_kwargs:
        settings["chat_template_kwargs"] = cfg.generator.chat_template_kwargs
    settings.pop("seed", None)  # One seed for all would make a task's episodes the same.
    return settings


async def play_served(
    model: ServedModel, cfg: RunConfig, items: list[Item], reporter: Reporter, log: IO[str]
) -> list[Episode]:
    config = cfg.generator.eval_sampling_params
    params = {"max_tokens": config.max_generate_length, "stop": config.stop or [], "include_stop_str_in_output": True}
    entries = [
        Entry(Task(**item["env_extras"]["verifiers"]), item["env_extras"]["data_source"], item["uid"], sample)
        for item in items
        for sample in range(cfg.generator.eval_n_samples_per_prompt)
    ]
    policy = Policy(model, model, Limits(None, None, cfg.rollout.max_turns), append_only=False)
    arena = Arena(policy, cfg.rollout, reporter, log, Site())
    try:
        with reporter.progress("Evaluating", len(entries)) as advance:
            episodes = await arena.play(entries, Sampling(params, None), advance)
    finally:
        await arena.close()
    return list(map(zero_truncated, episodes)) if cfg.generator.zero_reward_on_non_stop else episodes


def _count(answer: dict[str, Any], name: str) -> int:
    """0 if the server does not say."""
    usage = answer.get("usage")
    count = usage.get(name) if isinstance(usage, dict) else None
    return min(max(count, 0), MOST_TOKENS) if isinstance(count, int) else 0


def _tool_call(call: Any) -> ToolCall:
    match call:
        case {"function": {"name": name} as function}:
            return as_tool_call(name, function.get("arguments") or {})
    return MALFORMED
