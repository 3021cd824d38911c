"""A run's models before any weights are fetched: that they exist, bring no code unasked, and how they are prompted."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.architecture import trusts_remote_code
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, read_text, write_text
from skyrl_verifiers.rollout.chat.format import ChatFormat
from skyrl_verifiers.rollout.chat.model_files import model_file, model_json
from skyrl_verifiers.rollout.chat.saving import prepare_for_saving
from skyrl_verifiers.rollout.chat.vision import image_template
from skyrl_verifiers.rollout.chat.wrapping import unwrapped
from skyrl_verifiers.rollout.generator import configured_format, custom_chat_template
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.opening import shared_opening

MODEL_KEYS = tuple(f"trainer.{role}.model.path" for role in ("policy", "critic", "ref"))
TEMPLATE_KEY = "generator.chat_template.name_or_path"
ADAPTER_KEY = "trainer.policy.model.lora.init_adapter_path"
APPEND_ONLY = "rollout.append_only"
TRUST = "generator.inference_engine.engine_init_kwargs.trust_remote_code=true"
# With trust_remote_code, transformers runs what the auto_map of any of these names, and the last file itself.
MAY_NAME_CODE = (
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
CUSTOM_GENERATE = "custom_generate/generate.py"


def with_absolute_paths(settings: Settings) -> Settings:
    """So that the run can be resumed from another folder."""
    given = {key: settings.values.get(key) for key in (*MODEL_KEYS, TEMPLATE_KEY, ADAPTER_KEY)}
    if not settings.values.get("judge.base_url"):  # A server's name for a model is no path.
        given["judge.model"] = settings.values.get("judge.model")
    if not settings.values.get("trainer.teacher.server_url"):
        given["trainer.teacher.model"] = settings.values.get("trainer.teacher.model")
    named = {key: path for key, path in given.items() if path and path != SCRATCH}
    found = {key: str(absolute(path)) for key, path in named.items() if absolute(path).exists()}
    return settings.updated(found, chosen=False)


def with_trained_history(settings: Settings) -> Settings:
    """A model that was trained on a rewritten history goes on with one, unless the user says otherwise."""
    file = absolute(settings.values.get(MODEL_KEYS[0]) or "") / "chat_template.jinja"
    if APPEND_ONLY in settings.values or not file.is_file() or unwrapped(read_text(file))[1].append_only is not False:
        return settings
    return settings.updated({APPEND_ONLY: False}, chosen=False)


def load_tokenizer(cfg: RunConfig) -> PreTrainedTokenizerBase:
    get = placement.reading(cfg)
    keys = [f"trainer.{role}.model.path" for role in placement.roles(get)]
    configs = {get(key): _fetch(AutoConfig, key, get(key), cfg) for key in keys}
    if cfg.backend == "gpu" and not trusts_remote_code(cfg):
        for path, config in configs.items():
            if file := _file_with_code(path, config):
                raise UserError(
                    f"The model '{path}' brings code of its own (see its {file}), which SkyRL's workers would run with "
                    f"your rights. If you trust it, set {TRUST}."
                )
    if len({config.get_text_config().vocab_size for config in configs.values()}) > 1:
        raise UserError(
            f"The vocabularies of {' and '.join(configs)} differ. Choose a critic and reference of the policy's family."
        )
    return tokenizer_at(cfg.trainer.policy.model.path, cfg)


def tokenizer_at(path: str, cfg: RunConfig, key: str = MODEL_KEYS[0]) -> PreTrainedTokenizerBase:
    """`key` is the setting that an error names."""
    tokenizer = _fetch(AutoTokenizer, key, path, cfg)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    if cfg.rollout.images is not False:
        tokenizer.chat_template = image_template(path, tokenizer.chat_template)
    # Saved with the model, which must be prompted as it was trained.
    tokenizer.chat_template = custom_chat_template(cfg.generator) or tokenizer.chat_template
    return tokenizer


def format_of(tokenizer: PreTrainedTokenizerBase, cfg: RunConfig) -> ChatFormat:
    return configured_format(tokenizer, cfg.generator, cfg.rollout)


def save_chat_files(tokenizer: PreTrainedTokenizerBase, cfg: RunConfig, run: RunFolder, folder: Path) -> None:
    """Put beside the weights what makes other programs prompt them, and end their replies, as the run did."""
    chat, name = format_of(tokenizer, cfg), "generation_config.json"
    prepare_for_saving(chat, cfg.rollout.append_only, shared_opening(run).examples)
    tokenizer.save_pretrained(folder)
    if chat.vision and cfg.rollout.images:
        chat.vision.save(folder)
    config = model_json(str(folder), name) or model_json(tokenizer.name_or_path, name) or {}
    config.pop("_from_model_config", None)
    more = (cfg.generator.sampling_params.additional_kwargs or {}).get("stop_token_ids") or ()
    # Some programs take only the first, so that is the tokenizer's own.
    ends = sorted({*chat.stop_ids, *more}, key=lambda end: (end != tokenizer.eos_token_id, end))
    write_text(folder / name, json.dumps(config | {"eos_token_id": ends}, indent=2) + "\n")


def _file_with_code(path: str, config: PreTrainedConfig) -> str | None:
    if getattr(config, "auto_map", None):
        return "config.json"
    named = (name for name in MAY_NAME_CODE if (model_json(path, name) or {}).get("auto_map"))
    return next(named, None) or (CUSTOM_GENERATE if model_file(path, CUSTOM_GENERATE) else None)


def _fetch(auto_class: type[AutoConfig | AutoTokenizer], key: str, path: str, cfg: RunConfig) -> Any:
    try:
        return auto_class.from_pretrained(path, trust_remote_code=trusts_remote_code(cfg))
    except Exception as error:  # The kind depends on where the name led: a folder, the cache or the network.
        missing = path.startswith(("/", ".", "~")) and not absolute(path).is_dir()
        reason = "There is no such folder." if missing else str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            backend = "" if cfg.backend == "gpu" else "backend=gpu and "
            reason = f"It needs code of its own. If you trust that, set {backend}{TRUST}."
        raise UserError(
            f"Cannot load the model '{path}'. {reason}\nSet {key} to a model's name on huggingface.co, or to a folder "
            "saved by transformers. A gated or private model also needs HF_TOKEN."
        ) from error
