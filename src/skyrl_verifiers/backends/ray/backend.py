"""Put a run together on SkyRL's Ray workers and vLLM servers.

The trainer stays in this process, not in a Ray task as in SkyRL's own entry point. So the terminal, Ctrl-C, the store
and the lock on the run folder work as they do on the local backend.
"""

import shutil
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp
from loguru import logger
from ray.exceptions import RayError
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import InferenceServerTimeoutError
from skyrl.backends.skyrl_train.utils.ppo_utils import sync_registries
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.deadline import StepTimeoutError

from skyrl_verifiers.backends.base import Backend
from skyrl_verifiers.backends.lesson import Lesson
from skyrl_verifiers.backends.ray import cluster, fsdp_workers, job_secrets, preflight, server_patches
from skyrl_verifiers.backends.ray.cluster_pool import worker_placement
from skyrl_verifiers.backends.ray.experiment import VerifiersExperiment
from skyrl_verifiers.backends.ray.export import save_merged, set_adapter_aside
from skyrl_verifiers.backends.ray.internals import (
    mute_unfinished_sessions,
    scrape_only_if_served,
    set_up_trainer,
    stop_router,
)
from skyrl_verifiers.backends.ray.references import References
from skyrl_verifiers.backends.ray.supervised import imitate_on_ranks
from skyrl_verifiers.backends.ray.teacher import launched_teacher
from skyrl_verifiers.buckets import is_url
from skyrl_verifiers.config import placement
from skyrl_verifiers.errors import RunError, count, describe
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.secrets import redact
from skyrl_verifiers.trainer.context import RunContext, StartedTeacher
from skyrl_verifiers.trainer.loggers import Loggers

OUT_OF_MEMORY = (
    "Lower trainer.max_tokens_per_microbatch (or, where that is -1, the two trainer.micro_*_batch_size_per_gpu), or "
    "generator.inference_engine.gpu_memory_utilization.\n"
)
NO_TOKEN = (
    "Your Ray cluster asks for no token, so whoever reaches it can run code on it, an environment included. Start it, "
    "and run this, with RAY_AUTH_MODE=token and one RAY_AUTH_TOKEN."
)


