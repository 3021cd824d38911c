"""A policy behind an OpenAI-compatible chat server. It gives text, so its episodes are scored and never trained on."""

import re
from dataclasses import replace
from typing import Any

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import as_sent
from skyrl_verifiers.rollout.chat.format import Reply, Tools
from skyrl_verifiers.rollout.chat.tool_calls import MALFORMED, ToolCall, as_tool_call
from skyrl_verifiers.rollout.fields import THE_RUNS, refuse
from skyrl_verifiers.rollout.policy import Completion, ContextFull, ModelCall, PolicyError, least
from skyrl_verifiers.rollout.server_client import Server, ServerError
from skyrl_verifiers.types import Message
from skyrl_verifiers.worker.replies import well_formed

# In the words of OpenAI, vLLM, SGLang, llama.cpp and Anthropic.
CONTEXT_FULL = re.compile(
    r"context_length_exceeded|maximum (context|model) length|context (size|length)|prompt is too long"
)
# In the words of vLLM and transformers.
NO_TEMPLATE = re.compile(r"must provide a chat template|chat_template is not set")
ENDED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
REASONING_NAMES = ("reasoning_content", "reasoning")
MOST_TOKENS = 1 << 24
# These are not OpenAI's, and a server may refuse a field that it does not know. So they are sent only if they are set.
EXTENSIONS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class ServerPolicy:
    def __init__(self, server: Server, settings: dict[str, Any], cfg: RunConfig) -> None:
        self._server, self._settings, self._timeout = server, settings, cfg.rollout.engine_timeout
        sampling, total = cfg.generator.eval_sampling_params, cfg.rollout.max_episode_tokens
        self.params = {
            "max_tokens": sampling.max_generate_length,
            "stop": sampling.stop or [],
            "include_stop_str_in_output": True,
            **{name: value for name, value in settings.items() if name in THE_RUNS},
        }
        effort = settings.get("reasoning_effort")
        self.template_arguments = {"reasoning_effort": effort, **cfg.generator.chat_template_kwargs}
        self.window = least(cfg.generator.max_input_length, total and total - 1)
        self._reasoning_name = REASONING_NAMES[0]

    async def complete(self, call: ModelCall) -> Completion:
        ask = self._server.chat if call.request.text is None else self._server.complete_text
        try:
            answer = await ask(self._body(call), self._timeout)
        except ServerError as error:
            if error.status in (400, 413, 422) and CONTEXT_FULL.search(str(error)):
                raise ContextFull from error
            if NO_TEMPLATE.search(str(error)):
                raise UserError("The server's model has no chat template. Serve an instruction-tuned model.") from error
            raise PolicyError(str(error)) from error
        choice, request = answer["choices"][0], call.request
        reply = self._reply(choice["message"], request.tools) if request.text is None else Reply(choice["text"])
        reason = choice.get("finish_reason")
        if reason not in (*ENDED, "length"):
            raise PolicyError(f"The server ended a reply with the reason '{reason}'.")
        asked, sampled = (_count(answer, name) for name in ("prompt_tokens", "completion_tokens"))
        if self.window and asked > self.window:  # Only now is it known that training would not have made this call.
            raise ContextFull
        # A server would drop the stop string, which training keeps. So it is not told of any, and the session cuts.
        stopped = _stopped(reply, call.params["stop"])
        ending = "length" if reason == "length" and not stopped else "stop"
        logprobs = _logprobs(choice) if request.logprobs else []
        return Completion(stopped or reply, ending, asked, len(logprobs) or sampled, logprobs=logprobs)

    async def finish(self, episode: str) -> None:
        return None

    def _body(self, call: ModelCall) -> dict[str, Any]:
        request = call.request
        if request.token_ids or request.tokens_as_ids:
            name = "return_token_ids" if request.token_ids else "return_tokens_as_token_ids"
            refuse(f"{name}=true", "A chat server gives text. Evaluate with --model, and without --base-url.")
        if request.text is not None:
            body = {**self._settings, "prompt": well_formed(request.text), "max_tokens": call.params["max_tokens"]}
            return body | {"logprobs": 0} if request.logprobs else body
        messages = list(map(self._as_sent, request.messages))
        body = {**self._settings, "messages": messages, "max_tokens": call.params["max_tokens"]}
        if request.tools:
            body["tools"] = request.tools
        if request.tools and request.most_tool_calls == 0:
            body["tool_choice"] = "none"
        if request.logprobs:
            body["logprobs"] = True
        return body | CONTINUE if call.prefill else body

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
        sent = {names.get(name, name): value for name, value in message.items()}
        return as_sent(sent | {"content": well_formed(message["content"])})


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


def _logprobs(choice: dict[str, Any]) -> list[tuple[str, float]]:
    match choice.get("logprobs"):
        case {"tokens": list(texts), "token_logprobs": list(logprobs)}:  # Of the completions API.
            return list(zip(texts, logprobs, strict=False))
    tokens = (choice.get("logprobs") or {}).get("content")
    if not isinstance(tokens, list):
        refuse("logprobs=true", "The server gives none. Use one that does, or evaluate without --base-url.")
    return [(token["token"], token["logprob"]) for token in tokens]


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
