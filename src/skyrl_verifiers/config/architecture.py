"""Fit a GPU run's settings to the architectures of its models. Only their configs are read."""

from typing import cast

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.renamed import ENGINE_ARGUMENTS
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.config.transformers_internals import attends_by_position, takes_flash_attn
from skyrl_verifiers.errors import UserError

PACKING, FLASH_ATTN = "trainer.remove_microbatch_padding", "trainer.flash_attn"
PLAIN_ATTENTION = ("full_attention", "sliding_attention")
# In transformers, these do not pass positions on to flash-attn, which then takes a packed row for one sequence.
KEEP_POSITIONS = ("ctrl", "fuyu", "gpt_bigcode", "ministral3", "moshi", "persimmon")


def trusts_remote_code(cfg: RunConfig) -> bool:
    """SkyRL's workers always run a model's own code. The local backend never does."""
    arguments = cfg.generator.inference_engine.engine_init_kwargs
    return cfg.backend == "gpu" and arguments.get("trust_remote_code") is True


def has_vision(config: PreTrainedConfig) -> bool:
    return getattr(config, "vision_config", None) is not None


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE encodes every position anew, also those of the other rows in a batch."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    switches = rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]
    return rope["original_max_position_embeddings"] if switches else None


def context_window(config: PreTrainedConfig) -> int | None:
    """The longest sequence whose tokens are trained with the probabilities that they were sampled with."""
    return rope_switch(config) or getattr(config.get_text_config(), "max_position_embeddings", None)


def require_steady_rope(config: PreTrainedConfig, window: object) -> None:
    if (switch := rope_switch(config)) and window not in range(switch + 1):
        raise UserError(
            f"engine_init_kwargs.max_model_len is {window}, but {config.name_or_path} encodes positions differently "
            f"past {switch} tokens, so sampling and training would disagree. Give a number up to {switch}, or use a "
            "copy of the model whose config.json has the numbers of long_factor in short_factor too."
        )


def fitted_to_models(settings: Settings, cfg: RunConfig) -> Settings:
    """The settings, with flash-attn and packing off unless they suit every model, and with a window that suits the
    policy. `cfg` is what they resolve to."""
    if cfg.backend != "gpu":
        return settings
    get = placement.reading(cfg)
    roles = {name: getattr(cfg.trainer, name) for name in placement.roles(get)}
    for name, role in roles.items():
        path, text_only = role.model.path, getattr(role, "language_model_only", False)
        config = AutoConfig.from_pretrained(path, trust_remote_code=trusts_remote_code(cfg), **role.model_config_kwargs)
        kind, fsdp = _model_class(config), cfg.trainer.strategy == "fsdp"
        if name == "policy" and (switch := rope_switch(config)):
            # With a longer window, vLLM would use the long encoding for short sequences too.
            window = cfg.generator.inference_engine.engine_init_kwargs.get("max_model_len") or switch
            require_steady_rope(config, window)
            settings = settings.updated({ENGINE_ARGUMENTS: {"max_model_len": window}}, chosen=False)
        if fsdp:
            _check_vision(name, path, config, text_only)
        if fsdp and cfg.trainer.flash_attn and kind and not takes_flash_attn(kind):
            if FLASH_ATTN in settings.written:
                raise UserError(f"{path} cannot run on flash-attn 2. Leave {FLASH_ATTN} out.")
            settings = settings.updated({FLASH_ATTN: False}, chosen=False)
        if not cfg.trainer.remove_microbatch_padding:
            continue
        needs = [
            f"trainer.{other}.sequence_parallel_size" for other in roles if roles[other].sequence_parallel_size > 1
        ]
        asked = PACKING in settings.written or needs
        obstacle = packing_obstacle(config, text_only, cfg.trainer.strategy)
        if obstacle and asked:
            fix = f"Set {' and '.join(needs)} to 1, and leave" if needs else "Leave"
            raise UserError(f"Sequences cannot be packed for {path}, since {obstacle}. {fix} {PACKING} out.")
        # Of a model that brings its own code, only the user can know.
        if obstacle or (fsdp and kind is None and not asked):
            settings = settings.updated({PACKING: False}, chosen=False)
    return settings


def packing_obstacle(config: PreTrainedConfig, text_only: bool, strategy: str = "fsdp") -> str | None:
    """Why rows that are joined end to end would not each be computed as if alone."""
    if has_vision(config) and not text_only:
        return "SkyRL does not pack for a model with a vision tower"
    if strategy == "megatron":  # It has its own layers, and tells each where the rows end.
        return None
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(layer_types).difference(PLAIN_ATTENTION)):
        return f"its {' and '.join(others)} layers would let one sequence see the one before"
    if {config.model_type, config.get_text_config().model_type}.intersection(KEEP_POSITIONS):
        return "its layers do not tell flash-attn where each sequence starts"
    kind = _model_class(config)
    if kind and not (takes_flash_attn(kind) and attends_by_position(kind)):
        return "not all of its layers run on flash-attn, which alone keeps the sequences apart"
    return None


def _check_vision(role: str, path: str, config: PreTrainedConfig, text_only: bool) -> None:
    if not has_vision(config):
        return
    if role == "critic":
        raise UserError(
            f"SkyRL cannot make a critic of {path}, which has a vision tower. Set trainer.critic.model.path to a "
            "text-only model with the same vocabulary, or choose an advantage estimator other than gae."
        )
    kind = _model_class(config)
    # SkyRL would still load the whole model, but send its weights under the names of a text-only one.
    if text_only and kind and kind.config_class is type(config):
        raise UserError(
            f"transformers cannot load {path} without its vision tower, so the engines would not recognise the trained "
            f"weights. Leave trainer.{role}.language_model_only out, and the same key of the other models and engines."
        )


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """None for a model that brings its own code."""
    return cast("type[PreTrainedModel] | None", MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None))
