"""A frozen model on the local engine, which answers an environment's calls to a judge."""

import json
from dataclasses import replace
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry
from skyrl.train.config import GeneratorConfig, PolicyConfig
from transformers import AutoTokenizer

from skyrl_verifiers.backends.local.backend import ASSUMED_WINDOW, own_window
from skyrl_verifiers.backends.local.engine import EngineSettings, LocalEngine
from skyrl_verifiers.backends.local.network import Compute, choose_device, has_bfloat16, load_language_model
from skyrl_verifiers.config.judge import JudgeOptions
from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.config.schema import LocalConfig
from skyrl_verifiers.errors import UserError, first_line
from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.judge import error_answer
from skyrl_verifiers.rollout.policy import PolicyError
from skyrl_verifiers.rollout.protocol import BadRequest, parse_request
from skyrl_verifiers.rollout.server_client import HttpAnswer
from skyrl_verifiers.rollout.session import OutOfBudget, Session
from skyrl_verifiers.worker import replies
from skyrl_verifiers.worker.traffic import json_object

# These tune the model that the environment had in mind, and mean nothing to another.
IGNORED = ("reasoning_effort", "verbosity", "reasoning", "provider")
SAMPLING = ("temperature", "top_p")


class LocalJudge:
    def __init__(self, options: JudgeOptions) -> None:
        self._name, device, sizes = str(options.model), choose_device(options.device, "judge.device"), LocalConfig()
        try:
            tokenizer = AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot load the judge '{self._name}'. {first_line(error)}\nSet judge.model to a model's name on "
                "huggingface.co or to its folder, or set judge.base_url to the server that has it."
            ) from error
        if not tokenizer.chat_template:
            raise UserError(f"The judge '{self._name}' has no chat template. Set judge.model to a chat model.")
        compute = Compute(device, has_bfloat16(device), sizes.pack_tokens)
        model = load_language_model(PolicyConfig(), compute, self._name)
        window = own_window(model) or ASSUMED_WINDOW
        settings = EngineSettings(self._name, window, options.max_concurrent, sizes.cache_tokens, False, seed=0)
        cfg = GeneratorConfig(max_input_length=window)
        cfg.sampling_params = replace(cfg.sampling_params, max_generate_length=options.max_tokens, temperature=0.0)
        # A verdict is wanted within a few tokens, so a model that can skip its thought does.
        chat = chat_format(tokenizer, None, {"enable_thinking": False})
        self._engine = Engine(LocalEngine(model, tokenizer, settings), self._name, chat, cfg, RolloutOptions())

    async def answer(self, route: str, request: dict[str, Any]) -> HttpAnswer:
        if route != "/chat/completions":
            return error_answer(404, f"A judge that is loaded here does not serve {route}. Set judge.base_url.")
        body = {name: value for name, value in request.items() if name not in IGNORED}
        if body.get("logprobs"):
            return error_answer(422, "A judge that is loaded here gives no logprobs. Set judge.base_url.")
        schema = _ask_for_json(body)
        sampling = {name: body[name] for name in SAMPLING if body.get(name) is not None}
        policy = await self._engine.policy(overrides=sampling)
        session = Session(policy, "judge", classic=False)
        try:
            call, completion = await session.complete(asked := parse_request(body), "")
        except OutOfBudget:
            return HttpAnswer(400, json.dumps(replies.out_of_tokens(policy.window)).encode())
        except (UserError, BadRequest, PolicyError) as error:
            return error_answer(422, f"The judge {self._name} cannot answer. {error}")
        message = call.reply
        if call.finish_reason == "length" and completion.reply_tokens != asked.max_tokens:
            return error_answer(422, f"The judge {self._name} ran out of tokens. Raise judge.max_tokens.")
        if schema is not None:
            text = message["content"]
            message = message | {"content": text[text.find("{") : text.rfind("}") + 1]}
            verdict = json_object(message["content"].encode(errors="replace"))
            # The empty registry keeps a schema's references from being fetched.
            if not (verdict and Draft202012Validator(schema, registry=Registry()).is_valid(verdict)):
                return error_answer(422, f"The judge {self._name} gave no valid JSON. Choose a stronger judge.model.")
        tokens = completion.prompt_tokens, completion.reply_tokens
        reply = replies.completion(self._name, 0, message, call.finish_reason, tokens)
        if body.get("stream"):
            return HttpAnswer(200, replies.as_event_stream(reply).encode(), "text/event-stream")
        return HttpAnswer(200, json.dumps(reply).encode())


def _ask_for_json(body: dict[str, Any]) -> dict[str, Any] | None:
    """The schema that the call asks for. The engine cannot hold a reply to one, so it becomes a part of the prompt."""
    match body.pop("response_format", None):
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            wish = f"Reply with only a JSON object that fits this schema:\n{json.dumps(schema)}"
        case {"type": "json_object"}:
            schema, wish = {}, "Reply with only a JSON object."
        case _:
            return None
    body["messages"] = [*body.get("messages", ()), {"role": "user", "content": wish}]
    return schema
