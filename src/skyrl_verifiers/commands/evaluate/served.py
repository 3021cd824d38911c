"""Play tasks against a chat server, through the gateway and the workers that training uses."""

import itertools
import re
from dataclasses import replace
from typing import IO, Any

from skyrl_verifiers.commands.evaluate.server import Server, ServerError
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.tasks import Item
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import OWN_REPLY, Reply, Tools
from skyrl_verifiers.rollout.chat.tool_calls import MALFORMED, ToolCall, as_tool_call
from skyrl_verifiers.rollout.engine import ContextFull, Engine, EngineError, Sampling
from skyrl_verifiers.rollout.fields import THE_RUNS, refuse
from skyrl_verifiers.rollout.generator import zero_truncated
from skyrl_verifiers.rollout.pool import Site
from skyrl_verifiers.rollout.protocol import ChatRequest
from skyrl_verifiers.rollout.runner import Arena, Entry
from skyrl_verifiers.rollout.session import Limits, Policy
from skyrl_verifiers.types import Episode, Message, Task, Turn

# In the words of OpenAI, vLLM, SGLang, llama.cpp and Anthropic.
CONTEXT_FULL = re.compile(
    r"context_length_exceeded|maximum (context|model) length|context (size|length)|prompt is too long"
)
ENDED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
REASONING_NAMES = ("reasoning_content", "reasoning")
MOST_TOKENS = 1 << 24
# These are not OpenAI's, and a server may refuse a field that it does not know. So they are sent only if they are set.
EXTENSIONS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class ServedModel(Engine):
    """A server in the place of the engine, the chat format and the tokenizer.

    The gateway passes token ids from one to the other, and a server has none. So each call gets a number, and a turn
    holds that number once for each token that the server counted. Tokens that come with logprobs are numbered too.
    """

    def __init__(self, server: Server, settings: dict[str, Any], cfg: RunConfig) -> None:
        self.stop_ids: list[int] = []
        self.settings, self._server, self._timeout = settings, server, cfg.rollout.engine_timeout
        total = cfg.rollout.max_episode_tokens
        self.longest_prompt = (
            min(cfg.generator.max_input_length, total - 1) if total else cfg.generator.max_input_length
        )
        self._numbers = itertools.count()
        self._requests: dict[int, dict[str, Any]] = {}
        self._replies: dict[int, Reply] = {}
        self._token_numbers: dict[str, int] = {}
        self._token_texts: list[str] = []
        self._reasoning_name = REASONING_NAMES[0]

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        return self._numbered(messages, tools, CONTINUE if messages[-1]["role"] == "assistant" else {})

    def extend(self, turn: Turn, history: list[Message], new: list[Message], tools: Tools) -> list[int] | None:
        return None if new else self._numbered(history, tools, {})

    def parse(self, turn: Turn, tools: Tools) -> Reply:
        return self._replies.pop(turn.prompt_ids[0])

    def decode(self, ids: list[int]) -> str:
        return "".join(self._token_texts[number] for number in ids)

    def params_for(self, request: ChatRequest) -> dict[str, Any]:
        if request.token_ids or request.tokens_as_ids:
            name = "return_token_ids" if request.token_ids else "return_tokens_as_token_ids"
            refuse(f"{name}=true", "A chat server gives text. Evaluate with --model, and without --base-url.")
        no_calls = {"tool_choice": "none"} if request.tools and request.most_tool_calls == 0 else {}
        return {"asked": no_calls | ({"logprobs": True} if request.logprobs else {})}

    async def sample(self, prompt_ids: list[int], params: dict[str, Any], session: str, salt: str | None) -> Turn:
        (number,) = prompt_ids
        request = {**self.settings, **self._requests.pop(number), **params["asked"], "max_tokens": params["max_tokens"]}
        try:
            answer = await self._server.chat(request, self._timeout)
        except ServerError as error:
            if error.status in (400, 413, 422) and CONTEXT_FULL.search(str(error)):
                raise ContextFull from error
            raise EngineError(str(error)) from error
        choice = answer["choices"][0]
        reply, reason = self._reply(choice["message"], request.get("tools")), choice.get("finish_reason")
        if reason not in (*ENDED, "length"):
            raise EngineError(f"The server ended a reply with the reason '{reason}'.")
        asked, sampled = (_count(answer, name) for name in ("prompt_tokens", "completion_tokens"))
        if asked > self.longest_prompt:  # Only now is it known that training would not have made this call.
            raise ContextFull
        # A server would drop the stop string, which training keeps. So it is not told of any, and the session cuts.
        stopped = _stopped(reply, params["stop"])
        ids, logprobs = self._tokens(choice) if "logprobs" in params["asked"] else ([number] * sampled, [0.0] * sampled)
        self._replies[number] = stopped or reply
        ending = "length" if reason == "length" and not stopped else "stop"
        return Turn([number] * max(asked, 1), ids, logprobs, ending)

    async def finish(self, session: str) -> None:
        return None

    def _numbered(self, messages: list[Message], tools: Tools, fields: dict[str, Any]) -> list[int]:
        number = next(self._numbers)
        sent = list(map(self._as_sent, messages))
        self._requests[number] = {"messages": sent, **({"tools": tools} if tools else {}), **fields}
        return [number]

    def _tokens(self, choice: dict[str, Any]) -> tuple[list[int], list[float]]:
        tokens = (choice.get("logprobs") or {}).get("content")
        if not isinstance(tokens, list):
            refuse("logprobs=true", "The server gives none. Use one that does, or evaluate without --base-url.")
        for text in {token["token"] for token in tokens} - self._token_numbers.keys():
            self._token_numbers[text] = len(self._token_texts)
            self._token_texts.append(text)
        return [self._token_numbers[token["token"]] for token in tokens], [token["logprob"] for token in tokens]

    def _reply(self, message: Message, tools: Tools) -> Reply:
        content = message.get("content") or message.get("refusal") or ""
        if isinstance(content, list):
            content = "".join(part.get("text") or "" for part in content)
        name = next((name for name in REASONING_NAMES if isinstance(message.get(name), str) and message[name]), None)
        self._reasoning_name = name or self._reasoning_name
        calls = list(map(_tool_call, message.get("tool_calls") or ())) if tools else []
        return Reply(str(content), calls, name and message[name])

    def _as_sent(self, message: Message) -> Message:
        """Reasoning goes back under the name that the server gave it."""
        names = dict.fromkeys(REASONING_NAMES, self._reasoning_name)
        return {names.get(name, name): value for name, value in message.items() if name != OWN_REPLY}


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


