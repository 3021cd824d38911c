"""Make the model that RL starts from. Each stage leaves a model's folder in the run folder, on either backend."""

import gc
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.backends.local.backend import load_policy
from skyrl_verifiers.commands.inputs.models import format_of
from skyrl_verifiers.commands.warm_start.scratch import save_scratch_model
from skyrl_verifiers.commands.warm_start.supervised import chat_rows, fit
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import POLICY, Settings
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.data.tasks import TaskDataset, task_of
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.files import write_record
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.extras import ORACLE, BaselineEpisode, extras_of
from skyrl_verifiers.types import Message, Row, Task

REPLY_KEY = "generator.sampling_params.max_generate_length"
FOLDER, RECORD_FILE, FORMAT_VERSION = "warm_start", "warm_start.json", 1
TOKENIZER_TASKS, TOKENIZER_BASELINES = 500, (ORACLE, "random")


def with_scratch_model(settings: Settings, reporter: Reporter) -> Settings:
    """The settings with a new model, whose tokenizer has seen training tasks only."""
    cfg = resolve(settings)
    tasks = TaskDataset.read(cfg.data.train_data, cfg.env.id, cfg.env.args)
    if not tasks:
        raise UserError("There are no training tasks. Make them with `skyvf prepare ENV_ID`.")
    chats: list[list[Message]] = []
    with reporter.progress("Making a model from scratch"):
        for group in _sample(tasks, TOKENIZER_TASKS, seed=0):
            with extras_of(group[0][0], reporter) as extras:
                names = [name for name in TOKENIZER_BASELINES if name in extras.baselines]
                for task, prompt in group:
                    chats += [extras.play(name, task).messages for name in names] or [prompt]
        folder = Path(str(cfg.run_dir)) / SCRATCH
        save_scratch_model(cfg.scratch, chats, cfg.trainer.seed, folder)
    return settings.updated({POLICY: str(folder)}, chosen=False)


def warm_started(
    settings: Settings, tokenizer: PreTrainedTokenizerBase, tasks: TaskDataset, reporter: Reporter
) -> Settings:
    """The settings with the warmed model as the policy. A reference and a critic that followed it still do."""
    cfg = resolve(settings)
    options = cfg.warm_start
    episodes = _oracle_episodes(tasks, options.steps * options.batch_size, cfg.trainer.seed, reporter)
    chat = format_of(tokenizer, cfg)
    folder = Path(str(cfg.run_dir)) / FOLDER
    encoded = [chat_rows(chat, episode.messages, cfg.rollout.append_only, options.max_turns) for episode in episodes]
    settings = _with_room_for_replies(settings, cfg, encoded, reporter)
    losses = _train(cfg, encoded, folder, reporter)
    gc.collect()
    torch.cuda.empty_cache()  # The run's own models are about to need the device.
    tokenizer.save_pretrained(folder)
    record = {
        "model": cfg.trainer.policy.model.path,
        **vars(options),
        "episodes": len(episodes),
        "oracle_reward": fmean(episode.reward for episode in episodes),
        "losses": losses,
    }
    write_record(folder / RECORD_FILE, FORMAT_VERSION, record)
    reporter.note(
        f"Warm start: {count(options.steps, 'supervised step')} on {len(episodes)} of the oracle's episodes took "
        f"the loss from {losses[0]:.2f} to {losses[-1]:.2f}. Step 0 is that model, so any gain from there is RL's own."
    )
    # With no steps left, the saved config repeats the RL and does not warm the model twice.
    return settings.updated({POLICY: str(folder), "warm_start.steps": 0}, chosen=False)


def _with_room_for_replies(
    settings: Settings, cfg: RunConfig, episodes: list[list[Row]], reporter: Reporter
) -> Settings:
    """RL would cut off, and punish, the very replies that the model has just been taught."""
    masks = (row.loss_mask for rows in episodes for row in rows)
    longest = max(len(list(run)) for mask in masks for trained, run in groupby(mask) if trained)
    limit = cfg.generator.sampling_params.max_generate_length
    if longest <= limit:
        return settings
    if REPLY_KEY in settings.chosen:
        reporter.warn(f"The oracle's replies take up to {longest} tokens, and {REPLY_KEY}={limit} will cut them off.")
        return settings
    reporter.note(f"The oracle's replies take up to {longest} tokens, so that is {REPLY_KEY}.")
    return settings.updated({REPLY_KEY: longest}, chosen=False)


def _train(cfg: RunConfig, episodes: list[list[Row]], folder: Path, reporter: Reporter) -> list[float]:
    policy = load_policy(cfg)
    longest = max(len(row.prompt_ids) + len(row.response_ids) for rows in episodes for row in rows)
    window = getattr(policy.model.config.get_text_config(), "max_position_embeddings", None) or longest
    if longest > window:
        raise UserError(
            f"An episode of the oracle has {longest} tokens, and the model takes {window}. Choose a model with a "
            "longer context, or set warm_start.steps=0."
        )
    policy.set_checkpointing(cfg.trainer.gradient_checkpointing and longest > cfg.local.pack_tokens)
    losses = []
    with reporter.progress("Warm start", cfg.warm_start.steps) as advance:
        for loss in fit(policy, episodes, cfg.warm_start, cfg.trainer.seed):
            losses.append(loss)
            advance()
    policy.export(folder)
    return losses


def _oracle_episodes(tasks: TaskDataset, most: int, seed: int, reporter: Reporter) -> list[BaselineEpisode]:
    episodes = []
    with reporter.progress("Playing the oracle", min(most, len(tasks))) as advance:
        for group in _sample(tasks, most, seed):
            with extras_of(group[0][0], reporter) as extras:
                if ORACLE not in extras.baselines:
                    raise UserError(
                        f"{group[0][0].environment} has no oracle to learn from. Set warm_start.steps=0, or give its "
                        f"taskset a play_baseline method, with '{ORACLE}' among its BASELINES."
                    )
                for task, _ in group:
                    episodes.append(extras.play(ORACLE, task, seed))
                    advance()
    return episodes


def _sample(tasks: TaskDataset, most: int, seed: int) -> Sequence[list[tuple[Task, list[Message]]]]:
    """At most `most` tasks with their prompts, grouped by the worker that they need."""
    groups = defaultdict(list)
    for index in Random(seed).sample(range(len(tasks)), min(most, len(tasks))):
        item = tasks[index]
        task = task_of(item)
        groups[task.environment, task.env_args].append((task, item["prompt"]))
    return list(groups.values())
