"""Put a run together on SkyRL's Ray workers and vLLM servers.

The trainer stays in this process, not in a Ray task as in SkyRL's own entry point. So the terminal, Ctrl-C, the store
and the lock on the run folder work as they do on the local backend.
"""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import aiohttp
from loguru import logger
from ray.exceptions import RayError
from skyrl.backends.skyrl_train.utils.ppo_utils import sync_registries

from skyrl_verifiers.backends.base import Job
from skyrl_verifiers.backends.ray import cluster, job_secrets, preflight, server_patches
from skyrl_verifiers.backends.ray.cluster_pool import worker_placement
from skyrl_verifiers.backends.ray.experiment import VerifiersExperiment
from skyrl_verifiers.backends.ray.internals import (
    mute_unfinished_sessions,
    scrape_only_if_served,
    set_up_trainer,
    stop_router,
)
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import RunError, describe
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.secrets import redact
from skyrl_verifiers.trainer.resumable import ResumableTrainer

OUT_OF_MEMORY = (
    "Lower trainer.max_tokens_per_microbatch (or, where that is -1, the two trainer.micro_*_batch_size_per_gpu), or "
    "generator.inference_engine.gpu_memory_utilization.\n"
)
NO_TOKEN = (
    "Your Ray cluster asks for no token, so whoever reaches it can run code on it, an environment included. Start it, "
    "and run this, with RAY_AUTH_MODE=token and one RAY_AUTH_TOKEN."
)


def check_ahead(plan: RunInputs, run: RunFolder, reporter: Reporter, worker_log: IO[str]) -> None:
    """Make the checks of `on_gpus` alone, before other work that a refusal would waste."""
    with _checked(plan, run, reporter, worker_log):
        pass


@contextmanager
def on_gpus(job: Job) -> Iterator[tuple[ResumableTrainer, str]]:
    """The trainer with its models loaded, and where they are."""
    cfg, reporter, engine = job.plan.cfg, job.reporter, job.plan.cfg.generator.inference_engine
    job.log_to_file()
    mute_unfinished_sessions()
    engine.router_init_kwargs = server_patches.router_arguments(engine.router_init_kwargs)
    with _checked(job.plan, job.run, reporter, job.worker_log) as workers, ExitStack() as stack:
        if not job_secrets.uses_token():
            reporter.warn(NO_TOKEN)
        with reporter.progress("Starting vLLM and SkyRL's workers"):
            scrape_only_if_served(cfg)
            sync_registries()
            try:
                experiment = VerifiersExperiment(job, workers)
                stack.callback(stop_router, experiment)
                trainer = set_up_trainer(experiment)
            except RuntimeError as error:  # SkyRL's, when GPUs do not come in time or the router exits.
                logger.exception("The workers or the engines did not start.")
                raise RunError(_explain(error, cfg, job.run, reporter)) from error
        gpus = sum(claim.gpus for claim in placement.claims(placement.reading(cfg)))
        yield trainer, f"{gpus} GPU(s)"


@contextmanager
def _checked(plan: RunInputs, run: RunFolder, reporter: Reporter, worker_log: IO[str]) -> Iterator[WorkerPlacement]:
    """A Ray that can take the run, and where environments run on it. No GPU is claimed yet."""
    cfg = plan.cfg
    try:
        with ExitStack() as stack:
            with reporter.progress("Checking the engine's arguments"):
                preflight.check_engine(cfg)
            stack.enter_context(_redacting_logs(Path(cfg.trainer.log_path)))
            with reporter.progress("Starting Ray"):
                stack.enter_context(cluster.connected(cfg))
            with reporter.progress("Checking the nodes and the environment"):
                preflight.check_nodes(cfg, run)
                workers = worker_placement(cfg.gpu)
                preflight.play_scripted(plan, worker_log, workers)
            yield workers
    except (RayError, aiohttp.ClientError) as error:
        logger.exception("A worker or an engine failed.")
        raise RunError(_explain(error, cfg, run, reporter)) from error


@contextmanager
def _redacting_logs(folder: Path) -> Iterator[None]:
    """SkyRL's processes write these themselves, past our filter."""

    def mask() -> None:
        with suppress(OSError):  # A full disk must not hide why the run ended.
            for path in (*folder.glob("infra-*.log"), *folder.glob("router-*.log")):
                job_secrets.redact_log(path)

    mask()  # Those of a run that was killed.
    try:
        yield
    finally:
        mask()


def _explain(error: Exception, cfg: RunConfig, run: RunFolder, reporter: Reporter) -> str:
    cause = redact(describe(getattr(error, "cause", None) or error)).strip()
    memory = OUT_OF_MEMORY if "memory" in cause.lower() else ""
    resume = f"\nTo resume:\n  {reporter.program} train --resume {shlex.quote(str(run.path))}"
    return (
        f"One of SkyRL's workers or engines failed. {cause[-2000:]}\n{memory}Their logs are in "
        f"{cfg.trainer.log_path}.{resume if run.status() else ''}"
    )
