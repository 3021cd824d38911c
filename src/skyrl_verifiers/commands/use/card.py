"""The model card of an export. It is meant for others, so it holds no path of this machine and no secret."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path, PurePath
from typing import Any

from transformers import AutoConfig

from skyrl_verifiers.backends.adapters import ADAPTER_CONFIG, BASE_FOLDER
from skyrl_verifiers.commands.use.trained import USAGE_FILE, Prompting, TrainedModel
from skyrl_verifiers.config.architecture import has_vision, trusts_remote_code
from skyrl_verifiers.files import read_text
from skyrl_verifiers.report.answer import run_answers
from skyrl_verifiers.report.reader import overlap_of
from skyrl_verifiers.report.settings import MAIN_KEYS, UNSET
from skyrl_verifiers.runs.held_out import evaluations_in
from skyrl_verifiers.runs.summary import summarise
from skyrl_verifiers.secrets import HIDDEN, map_texts, redact, without_secrets

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
PATH = re.compile(r"(?:git\+)?file:|~?/")
PATH_WITHIN = re.compile(r"file:/|(?<![\w:/<])~?/[^\s/]+/")
KEYS = (
    *MAIN_KEYS[1:],
    *("algo.name", "filter.name", "curriculum.name", "trainer.policy.model_config_kwargs"),
    *("generator.chat_template_kwargs", "rollout.renderer", "rollout.append_only", "rollout.max_turns"),
    *(f"generator.eval_sampling_params.{name}" for name in ("temperature", "max_generate_length", "stop")),
)
LORA_KEYS = tuple(f"trainer.policy.model.lora.{name}" for name in ("rank", "alpha", "target_modules"))
LONGEST_VALUE = 500


def model_card(trained: TrainedModel, prompting: Prompting, folder: Path, picked: bool) -> str:
    """`folder` holds the rest of the export. `picked` says that its step was chosen by the held-out reward."""
    adapter, origin = (folder / ADAPTER_CONFIG).is_file(), _origin(trained)
    own_base = (folder / BASE_FOLDER).is_dir()
    head = [f"library_name: {'peft' if adapter else 'transformers'}", "pipeline_tag: text-generation"]
    if HUB_NAME.fullmatch(origin) and not own_base:  # The Hub would put an adapter on the model that is named here.
        head.append(f"base_model: {json.dumps(origin)}")
    parts = [
        "\n".join(["---", *head, "tags: [skyrl-verifiers, reinforcement-learning]", "---"]),
        f"# {'A LoRA adapter' if adapter else 'A model'} trained with skyrl-verifiers",
        " ".join(_about(trained, origin, own_base)),
        "## Held-out reward",
        *_results(trained, picked),
        "## Loading it",
        _example(trained, prompting, folder),
        "The chat template writes the prompts of training, also if you pass `tools`.",
        "## Settings",
        "\n".join(f"- `{key}`: {_code(value)}" for key, value in _settings(trained)),
    ]
    return "\n\n".join(parts) + "\n"


def _origin(trained: TrainedModel) -> str:
    """The model before any warm start."""
    path, record = trained.cfg.trainer.policy.model.path, trained.run.warm_start / "warm_start.json"
    warmed = Path(path) == trained.run.warm_start and record.is_file()
    return str(json.loads(read_text(record)).get("model", path)) if warmed else path


def _about(trained: TrainedModel, origin: str, own_base: bool) -> Iterator[str]:
    run = trained.run
    environments = ", ".join(map(_code, run.read_start()["environments"]))
    yield f"These are the weights of step {trained.weights.step:,} of a run on {environments}."
    if PurePath(origin).name == "scratch" and (run.path / "scratch").is_dir():
        yield "It began with a new model with random weights."
    else:
        yield f"It began with {_code(origin)}{'' if HUB_NAME.fullmatch(origin) else ', a local model'}."
    if Path(trained.cfg.trainer.policy.model.path) == run.warm_start:
        yield "Supervised training came first, and step 0 is the model after that."
    if own_base:
        yield f"The adapter applies only to the model in `{BASE_FOLDER}/`."
    if run.status() != "finished":
        yield "The run had not finished."


def _results(trained: TrainedModel, picked: bool) -> Iterator[str]:
    """The comparison is never that of a step which was picked for its score."""
    run, step = trained.run, trained.weights.step or 0
    summary, evaluations = summarise(run, "exported"), evaluations_in(run.read_metrics())
    own = next((one for one in evaluations if one.step == step), None)
    if own is None:
        yield "These weights were not evaluated."
    else:
        failed = f", of which {own.failed:,} failed and are left out" if own.failed else ""
        yield f"These weights had a mean reward of {own.reward:.3f} in {own.episodes:,} held-out episodes{failed}."
    if picked:
        yield (
            f"They were picked by that score from {len(evaluations):,} evaluations. It is therefore no fresh estimate, "
            "and is likely to be too high."
        )
    else:
        summary = replace(summary, after=next((one for one in reversed(evaluations) if 0 < one.step <= step), None))
    if summary.after and (answers := run_answers(run, summary)):
        yield f"The evaluation at step {summary.after.step:,}, against the one before training:"
        names = (" ".join(map(_code, filter(None, (one["environment"], one["agent"])))) for one in answers)
        yield "\n".join(f"- {name}: {one['sentence']}" for name, one in zip(names, answers, strict=True))
    yield from filter(None, [overlap_of(run).about_prompts()])


def _example(trained: TrainedModel, prompting: Prompting, folder: Path) -> str:
    cfg, adapter = trained.cfg, (folder / ADAPTER_CONFIG).is_file()
    kind, source = "AutoModelForImageTextToText" if cfg.rollout.images else "AutoModelForCausalLM", "folder"
    if adapter:
        base = str(trained.weights.base)
        source = json.dumps(base if HUB_NAME.fullmatch(base) else "BASE_MODEL_FOLDER")
        source = f'f"{{folder}}/{BASE_FOLDER}"' if (folder / BASE_FOLDER).is_dir() else source
        whole = cfg.backend == "gpu" and not cfg.trainer.policy.language_model_only
        if whole and has_vision(AutoConfig.from_pretrained(base, trust_remote_code=trusts_remote_code(cfg))):
            kind = "AutoModelForImageTextToText"  # As SkyRL's workers, since the adapter's names follow from it.
    lines = [
        *(["import json", ""] if prompting.system_prompt else []),
        *(["from peft import PeftModel"] if adapter else []),
        f"from transformers import {kind}, AutoTokenizer, GenerationConfig",
        "",
        'folder = "."  # The folder that holds this file.',
        "tokenizer = AutoTokenizer.from_pretrained(folder)",
        f'model = {kind}.from_pretrained({source}, dtype="float32")',
        *(["model = PeftModel.from_pretrained(model, folder)"] if adapter else []),
        "config = GenerationConfig.from_pretrained(folder, max_new_tokens=256)",
    ]
    if (folder / "chat_template.jinja").is_file():
        lines.append('messages = [{"role": "user", "content": "Hello"}]')
        if prompting.system_prompt:
            lines.append(f'system = json.load(open(f"{{folder}}/{USAGE_FILE}"))["system_prompt"]  # As in training.')
            lines.append('messages.insert(0, {"role": "system", "content": system})')
        lines.append(
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")'
        )
    else:
        lines.append('inputs = tokenizer("Hello", return_tensors="pt")')
    lines.append('reply = model.generate(**inputs, generation_config=config)[0, inputs["input_ids"].shape[1] :]')
    return "\n".join(["```python", *lines, "print(tokenizer.decode(reply, skip_special_tokens=True))", "```"])


def _settings(trained: TrainedModel) -> Iterator[tuple[str, Any]]:
    config, stored = asdict(trained.cfg), trained.run.read_start()["settings"]
    keys = KEYS + (LORA_KEYS if trained.cfg.trainer.policy.model.lora.rank > 0 else ())
    values = {key: reduce(dict.__getitem__, key.split("."), config) for key in keys}
    arguments = {key.removeprefix("env.args."): value for key, value in stored.items() if key.startswith("env.args.")}
    values |= {"env.args": (stored.get("env.args") or {}) | arguments, "env.mix": stored.get("env.mix")}
    return ((key, value) for key, value in values.items() if json.dumps(value).strip('"') not in UNSET)


def _code(value: Any) -> str:
    """A code span, in which Markdown and HTML are text."""
    value = map_texts(without_secrets(value), lambda _, text: _without_path(text))
    text = redact(value if isinstance(value, str) and value.isprintable() else json.dumps(value))[:LONGEST_VALUE]
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _without_path(text: str) -> str:
    return PurePath(text).name if PATH.match(text) else HIDDEN if PATH_WITHIN.search(text) else text
