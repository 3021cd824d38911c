"""Checks that run before any GPU is claimed. Each refusal names its fix."""

import asyncio
import copy
import dataclasses
import tempfile
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import ray
from ray.exceptions import RayError
from skyrl.backends.skyrl_train.inference_servers.utils import build_frozen_vllm_cli_args, build_vllm_cli_args
from transformers import AutoConfig

from skyrl_verifiers.backends.ray import cluster, machine_checks
from skyrl_verifiers.buckets import BucketPath, is_url
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.architecture import trusts_remote_code
from skyrl_verifiers.config.renamed import ENGINE
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, describe, did_you_mean
from skyrl_verifiers.files import making_folder
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.engine import prompt_rules, sampling_settings
from skyrl_verifiers.rollout.generator import configured_format
from skyrl_verifiers.rollout.output import require_one_row
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.rollout.runner import Runner
from skyrl_verifiers.rollout.scores import commonest_failure
from skyrl_verifiers.rollout.script import ScriptPolicy
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.trainer.several_rows import check_forks
from skyrl_verifiers.types import Episode, EpisodeRequest, Task
from skyrl_verifiers.worker.limits import MOST_CALLS_AN_EPISODE

SCRIPTED_TURNS = 3
# One for each sample, since an environment may fail on a single odd reply and still be fit to train on.
SCRIPTED_REPLIES = ("<answer>1</answer>", "I do not know.")


def check_engine(cfg: RunConfig) -> None:
    """SkyRL hands vLLM any argument that it is given, and vLLM ignores those that it does not know."""
    get, plain, teacher = placement.reading(cfg), copy.deepcopy(cfg), cfg.trainer.teacher
    if placement.has_own_engines(get):
        plain.generator.inference_engine.engine_init_kwargs = {}
        _check_arguments(cfg, ENGINE, lambda: build_vllm_cli_args(plain))
        _check_model_fits_engine(cfg, ENGINE, cfg.trainer.policy.model.path)
    if placement.launches_teacher(get):
        engine = dataclasses.replace(teacher.inference_engine, engine_init_kwargs={})
        _check_arguments(cfg, placement.TEACHER_ENGINE, lambda: build_frozen_vllm_cli_args(teacher.model, engine, 0))
        _check_model_fits_engine(cfg, placement.TEACHER_ENGINE, teacher.model)


def _check_arguments(cfg: RunConfig, section: str, skyrl_arguments: Callable[[], Namespace]) -> None:
    from vllm import AsyncEngineArgs
    from vllm_router.router_args import RouterArgs

    engine = placement.reading(cfg)(section)
    try:
        arguments = {*vars(skyrl_arguments()), *_field_names(AsyncEngineArgs)}
    except ValueError as error:
        raise UserError(f"vLLM refuses this config: {error}. Change the keys that it names.") from error
    for kind in ("engine", "prefill", "decode", "router"):
        known, owner = (_field_names(RouterArgs), "vLLM's router") if kind == "router" else (arguments, "vLLM")
        for name in getattr(engine, f"{kind}_init_kwargs").keys() - known:
            raise UserError(
                f"{owner} has no argument '{name}'.{did_you_mean(name, known)} Correct {section}.{kind}_init_kwargs."
            )


