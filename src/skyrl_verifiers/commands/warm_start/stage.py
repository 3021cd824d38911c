"""Make the model that RL starts from. Each stage leaves a model's folder in the run folder, on either backend."""

import asyncio
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from statistics import fmean

from transformers import AutoConfig

from skyrl_verifiers.backends.lesson import Lesson
from skyrl_verifiers.commands.inputs.models import ADAPTER_KEY, format_of
from skyrl_verifiers.commands.warm_start.chats import Demonstration
from skyrl_verifiers.commands.warm_start.record import write_warm_start
from skyrl_verifiers.commands.warm_start.rows import Transcriber
from skyrl_verifiers.commands.warm_start.scratch import save_scratch_model
from skyrl_verifiers.commands.warm_start.sources import Material, sample
from skyrl_verifiers.config.architecture import context_window, trusts_remote_code
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import POLICY, Settings
from skyrl_verifiers.config.warm_start import SCRATCH, WarmStartOptions
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import UnfitChat
from skyrl_verifiers.rollout.chat.tool_calls import as_plain_chat, with_parsed_arguments
from skyrl_verifiers.rollout.extras import ORACLE, extras_of
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.types import Message, Row

Imitate = Callable[[Lesson, Path], Generator[float]]
"""As `Backend.imitate`."""

REPLY_KEY, STEPS = "generator.sampling_params.max_generate_length", "warm_start.steps"
TOKENIZER_TASKS, TOKENIZER_BASELINES = 500, (ORACLE, "random")
EPOCHS = 3
# With these in it, the saved config repeats the RL and does not warm the model twice.
DONE = {STEPS: 0} | dict.fromkeys(
    f"warm_start.{name}" for name in ("epochs", "data", "teacher.base_url", "teacher.model", "teacher.api_key_var")
)


def asks_for_warm_start(settings: Settings, options: WarmStartOptions, reporter: Reporter) -> bool:
    """Naming a source is enough, unless the user has also written 0 steps."""
    if STEPS not in settings.written:
        return bool(options.steps or options.epochs or options.source)
    if options.steps and options.epochs:
        raise UserError(f"{STEPS} and warm_start.epochs both say how long the warm start is. Leave one out.")
    if not options.steps and options.source:
        reporter.note(f"{STEPS} is 0, so there is no warm start, and {options.source} is not used.")
    return bool(options.steps)


def with_scratch_model(settings: Settings, reporter: Reporter) -> Settings:
    """The settings with a new model, whose tokenizer has seen training tasks only."""
    cfg = resolve(settings)
    tasks = TaskDataset.read(cfg.data.train_data, cfg.env.id, cfg.env.args)
    if not tasks:
        raise UserError("There are no training tasks. Make them with `skyvf prepare ENV_ID`.")
    chats: list[list[Message]] = []
    with reporter.progress("Making a model from scratch"):
        for group in sample(tasks, TOKENIZER_TASKS, seed=0):
            with extras_of(group[0][0], reporter) as extras:
                names = [name for name in TOKENIZER_BASELINES if name in extras.baselines]
                for task, prompt in group:
                    chats += [extras.play(name, task).messages for name in names] or [prompt]
        folder = Path(str(cfg.run_dir)) / SCRATCH
        save_scratch_model(cfg.scratch, chats, cfg.trainer.seed, folder)
    return settings.updated({POLICY: str(folder)}, chosen=False)


def refit_scratch_model(cfg: RunConfig, material: Material) -> None:
    """Make it again, with a tokenizer that knows the replies and the tools of the chats that it will imitate."""
    branches = [one.chat for one in material.demonstrations]
    chats = [as_plain_chat(with_parsed_arguments(branch.messages), branch.tools) for branch in branches]
    save_scratch_model(cfg.scratch, chats, cfg.trainer.seed, Path(cfg.trainer.policy.model.path))


