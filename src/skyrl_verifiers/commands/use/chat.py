"""Talk to a trained model, through the chat format and the engine that training uses."""

import asyncio
import copy
import secrets
from dataclasses import dataclass, replace

from skyrl.train.config import GeneratorConfig

from skyrl_verifiers.backends.local.backend import load_engine
from skyrl_verifiers.commands.evaluate.models import (
    Weights,
    load_tokenizer_of,
    load_weights,
    run_holding,
    weights_named,
)
from skyrl_verifiers.commands.inputs.models import format_of
from skyrl_verifiers.commands.use.trained import (
    Prompting,
    config_of,
    prompting_of_export,
    prompting_of_run,
    trained_model,
)
from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import RunError, UserError
from skyrl_verifiers.files import absolute
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.policy import PolicyError
from skyrl_verifiers.rollout.protocol import BadRequest, parse_request
from skyrl_verifiers.rollout.session import OutOfBudget, Session
from skyrl_verifiers.types import Message


@dataclass(frozen=True)
class ChatModel:
    weights: Weights
    cfg: RunConfig
    prompting: Prompting


def chat_model(name: str, checkpoint: str | None, notes: list[str]) -> ChatModel:
    """`name` is a run folder, a folder inside one, or an export."""
    folder, run = absolute(name), run_holding(name)
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give a run folder, or one that `skyvf export` wrote.")
    if run and run.path == folder:
        trained = trained_model(run, checkpoint or "last", notes)
        return ChatModel(trained.weights, trained.cfg, prompting_of_run(run, trained.cfg))
    if checkpoint:
        raise UserError(f"--checkpoint chooses among a run's weights, and {folder} is not a run folder. Leave it out.")
    if run:
        cfg = config_of(run)
        return ChatModel(weights_named(name, cfg.trainer.policy.model.path), cfg, prompting_of_run(run, cfg))
    return ChatModel(weights_named(name, None), RunConfig(backend="local"), prompting_of_export(folder))


class Dialogue:
    """One conversation. Making it loads the model."""

    def __init__(self, model: ChatModel, max_tokens: int) -> None:
        cfg, prompting = copy.deepcopy(model.cfg), model.prompting
        cfg.local.device, cfg.generator.inference_engine.engine_init_kwargs["max_model_len"] = "auto", None
        tokenizer = load_tokenizer_of(model.weights, cfg)
        chat = format_of(tokenizer, cfg)
        chat.require_template()
        client = load_engine(cfg, tokenizer, load_weights(model.weights, cfg))
        generator = GeneratorConfig(max_input_length=client.max_model_len)
        sampling = {"max_generate_length": max_tokens, "temperature": prompting.temperature, "stop": prompting.stop}
        generator.sampling_params = replace(generator.sampling_params, **sampling)
        options = RolloutOptions(append_only=cfg.rollout.append_only and chat.template.use.append_only is not False)
        policy = asyncio.run(Engine(client, client.model_name, chat, generator, options).policy())
        self._session = Session(policy, secrets.token_hex(8), classic=False)
        self.messages: list[Message] = []
        if prompting.system_prompt:
            self.messages.append({"role": "system", "content": prompting.system_prompt})

    def say(self, text: str) -> tuple[Message, bool]:
        """The reply, and whether it was cut off."""
        messages = [*self.messages, {"role": "user", "content": text}]
        try:
            call, _ = asyncio.run(self._session.complete(parse_request({"messages": messages}), "chat"))
        except OutOfBudget as error:
            raise UserError(
                f"The conversation is longer than the model's {self._session.policy.window:,} tokens. Start a new "
                "one, or write less."
            ) from error
        except (BadRequest, PolicyError) as error:
            raise RunError(str(error)) from error
        self.messages = [*messages, call.reply]
        return call.reply, call.finish_reason == "length"