def _field_names(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


def _check_model_fits_engine(cfg: RunConfig, section: str, path: str) -> None:
    engine = placement.reading(cfg)(section)
    model = AutoConfig.from_pretrained(path, trust_remote_code=trusts_remote_code(cfg)).get_text_config()
    heads = getattr(model, "num_attention_heads", None)
    if heads and heads % engine.tensor_parallel_size:
        raise UserError(
            f"vLLM cannot share the {heads} attention heads of {path} among {engine.tensor_parallel_size} GPUs. Give "
            f"{section}.tensor_parallel_size a divisor of {heads}."
        )


def check_nodes(cfg: RunConfig, run: RunFolder) -> None:
    """Any node with a GPU may get one of SkyRL's workers, which write checkpoints and read models by their paths."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in cluster.nodes() if node.gpus and node.id != here]
    if not others:
        return
    trainer = cfg.trainer
    models = [getattr(trainer, role).model.path for role in placement.roles(placement.reading(cfg))]
    models += [trainer.teacher.model] * placement.launches_teacher(placement.reading(cfg))
    in_bucket = is_url(trainer.ckpt_path)
    checkpoints = run.path if in_bucket else Path(trainer.ckpt_path)
    with (
        making_folder(checkpoints),
        tempfile.NamedTemporaryFile(dir=run.path, prefix=".shared-") as in_run,
        tempfile.NamedTemporaryFile(dir=checkpoints, prefix=".shared-") as by_checkpoints,
    ):
        paths = {in_run.name: str(run.path), by_checkpoints.name: str(checkpoints)}
        paths |= {path: path for path in models if Path(path).is_dir()}
        task = ray.remote(machine_checks.report_node)
        reports = [task.options(**node.pinned).remote(trainer.strategy, list(paths)) for node in others]
        for node, report in zip(others, reports, strict=True):
            try:
                found = ray.get(report)
            except RayError as error:
                found = machine_checks.NodeReport("", [describe(getattr(error, "cause", error))], [], [])
            if found.missing_modules or found.version != version("skyrl-verifiers"):
                lack = ", ".join(found.missing_modules) or f"it has skyrl-verifiers {found.version}"
                raise UserError(
                    f"Ray on the node {node.address} does not run in this GPU runtime ({lack}). Run `skyvf gpu setup` "
                    "there, and start Ray with the `ray` that it names."
                )
            if found.faults:
                raise UserError("\n".join([f"The node {node.address} cannot run vLLM.", *found.faults]))
            for path in found.missing_paths:
                raise UserError(
                    f"The node {node.address} does not see {paths[path]}. Put run_dir, trainer.ckpt_path and any "
                    "model folder on a disk that every node with a GPU mounts at the same path."
                )
            if in_bucket:
                _require_bucket_from(node, BucketPath(trainer.ckpt_path))


def _require_bucket_from(node: cluster.Node, bucket: BucketPath) -> None:
    try:
        ray.get(ray.remote(BucketPath.require_writable).options(**node.pinned).remote(bucket))
    except RayError as error:
        raise UserError(f"On the node {node.address}: {getattr(error, 'cause', error)}") from error


def play_scripted(inputs: RunInputs, worker_log: IO[str], workers: WorkerPlacement) -> None:
    """Play a task of each environment, through the real gateway, at each place where workers will run."""
    if not inputs.cfg.gpu.scripted_rollout:
        return
    data = inputs.data
    tasks = [*data.validation.one_of_each_environment(), *data.train.one_of_each_environment()]
    tasks = list({(task.environment, task.env_args): task for task in tasks}.values())

    async def play_everywhere() -> list[list[Episode]]:
        return await asyncio.gather(*(_play(inputs, worker_log, place, tasks) for place in places))

    places = workers.places()
    for place, episodes in zip(places, asyncio.run(play_everywhere()), strict=True):
        for task in tasks:
            _judge([episode for episode in episodes if episode.task == task], place)


async def _play(inputs: RunInputs, worker_log: IO[str], place: WorkerPlacement, tasks: list[Task]) -> list[Episode]:
    cfg, tokenizer = inputs.cfg, inputs.tokenizer
    turns = min(cfg.rollout.max_turns or SCRIPTED_TURNS, SCRIPTED_TURNS)
    options = dataclasses.replace(cfg.rollout, max_turns=turns, num_workers=1, max_retries=0)
    requests = [
        EpisodeRequest(task, task.environment, str(number), sample)
        for number, task in enumerate(tasks)
        for sample in range(len(SCRIPTED_REPLIES))
    ]
    replies = [tokenizer.encode(text, add_special_tokens=False) for text in SCRIPTED_REPLIES]
    scripts = {request.name: [replies[request.sample]] * MOST_CALLS_AN_EPISODE for request in requests}
    rules = prompt_rules(configured_format(tokenizer, cfg.generator, options), cfg.generator, options)
    async with Runner(options, Reporter(), worker_log, place, cfg.judge) as runner:
        await runner.start(tasks)
        episodes = await runner.play(requests, ScriptPolicy(rules, sampling_settings(cfg.generator), scripts))
    trained = inputs.data.train.one_of_each_environment()
    check_forks([episode for episode in episodes if episode.task in trained], cfg)
    if not cfg.generator.step_wise_trajectories:
        for episode in episodes:
            require_one_row(episode)
    return episodes


def _judge(episodes: list[Episode], place: WorkerPlacement) -> None:
    if all(episode.failure for episode in episodes):
        raise UserError(
            f"A scripted rollout of {episodes[0].task.environment} failed on {place.name}. "
            f"{commonest_failure(episodes)}\nFix the environment, or give it the variables that it needs; "
            "gpu.forward_variables names those for other nodes. If only the scripted replies are at fault, set "
            "gpu.scripted_rollout=false."
        )
