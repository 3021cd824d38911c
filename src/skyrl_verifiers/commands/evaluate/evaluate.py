"""Score a model on the validation tasks, and save the episodes and the result in a new folder."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

from skyrl_verifiers.backends.local.backend import load_engine
from skyrl_verifiers.commands.evaluate.models import load_tokenizer_of, load_weights, refuse_initial_adapter
from skyrl_verifiers.commands.evaluate.request import Request
from skyrl_verifiers.commands.evaluate.tasks import validation_items
from skyrl_verifiers.commands.inputs.models import format_of
from skyrl_verifiers.commands.results import EvalResult
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.sampling import check_sampling
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.tasks import Item, task_of
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, locked, making_folder, write_record
from skyrl_verifiers.images import LABEL
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.policy import Policy
from skyrl_verifiers.rollout.runner import Runner, episode_requests
from skyrl_verifiers.rollout.sandbox_check import check_sandboxes
from skyrl_verifiers.rollout.scores import by_source, score, source_name
from skyrl_verifiers.rollout.server import ServerPolicy, request_settings
from skyrl_verifiers.rollout.server_client import Address, connected
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.types import Episode

FORMAT_VERSION, RESULT_FILE, LOG_FILE = 1, "result.json", "environment.log"


class Evaluation:
    def __init__(self, request: Request, tasks: int | None, reporter: Reporter) -> None:
        self._request, self._tasks, self._reporter = request, tasks, reporter
        self._cfg = resolve(request.settings)

    def of_weights(self, output_dir: str | None) -> EvalResult:
        request, cfg, reporter = self._request, self._cfg, self._reporter
        weights = request.weights
        assert weights is not None
        with self._new_folder(output_dir) as folder:
            check_sampling(cfg.generator, local=True)  # A config for GPUs may hold settings that only vLLM has.
            if weights.path == cfg.trainer.policy.model.path:
                refuse_initial_adapter(cfg)
            with reporter.progress(f"Fetching {weights.path}"):
                tokenizer = load_tokenizer_of(weights, cfg)
            chat = format_of(tokenizer, cfg)
            items = validation_items(request, chat, self._tasks, reporter)
            check_sandboxes(map(task_of, items), cfg, reporter)
            if chat.vision and any(LABEL.search(message["content"]) for item in items for message in item["prompt"]):
                cfg.rollout = replace(cfg.rollout, images=True)
            with reporter.progress("Loading the model"):
                client = load_engine(cfg, tokenizer, load_weights(weights, cfg))
            engine = Engine(client, client.model_name, chat, cfg.generator, cfg.rollout)
            policy = asyncio.run(engine.policy(evaluating=True))
            episodes = asyncio.run(self._play(items, policy, folder))
            run = str(request.run.path) if request.run else None
            model = {"kind": weights.kind, "name": weights.path, "base": weights.base, "run": run}
            return _saved(model, cfg, episodes, folder)

    def of_server(self, address: Address, given: str | None, output_dir: str | None) -> EvalResult:
        cfg, reporter = self._cfg, self._reporter

        async def play(folder: Path) -> EvalResult:
            if cfg.generator.chat_template.name_or_path:
                reporter.warn("generator.chat_template is not used, since the server applies its own.")
            async with connected(address) as server:
                with reporter.progress(f"Asking {address.url}"):
                    name, listed = await server.model_name(given)
                    await server.try_out(settings := request_settings(name, cfg), listed, reporter)
                items = validation_items(self._request, None, self._tasks, reporter)
                episodes = await self._play(items, ServerPolicy(server, settings, cfg), folder)
            return _saved({"kind": "server", "name": name, "base_url": address.url}, cfg, episodes, folder)

        with self._new_folder(output_dir) as folder:
            return asyncio.run(play(folder))

    async def _play(self, items: list[Item], policy: Policy, folder: Path) -> list[Episode]:
        """The environments' log reaches `folder` only with the episodes, so that a refusal leaves nothing there."""
        cfg = self._cfg
        requests = episode_requests(items, cfg.generator.eval_n_samples_per_prompt)
        with tempfile.NamedTemporaryFile("a", encoding="utf-8", prefix="skyvf-eval-") as log:
            async with Runner(cfg.rollout, self._reporter, log, judge=cfg.judge) as runner:
                episodes = await runner.play(requests, policy, "Evaluating", cfg.generator.zero_reward_on_non_stop)
            shutil.copyfile(log.name, folder / LOG_FILE)
        return episodes

    @contextmanager
    def _new_folder(self, output_dir: str | None) -> Iterator[Path]:
        """A refusal leaves nothing behind."""
        cfg = self._cfg
        if cfg.env.id and not self._request.own_tasks:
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
            yield folder


def _saved(model: dict[str, str | None], cfg: RunConfig, episodes: list[Episode], folder: Path) -> EvalResult:
    threshold, generator = cfg.curriculum.success_threshold, cfg.generator
    sampling = {"samples": generator.eval_n_samples_per_prompt, **asdict(generator.eval_sampling_params)}
    played = dict.fromkeys((episode.task.environment, episode.task.env_args) for episode in episodes)
    result = EvalResult(
        model=dict.fromkeys(("kind", "name", "base", "run", "base_url")) | model,
        sampling={name: sampling[name] for name in ("samples", "temperature", "top_p", "max_generate_length", "stop")},
        played=[{"id": env_id, "env_args": args} for env_id, args in played],
        scores=score(episodes, threshold),
        environments={source_name(source): score(own, threshold) for source, own in by_source(episodes).items()},
        output_dir=str(folder),
    )
    write_rollouts(folder / "rollouts", 0, "eval", episodes)
    write_record(folder / RESULT_FILE, FORMAT_VERSION, result.record())
    return result
