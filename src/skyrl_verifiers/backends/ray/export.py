"""Make a whole model of the adapter that SkyRL's FSDP workers export."""

import shutil
from pathlib import Path
from typing import Any

from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from skyrl.train.config import PolicyConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from skyrl_verifiers.backends.adapters import merged
from skyrl_verifiers.backends.ray.tied_weights import as_vllm_holds
from skyrl_verifiers.config.architecture import has_vision
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import RunError

MADE_BY = "run_dir.txt"


def adapter_folder(exports: Path, run: Path) -> Path:
    """Where a run keeps its adapter. Outside the run's folder, `adapter` may be another run's or the user's."""
    folder = exports / "adapter"
    ours = folder.is_relative_to(run) or ((folder / MADE_BY).is_file() and (folder / MADE_BY).read_text() == str(run))
    return folder if ours or not folder.exists() else exports / f"adapter-{run.name}"


def set_adapter_aside(folder: Path, cfg: RunConfig) -> Path:
    """Move the adapter in `folder` among the run's exports, and say where it is."""
    assert cfg.run_dir is not None
    adapter = adapter_folder(Path(cfg.trainer.export_path), Path(cfg.run_dir))
    shutil.rmtree(adapter, ignore_errors=True)
    adapter.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(folder, adapter)
    (adapter / MADE_BY).write_text(cfg.run_dir)
    return adapter


def save_merged(policy: PolicyConfig, adapter: Path, folder: Path, trust: bool = True) -> None:
    """During a run, SkyRL's workers have already run any code that comes with the model."""
    config = AutoConfig.from_pretrained(policy.model.path, trust_remote_code=trust, **policy.model_config_kwargs)
    # The class that the workers chose, since the names of the adapter's weights follow from it.
    kind = (
        AutoModelForImageTextToText if has_vision(config) and not policy.language_model_only else AutoModelForCausalLM
    )
    # In float32, since a small update would vanish when it is added to bfloat16 weights.
    base = kind.from_pretrained(policy.model.path, config=config, dtype="float32", trust_remote_code=trust)
    adapted: Any = get_peft_model(as_vllm_holds(base), PeftConfig.from_pretrained(str(adapter)))
    weights = load_file(adapter / "adapter_model.safetensors")
    # PEFT itself only warns, and the merged model is then the untrained one.
    if unmatched := sorted(weights.keys() ^ get_peft_model_state_dict(adapted).keys()):
        raise RunError(
            f"The trained adapter does not fit {policy.model.path}: {len(unmatched)} weights, such as {unmatched[0]}, "
            f"are in only one of them. No model was exported. The adapter is kept in {adapter}."
        )
    set_peft_model_state_dict(adapted, weights)
    merged(adapted).save_pretrained(folder)
    for path in adapter.glob("*processor_config.json"):  # vLLM cannot serve a vision model without them.
        shutil.copy(path, folder)
