"""Put a run together on SkyRL's Ray workers and vLLM servers.

The trainer stays in this process, not in a Ray task as in SkyRL's own entry point. So the terminal, Ctrl-C, the store
and the lock on the run folder work as they do on the local backend.
"""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import aiohttp
from loguru import logger
from ray.exceptions import RayError

from skyrl_verifiers.config import placement
from skyrl_verifiers.errors import RunError, describe
from skyrl_verifiers.gpu import cluster, preflight
from skyrl_verifiers.gpu.experiment import VerifiersExperiment
from skyrl_verifiers.gpu.workers import worker_site
from skyrl_verifiers.training.job import Job
from skyrl_verifiers.training.resumable import ResumableTrainer
from skyrl_verifiers.training.skyrl_internals import mute_unfinished_sessions, set_up_trainer, stop_router

OUT_OF_MEMORY = (
    "Lower trainer.micro_train_batch_size_per_gpu and micro_forward_batch_size_per_gpu, or "
    "generator.inference_engine.gpu_memory_utilization.\n"
)


@contextmanager
def on_gpus(job: Job) -> Iterator[tuple[ResumableTrainer, str]]:
    """The trainer with its models loaded, and where they are."""
    cfg, reporter = job.plan.cfg, job.reporter
    job.log_to_file()
    mute_unfinished_sessions()
    try:
        with ExitStack() as stack:
            with reporter.progress("Checking the engine's arguments"):
                preflight.check_engine(cfg)
            with reporter.progress("Starting Ray"):
                stack.enter_context(cluster.connected(cfg))
            with reporter.progress("Checking the nodes and the environment"):
                preflight.check_nodes(cfg, job.run)
                site = worker_site(cfg.gpu)
                preflight.play_scripted(job, site)
            with reporter.progress("Starting vLLM and SkyRL's workers"):
                try:
                    experiment = VerifiersExperiment(job, site)
                    stack.callback(stop_router, experiment)
                    trainer = set_up_trainer(experiment)
                except RuntimeError as error:  # SkyRL's, when GPUs do not come in time or the router exits.
                    logger.exception("The workers or the engines did not start.")
                    raise RunError(_explain(error, job)) from error
            gpus = sum(claim.gpus for claim in placement.claims(placement.reading(cfg)))
            yield trainer, f"{gpus} GPU(s)"
    except (RayError, aiohttp.ClientError) as error:
        logger.exception("A worker or an engine failed.")
        raise RunError(_explain(error, job)) from error


def _explain(error: Exception, job: Job) -> str:
    cause = describe(getattr(error, "cause", None) or error).strip()
    memory = OUT_OF_MEMORY if "memory" in cause.lower() else ""
    resume = f"\nTo resume:\n  {job.reporter.program} train --resume {shlex.quote(str(job.run.path))}"
    return (
        f"One of SkyRL's workers or engines failed. {cause[-2000:]}\n{memory}Their logs are in "
        f"{job.plan.cfg.trainer.log_path}.{resume if job.run.status() else ''}"
    )