class RayBackend(Backend):
    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._cfg = run.inputs.cfg
        checkpoints = self._cfg.trainer.ckpt_path
        # The workers load a reference from a disk. In the run folder, it reaches the bucket with the rest.
        self._references = References((run.folder.path if is_url(checkpoints) else Path(checkpoints)) / "references")

    def check(self) -> None:
        with self._checked():
            pass

    def imitate(self, lesson: Lesson, folder: Path) -> Generator[float]:
        """In a Ray job of its own, whose end frees the GPUs for the engines."""
        self.run.log_to_file()
        with self._connected():
            try:
                yield from imitate_on_ranks(self._cfg, self.run.inputs.tokenizer, lesson, folder)
            except RunError:
                raise
            except RuntimeError as error:  # SkyRL's, when GPUs do not come in time.
                logger.exception("The warm start's workers failed.")
                raise RunError(self._explain(error)) from error

    @contextmanager
    def started(self, loggers: Loggers) -> Iterator[str]:
        cfg, reporter, engine = self._cfg, self.run.reporter, self._cfg.generator.inference_engine
        self.run.log_to_file()
        mute_unfinished_sessions()
        engine.router_init_kwargs = server_patches.router_arguments(engine.router_init_kwargs)
        with self._checked() as workers, ExitStack() as stack:
            self._until_stopped = stack
            if not job_secrets.uses_token():
                reporter.warn(NO_TOKEN)
            with reporter.progress("Starting vLLM and SkyRL's workers"):
                scrape_only_if_served(cfg)
                sync_registries()
                try:
                    experiment = VerifiersExperiment(self, loggers, workers)
                    stack.callback(stop_router, experiment)
                    set_up_trainer(experiment)
                except RuntimeError as error:  # SkyRL's, when GPUs do not come in time or the router exits.
                    logger.exception("The workers or the engines did not start.")
                    raise RunError(self._explain(error)) from error
            yield count(sum(claim.gpus for claim in placement.claims(placement.reading(cfg))), "GPU")

    def build_models(self, *worker_classes: type) -> None:
        fsdp = self._cfg.trainer.strategy == "fsdp"
        RayPPOTrainer.build_models(self.trainer, *(fsdp_workers.worker_classes() if fsdp else worker_classes))
        dispatch, optim_step = self.trainer.dispatch, self.trainer.dispatch.optim_step

        def counted(model: str) -> float | None:
            dispatch.num_updates += 1
            return optim_step(model)

        dispatch.num_updates, dispatch.optim_step = 0, counted

    def start_teacher(self) -> StartedTeacher:
        return launched_teacher(self._cfg, self._until_stopped)

    def renew_reference(self) -> None:
        checkpointer = self.trainer.checkpointer
        # Not `global_step`: the asynchronous trainer has already counted the next step.
        folder = self._references.folder(checkpointer.trained.step)
        shutil.rmtree(folder, ignore_errors=True)
        self.export_policy(folder)
        self.trainer.dispatch.init_model("ref", str(folder))
        self._references.keep_only(folder, self._references.trained_against(checkpointer.committed.step))

    def restore_reference(self) -> None:
        folder = self._references.trained_against(self.trainer.checkpointer.committed.step)
        # The run may take other steps this time, and a later resume must not find the lost ones in their place.
        self._references.keep_only(folder)
        if folder:
            self.trainer.dispatch.init_model("ref", str(folder))

    async def release_engines(self) -> None:
        client = self.trainer.inference_engine_client
        try:
            if self.trainer.colocate_all and not await client.is_sleeping():
                await client.sleep()
        finally:
            await client.teardown()

    def export_policy(self, folder: Path) -> None:
        """SkyRL exports an adapter alone. It is kept among the exports, and merged into the model."""
        super().export_policy(folder)
        if (folder / "adapter_config.json").exists():
            save_merged(self._cfg.trainer.policy, set_adapter_aside(folder, self._cfg), folder)
            self.trainer.tokenizer.save_pretrained(folder)

    @contextmanager
    def _checked(self) -> Iterator[WorkerPlacement]:
        """A Ray that can take the run, and where environments run on it. No GPU is claimed yet."""
        cfg, run = self._cfg, self.run
        with run.reporter.progress("Checking the engine's arguments"):
            preflight.check_engine(cfg)
        with self._connected():
            with run.reporter.progress("Checking the nodes and the environment"):
                preflight.check_nodes(cfg, run.folder)
                workers = worker_placement(cfg.gpu)
                preflight.play_scripted(run.inputs, run.worker_log, workers)
            yield workers

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                self._redact_logs()  # Those of a run that was killed.
                stack.callback(self._redact_logs)
                with self.run.reporter.progress("Starting Ray"):
                    stack.enter_context(cluster.connected(self._cfg))
                yield
        except (RayError, aiohttp.ClientError, InferenceServerTimeoutError, StepTimeoutError) as error:
            logger.exception("A worker or an engine failed.")
            raise RunError(self._explain(error)) from error

    def _redact_logs(self) -> None:
        """SkyRL's processes write these themselves, past our filter."""
        folder = Path(self._cfg.trainer.log_path)
        with suppress(OSError):  # A full disk must not hide why the run ended.
            for path in (*folder.glob("infra-*.log"), *folder.glob("router-*.log")):
                job_secrets.redact_log(path)

    def _explain(self, error: Exception) -> str:
        cause = redact(describe(getattr(error, "cause", None) or error)).strip()
        memory = OUT_OF_MEMORY if "memory" in cause.lower() else ""
        resume = f"\nTo resume:\n  {self.run.resume_command()}" if self.run.folder.status() else ""
        return (
            f"One of SkyRL's workers or engines failed. {cause[-2000:]}\n{memory}Their logs are in "
            f"{self._cfg.trainer.log_path}.{resume}"
        )
