"""What becomes of each field of a model call, in OpenAI's schema and in vLLM's. None is dropped in silence.

A field is served, or changes no reply, or gives way to the run's own setting with a warning. Any other is refused.
"""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

from skyrl_verifiers.errors import UserError, did_you_mean

ON_BOTH_ROUTES = frozenset(
    {
        *("model", "max_tokens", "stream", "stop", "include_stop_str_in_output"),
        *("logprobs", "return_token_ids", "return_tokens_as_token_ids"),
    }
)
SERVED = ON_BOTH_ROUTES | {
    *("messages", "tools", "parallel_tool_calls", "max_completion_tokens"),
    *("continue_final_message", "add_generation_prompt", "chat_template_kwargs", "reasoning_effort"),
}
SERVED_WITH_TEXT = ON_BOTH_ROUTES | {"prompt"}
# Billing, routing and speed. A stream always ends with its usage.
WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "store", "safety_identifier", "service_tier", "priority", "request_id", "session_id"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt", "prediction"),
        *("stream_options", "stream_interval"),
    }
)
# The trainer must know the distribution that a token was drawn from, so the run sets these. Each has its neutral value.
THE_RUNS: dict[str, Any] = {
    "temperature": 1,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "seed": None,
}

FORCED = "Training needs replies that the model chose freely. Ask for it in the prompt, and reward it."
NOT_OFFERED = "Take it out of the environment's request or its sampling_args."
# These are served only at the values that ask for nothing, and for any other there is advice.
ONLY: dict[str, tuple[tuple[Any, ...], str]] = {
    "n": ((1,), "A call gives one reply. Set generator.n_samples_per_prompt for more episodes of a task."),
    "tool_choice": (("auto", "none"), FORCED),
    "response_format": (({"type": "text"},), FORCED),
    **dict.fromkeys(("structured_outputs", "logit_bias", "allowed_token_ids", "bad_words"), ((), FORCED)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ((), FORCED)),
    **dict.fromkeys(("min_tokens", "ignore_eos", "use_beam_search"), ((0,), FORCED)),
    "thinking_token_budget": ((), FORCED),
    **dict.fromkeys(("functions", "function_call"), ((), "Offer the functions as `tools`.")),
    "top_logprobs": ((0,), "The engine reports only the sampled token's logprob, which logprobs=true gives."),
    "stop_token_ids": ((), "Token ids differ from model to model. Give the text as `stop`."),
    "chat_template": ((), "A run has one chat template. Set it with generator.chat_template."),
    "truncate_prompt_tokens": ((), "Shorten the messages in the environment."),
    "modalities": ((["text"],), "Only text can be trained on."),
    "verbosity": (("medium",), "Ask for it in the prompt."),
    **dict.fromkeys(("best_of", "length_penalty", "include_reasoning", "watermarking"), ((1,), NOT_OFFERED)),
    # Tags that environments parse are always kept, and nothing is ever put between tokens.
    "skip_special_tokens": ((True,), "A reply never holds the chat format's control tokens. " + NOT_OFFERED),
    "spaces_between_special_tokens": ((True, False), NOT_OFFERED),
    **dict.fromkeys(("echo", "add_special_tokens", "routed_experts_prompt_start"), ((0,), NOT_OFFERED)),
    **dict.fromkeys(
        ("return_prompt_text", "return_token_offsets", "return_assistant_tokens_mask"), ((0,), NOT_OFFERED)
    ),
}
ONLY_WITH_TEXT = ONLY | {"add_special_tokens": ((True,), "The model's tokenizer decides how a prompt begins.")}
LONGEST_VALUE = 80


def refusal(what: str, advice: str) -> UserError:
    """Every episode that asks the same would be lost, so this stops the run."""
    return UserError(f"The environment's model call has {what}, which cannot be honoured. {advice}", "refused")


def refuse(what: str, advice: str) -> NoReturn:
    raise refusal(what, advice)


def shown(name: str, value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return f"{name}={text if len(text) <= LONGEST_VALUE else text[:LONGEST_VALUE] + '...'}"


def check_fields(body: dict[str, Any], plain: bool) -> None:
    always, only = (SERVED_WITH_TEXT, ONLY_WITH_TEXT) if plain else (SERVED, ONLY)
    for name, value in body.items():
        if name in always or name in WITHOUT_EFFECT or name in THE_RUNS or value in (None, [], {}):
            continue
        if name not in only:  # Its value is not shown, as it may be a key.
            refuse(f"the field '{name}'", NOT_OFFERED + did_you_mean(name, {*always, *THE_RUNS, *only}))
        served, advice = only[name]
        if value not in served:
            refuse(shown(name, value), advice)


def check_template_arguments(asked: dict[str, Any], given: dict[str, Any]) -> None:
    """A run has one chat format, by which its tasks are measured and its model is later prompted."""
    for name, value in asked.items():
        if given.get(name) != value:
            setting = shown(f"generator.chat_template_kwargs.{name}", value)
            refuse(f"the chat template argument {shown(name, value)}", f"Set {setting} for the whole run.")


def overruled(asked: dict[str, Any], params: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The name of each of a call's sampling settings that gives way to the run's, and a warning."""
    for name, value in asked.items():
        holds = params.get(name, THE_RUNS.get(name))
        if name == "seed":
            yield name, "The environment's model calls set a seed. It is not used, so that a task's episodes differ."
        elif value != holds and (name != "max_tokens" or (holds is not None and value > holds)):
            if name == "top_k" and value in (0, -1) and holds in (0, -1):  # Both mean no limit.
                continue
            key = _config_key(name)
            yield (
                name,
                f"The environment's model calls ask for {shown(name, value)}, but the run's {holds} holds. To change "
                f"it, set generator.sampling_params.{key}, or generator.eval_sampling_params.{key} for evaluation.",
            )


def _config_key(name: str) -> str:
    if name in ("presence_penalty", "frequency_penalty"):
        return f"additional_kwargs.{name}"
    return "max_generate_length" if name == "max_tokens" else name
