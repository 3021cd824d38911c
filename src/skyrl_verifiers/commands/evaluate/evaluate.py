"""Score a model on the validation tasks, and save the episodes and the result in a new folder."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from skyrl_verifiers.backends.local.backend import load_engine
from skyrl_verifiers.commands.evaluate.models import (
    load_tokenizer_of,
    load_weights,
    refuse_initial_adapter,
    require_local_sampling,
)
from skyrl_verifiers.commands.evaluate.request import Request
from skyrl_verifiers.commands.evaluate.tasks import chosen_items, validation_tasks, with_validation_files
from skyrl_verifiers.commands.inputs.models import format_of
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.tasks import Item
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, locked, making_folder, write_record
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.policy import Policy
from skyrl_verifiers.rollout.runner import Runner, episode_requests
from skyrl_verifiers.rollout.scores import Scores, by_source, score, source_name
from skyrl_verifiers.rollout.server import ServerPolicy, request_settings
from skyrl_verifiers.rollout.server_client import Address, connected
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.types import Episode

FORMAT_VERSION, RESULT_FILE, LOG_FILE = 1, "result.json", "environment.log"


@dataclass(frozen=True)
class Result:
    model: dict[str, str | None]
    sampling: dict[str, Any]
    played: list[dict[str, str]]
    """The id and the arguments of each environment."""
    scores: Scores
    environments: dict[str, Scores]
    output_dir: str

    def record(self) -> dict[str, Any]:
        fields = asdict(self)
        return {**fields.pop("scores"), **fields}


@dataclass(frozen=True)
class Evaluation:
    request: Request
    tasks: int | None
    reporter: Reporter

    def of_weights(self, output_dir: str | None) -> Result:
        request, weights, reporter = self.request, self.request.weights, self.reporter
        assert weights is not None
        with self._folders(output_dir) as (folder, scratch, log):
            require_local_sampling(cfg := resolve(request.settings))
            if weights.path == cfg.trainer.policy.model.path:
                refuse_initial_adapter(cfg)
            with reporter.progress(f"Fetching {weights.path}"):
                tokenizer = load_tokenizer_of(weights, cfg)
            cfg = with_validation_files(request, scratch, reporter)
            chat = format_of(tokenizer, cfg)
            items = chosen_items(validation_tasks(request, cfg, chat, reporter), self.tasks)
            with reporter.progress("Loading the model"):
                engine = load_engine(cfg, tokenizer, load_weights(weights, cfg))

            async def play() -> list[Episode]:
                policy = await Engine(engine, engine.model_name, chat, cfg.generator, cfg.rollout).policy(
                    evaluating=True
                )
                return await self._play(items, policy, cfg, log)

            run = str(request.run.path) if request.run else None
            model = {"kind": weights.kind, "name": weights.path, "base": weights.base, "run": run}
            return _saved(model, cfg, asyncio.run(play()), folder, log)

    def of_server(self, address: Address, given: str | None, output_dir: str | None) -> Result:
        request, reporter = self.request, self.reporter

        async def play(folder: Path, scratch: Path, log: IO[str]) -> Result:
            cfg = resolve(request.settings)
            if cfg.generator.chat_template.name_or_path:
                reporter.warn("generator.chat_template is not used, since the server applies its own.")
            async with connected(address) as server:
                with reporter.progress(f"Asking {address.url}"):
                    name, listed = await server.model_name(given)
                    await server.try_out(settings := request_settings(name, cfg), listed, reporter)
                cfg = with_validation_files(request, scratch, reporter)
                items = chosen_items(validation_tasks(request, cfg, None, reporter), self.tasks)
                episodes = await self._play(items, ServerPolicy(server, settings, cfg), cfg, log)
            return _saved({"kind": "server", "name": name, "base_url": address.url}, cfg, episodes, folder, log)

        with self._folders(output_dir) as places:
            return asyncio.run(play(*places))

    async def _play(self, items: list[Item], policy: Policy, cfg: RunConfig, log: IO[str]) -> list[Episode]:
        requests = episode_requests(items, cfg.generator.eval_n_samples_per_prompt)
        async with Runner(cfg.rollout, self.reporter, log) as runner:
            return await runner.play(requests, policy, "Evaluating", cfg.generator.zero_reward_on_non_stop)

    @contextmanager
    def _folders(self, output_dir: str | None) -> Iterator[tuple[Path, Path, IO[str]]]:
        """The folder for the result, one for work, and the environments' log. A refusal leaves nothing behind."""
        cfg = resolve(self.request.settings)
        if cfg.env.id and not self.request.own_tasks:
            Store().resolve(cfg.env.id)  # A mistyped name need not wait for a download.
        name = f"{cfg.environment.env_class}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        folder = absolute(output_dir or f"evals/{name}")
        with making_folder(folder), ExitStack() as stack:
            try:
                stack.enter_context(locked(folder, wait=False))
            except BlockingIOError as error:
                raise UserError(f"Another command is using {folder}. Choose another --output-dir.") from error
            if any(folder.iterdir()):
                raise UserError(f"{folder} is not empty, and nothing is overwritten. Choose another --output-dir.")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skyvf-eval-")))
            yield folder, scratch, stack.enter_context((scratch / LOG_FILE).open("a", encoding="utf-8"))


def _saved(model: dict[str, str | None], cfg: RunConfig, episodes: list[Episode], folder: Path, log: IO[str]) -> Result:
    threshold, generator = cfg.curriculum.success_threshold, cfg.generator
    sampling = {"samples": generator.eval_n_samples_per_prompt, **asdict(generator.eval_sampling_params)}
    played = dict.fromkeys((episode.task.environment, episode.task.env_args) for episode in episodes)
    result = Result(
        model=dict.fromkeys(("kind", "name", "base", "run", "base_url")) | model,
        sampling={name: sampling[name] for name in ("samples", "temperature", "top_p", "max_generate_length", "stop")},
        played=[{"id": env_id, "env_args": args} for env_id, args in played],
        scores=score(episodes, threshold),
        environments={source_name(source): score(own, threshold) for source, own in by_source(episodes).items()},
        output_dir=str(folder),
    )
    write_rollouts(folder / "rollouts", 0, "eval", episodes)
    shutil.copyfile(log.name, folder / LOG_FILE)
    write_record(folder / RESULT_FILE, FORMAT_VERSION, result.record())
    return result