def warm_started(
    inputs: RunInputs, material: Material, imitate: Imitate, run: RunFolder, reporter: Reporter
) -> Settings:
    """The settings with the warmed model as the policy. A reference and a critic that followed it still do."""
    cfg, options = inputs.cfg, inputs.cfg.warm_start
    taught = asyncio.run(_transcribed(inputs, material, reporter))
    lesson = lesson_of([rows for _, rows in taught], options, cfg.trainer.seed)
    settings = _with_room_for_replies(inputs.settings, cfg, lesson.episodes, reporter)
    losses = []
    with reporter.progress("Warm start", lesson.steps) as advance, closing(imitate(lesson, run.warm_start)) as updates:
        for loss in updates:
            losses.append(loss)
            advance()
    inputs.tokenizer.save_pretrained(run.warm_start)
    rewards = [one.reward for one, _ in taught if one.reward is not None]
    record = {
        "model": cfg.trainer.policy.model.path,
        "source": material.source,
        **asdict(options),
        "steps": lesson.steps,
        "batch_size": lesson.batch_size,
        "episodes": len(taught),
        "dropped": {"validation": material.held_out, "unfit": len(material.demonstrations) - len(taught)},
        "oracle_reward" if material.source == ORACLE else "reward": fmean(rewards) if rewards else None,
        "losses": losses,
    }
    write_warm_start(run, record, {one.task_id for one, _ in taught if one.task_id})
    chats = f"{len(taught)} of the oracle's episodes" if material.source == ORACLE else count(len(taught), "chat")
    reporter.note(
        f"Warm start: {count(lesson.steps, 'supervised step')} on {chats} took the loss from {losses[0]:.2f} to "
        f"{losses[-1]:.2f}. Step 0 is that model, so any gain from there is RL's own."
    )
    # An initial adapter is now a part of the weights.
    done = {key: value for key, value in (DONE | {ADAPTER_KEY: None}).items() if key in settings.values}
    return settings.updated({POLICY: str(run.warm_start), **done}, chosen=False)


def lesson_of(episodes: list[list[Row]], options: WarmStartOptions, seed: int) -> Lesson:
    """Epochs take the place of a recipe's steps."""
    if options.steps and not options.epochs:
        return Lesson(episodes, options.steps, options.batch_size, options.lr, seed)
    size = min(options.batch_size, len(episodes))
    return Lesson(episodes, math.ceil((options.epochs or EPOCHS) * len(episodes) / size), size, options.lr, seed)


async def _transcribed(
    inputs: RunInputs, material: Material, reporter: Reporter
) -> list[tuple[Demonstration, list[Row]]]:
    """The chats that the model can take, each with its rows."""
    cfg, policy = inputs.cfg, inputs.cfg.trainer.policy
    config = AutoConfig.from_pretrained(
        policy.model.path, trust_remote_code=trusts_remote_code(cfg), **policy.model_config_kwargs
    )
    window = context_window(config) or math.inf
    # An oracle's text is what its environment must read, think tags included.
    transcriber = Transcriber(
        format_of(inputs.tokenizer, cfg), cfg.rollout.append_only, cfg.warm_start.max_turns, material.source != ORACLE
    )
    taught, causes = [], []
    with reporter.progress("Tokenising the chats", len(material.demonstrations)) as advance:
        for one in material.demonstrations:
            await asyncio.sleep(0)  # Or Ctrl-C would have to wait for the end.
            advance()
            try:
                rows = await transcriber.rows(one.chat)
            except UnfitChat as error:
                causes.append(f"{one.place}: {error}")
                continue
            if (longest := max(len(row.prompt_ids) + len(row.response_ids) for row in rows)) > window:
                causes.append(f"{one.place}: It has {longest} tokens, and the model takes {window}.")
            else:
                taught.append((one, rows))
    if not taught:
        raise UserError(
            f"The model can take none of the warm start's chats. The first is {causes[0]} Choose another model or "
            f"other chats, or set {STEPS}=0."
        )
    if causes:
        reporter.warn(f"Dropped {count(len(causes), 'chat')} that the model cannot take. The first is {causes[0]}")
    for cause, replies in transcriber.shortened.items():
        reporter.note(f"A part of {replies:,} of the replies is left out, since {cause}.")
    return taught


def _with_room_for_replies(
    settings: Settings, cfg: RunConfig, episodes: list[list[Row]], reporter: Reporter
) -> Settings:
    """RL would cut off, and punish, the very replies that the model has just been taught."""
    masks = (row.loss_mask for rows in episodes for row in rows)
    longest = max(len(list(run)) for mask in masks for trained, run in groupby(mask) if trained)
    limit, cause = cfg.generator.sampling_params.max_generate_length, "The warm start's replies take up to"
    if longest <= limit:
        return settings
    if REPLY_KEY in settings.chosen:
        reporter.warn(f"{cause} {longest} tokens, and {REPLY_KEY}={limit} will cut them off.")
        return settings
    reporter.note(f"{cause} {longest} tokens, so that is {REPLY_KEY}.")
    return settings.updated({REPLY_KEY: longest}, chosen=False)
