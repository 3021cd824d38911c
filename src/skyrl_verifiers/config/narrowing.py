"""Sampling that narrows or reshapes the model's distribution, and whether the trainer can follow it.

With `top_k`, the engine reports the tokens that it chose among, and the trainer normalises over those same tokens.
"""

from collections.abc import Iterator

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.teacher import TEACHER, has_teacher
from skyrl_verifiers.errors import UserError

SAMPLING = "generator.sampling_params"
REPLAY = "trainer.algorithm.enable_sample_support_replay"
CAPTURE = "generator.inference_engine.enable_return_sample_support_set"
MULTI_TURN = "generator.use_conversation_multi_turn"
RESHAPING = (
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "bad_words",
    "allowed_token_ids",
)
AGAINST_SAMPLER = ("rollout_is", "dppo")


def can_replay(get: placement.Getter) -> bool:
    """By SkyRL's rules. And a teacher scores the whole vocabulary, with which a narrowed student never agrees."""
    plain = get(f"{SAMPLING}.repetition_penalty") == 1 and not get(f"{SAMPLING}.additional_kwargs")
    plain = plain and get(MULTI_TURN) and not get(TEACHER)
    return get(f"{SAMPLING}.top_k") > 1 and get(f"{SAMPLING}.temperature") > 0 and plain


def require_exact(cfg: RunConfig, written: frozenset[str]) -> None:
    """For a new run. One that began under other rules must still resume."""
    for cause in () if REPLAY in written else _causes_of_bias(cfg):
        raise UserError(f"{cause} To train with a biased gradient instead, set {REPLAY}=false.", "refused")


def warnings_about(cfg: RunConfig) -> Iterator[str]:
    if not any(_causes_of_bias(cfg)):
        return
    yield (
        "With top_p, top_k, min_p, a penalty or a bias, tokens are not drawn from the distribution that is trained, "
        "which biases the gradient."
    )
    against_sampler = cfg.algo.anchor == "rollout" or cfg.trainer.algorithm.policy_loss_type in AGAINST_SAMPLER
    if cfg.backend == "gpu" and against_sampler:
        yield (
            "vLLM's logprobs are those of the narrowed distribution, and this loss compares the trainer's with them. "
            "It will scale down or drop the tokens where much was cut off. Leave those settings out."
        )


def _causes_of_bias(cfg: RunConfig) -> Iterator[str]:
    sampling = cfg.generator.sampling_params
    extra = sampling.additional_kwargs or {}
    reshaping = ["repetition_penalty"] * (sampling.repetition_penalty != 1)
    reshaping += [f"additional_kwargs.{name}" for name in RESHAPING if extra.get(name) not in _neutral(name)]
    for name in reshaping:
        yield f"The trainer cannot follow what {SAMPLING}.{name} does to sampling. Leave it out."
    if has_teacher(cfg) and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0):
        yield f"A teacher scores the whole vocabulary. Leave top_k, top_p and min_p out of {SAMPLING}."
    if cfg.trainer.algorithm.enable_sample_support_replay:
        return
    if sampling.top_k > 1 and not cfg.generator.use_conversation_multi_turn:
        yield f"The trainer can follow {SAMPLING}.top_k only with {MULTI_TURN}=true. Set that."
    elif sampling.top_k > 1:
        yield f"The trainer cannot follow {SAMPLING}.top_k beside additional_kwargs. Leave one of them out."
    elif sampling.top_k == 1:
        yield f"With {SAMPLING}.top_k=1 nothing is left to chance, so nothing can be learned. Raise it."
    elif sampling.top_p < 1 or sampling.min_p > 0:
        name = "top_p" if sampling.top_p < 1 else "min_p"
        yield f"The trainer can follow {SAMPLING}.{name} only beside a top_k. Add {SAMPLING}.top_k=64, or leave it out."


def _neutral(name: str) -> tuple[object, ...]:
    return None, [], {}, 1 if name == "repetition_penalty" else 0