def served_policy(model: ServedModel, cfg: RunConfig) -> tuple[Policy, Sampling]:
    config, settings = cfg.generator.eval_sampling_params, model.settings
    params = {"max_tokens": config.max_generate_length, "stop": config.stop or [], "include_stop_str_in_output": True}
    params |= {name: value for name, value in settings.items() if name in THE_RUNS}
    arguments = {"reasoning_effort": settings.get("reasoning_effort"), **cfg.generator.chat_template_kwargs}
    limits = Limits(model.longest_prompt, None, cfg.rollout.max_turns)
    policy = Policy(model, model, limits, append_only=False, template_kwargs=arguments, tokenizer=model)
    return policy, Sampling(params, None)


async def play_served(
    model: ServedModel, cfg: RunConfig, items: list[Item], reporter: Reporter, log: IO[str]
) -> list[Episode]:
    entries = [
        Entry(Task(**item["env_extras"]["verifiers"]), item["env_extras"]["data_source"], item["uid"], sample)
        for item in items
        for sample in range(cfg.generator.eval_n_samples_per_prompt)
    ]
    policy, sampling = served_policy(model, cfg)
    arena = Arena(policy, cfg.rollout, reporter, log, Site())
    try:
        with reporter.progress("Evaluating", len(entries)) as advance:
            episodes = await arena.play(entries, sampling, advance)
    finally:
        await arena.close()
    return list(map(zero_truncated, episodes)) if cfg.generator.zero_reward_on_non_stop else episodes


def _stopped(reply: Reply, stops: list[str]) -> Reply | None:
    """Without the parts that follow a stop string, if it holds one. Training would not have sampled them."""
    if any(text in (reply.reasoning or "") for text in stops):
        return replace(reply, content="", tool_calls=[])
    return replace(reply, tool_calls=[]) if any(text in reply.content for text in stops) else None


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
