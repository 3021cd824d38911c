"""Each fault costs the episode that has it and no other, and input past a limit is refused."""

import asyncio
import json
import re
import resource
import statistics
import sys
from types import SimpleNamespace

import aiohttp
import openai
import psutil
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from skyrl.backends.skyrl_train.utils.ppo_utils import compute_grpo_outcome_advantage
from support.engine import Say
from support.packages import ROOT, run
from support.rollouts import rig_for, workers
from support.runs import episodes, metrics, quick

from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.errors import RunError, UserError
from skyrl_verifiers.rollout.episodes import join_all
from skyrl_verifiers.rollout.gateway import Gateway
from skyrl_verifiers.rollout.isolation import Attempt, CrashIsolator
from skyrl_verifiers.rollout.protocol import BadRequest, parse_request
from skyrl_verifiers.trainer.batch import trainable_rows
from skyrl_verifiers.trainer.budget import FailureBudget
from skyrl_verifiers.types import Episode, Failure
from skyrl_verifiers.worker.limits import DEEPEST_JSON, LARGEST_REQUEST, LARGEST_TASK
from skyrl_verifiers.worker.tasks import stored_text
from skyrl_verifiers.worker.transport import http_client
from skyrl_verifiers.worker.wire import Outcome

SCORES = [1, 2, 6]


def advantages(output):
    """GRPO's, for the rows of one group that our trainer keeps."""
    rows = trainable_rows(output, ["a"] * len(output["rewards"]), needs_peers=True)
    rewards = torch.tensor([[output["rewards"][row]] for row in rows], dtype=torch.float32)
    return compute_grpo_outcome_advantage(rewards, torch.ones_like(rewards), ["a"] * len(rows))[0].flatten().tolist()


async def with_healthy_siblings(rig, fields, script=(), delay=2):
    """The faulty episode's record, once the others have been checked. They are still in play when it fails."""
    played = []
    rig.generator._observer = played.extend
    tasks = {"a_0": fields} | {f"a_{score}": {"score": score} for score in SCORES}
    slow = {f"a_{score}": [rig.engine.say("ok", delay=delay)] for score in SCORES}
    output = await rig.generate(tasks, slow | {"a_0": list(script)})
    assert output["rewards"][1:] == SCORES
    assert output["rollout_metrics"]["rollout/num_retries"] == sum(len(episode.retried) for episode in played)
    if played[0].failure:
        assert advantages(output) == pytest.approx([(score - 3) / statistics.stdev(SCORES) for score in SCORES], 1e-5)
        assert output["rewards"][0] == statistics.mean(SCORES)
    return played[0]


async def test_a_passing_fault_is_retried_and_a_lasting_one_only_so_often(tokenizer, scenarios):
    async with rig_for(tokenizer, scenarios, num_workers=1) as rig:
        script = ["first", Say([], status=500), "second", Say([100], reason="abort"), "third", "last"]
        episode = await with_healthy_siblings(rig, {"observations": ["Go on."], "score": 9}, script)
        assert [message["content"] for message in episode.trajectories[0].messages[1::2]] == ["third", "last"]
        assert ["broke" in episode.retried[0].cause, "abort" in episode.retried[1].cause] == [True, True]

        episode = await with_healthy_siblings(rig, {"fault": "raise"})
        assert ["the scorer broke" in one.traceback for one in (*episode.retried, episode.failure)] == [True] * 3
        assert [call.session for call in rig.engine.calls].count("a_0") == 1  # It was only scored again.

        episode = await with_healthy_siblings(rig, {"score": 9}, [Say([], drop=True)])
        assert episode.trajectories[0].reward == 9

        lasting = [({"fault": fault}, []) for fault in ("env", "nan", "inf", "none")]
        for reply in (Say([], status=500), Say([100], reason="abort"), Say([100], logprob=-9999.0)):
            lasting.append(({}, [reply] * 3))
        for fields, script in lasting:
            assert (await with_healthy_siblings(rig, fields, script, delay=0)).failure


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("exit", "ended with status 7"),
        pytest.param("hang", "was silent for 3 s", marks=pytest.mark.slow),
        pytest.param("kill", "ended with status (-9|137)", marks=pytest.mark.slow),
        pytest.param("block", "blocked its event loop", marks=pytest.mark.slow),
        pytest.param("hoard", "rollout.max_worker_memory_gb", marks=pytest.mark.slow),
    ],
)
async def test_the_deadly_episode_is_found_and_its_siblings_are_kept(tokenizer, scenarios, fault, cause):
    options = {"env_timeout": 3 if fault in ("hang", "block") else 600, "max_worker_memory_gb": 0.9, "max_retries": 0}
    async with rig_for(tokenizer, scenarios, num_workers=1, **options) as rig:
        assert re.search(cause, (await with_healthy_siblings(rig, {"fault": fault})).failure.cause)
        # Time spent waiting for the engine is not the environment's.
        slow = {"b_0": [rig.engine.say("slow", delay=4 * (fault == "hang"))]}
        assert (await rig.generate({"b_0": {"score": 2}}, slow))["rewards"] == [2]
    assert not [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", "3599"]]
    assert not workers()


@pytest.mark.slow
async def test_a_slow_sibling_of_a_deadly_episode_is_not_taken_for_a_block(tokenizer, scenarios, monkeypatch):
    monkeypatch.setattr("skyrl_verifiers.rollout.runner.CROWDED_SECONDS", 0.1)
    played = []
    async with rig_for(tokenizer, scenarios, num_workers=1, max_retries=0) as rig:
        rig.generator._observer = played.extend
        await rig.generate({"a_0": {"fault": "slow and synchronous", "score": 1}, "b_0": {"fault": "exit"}})
    assert played[0].trajectories[0].reward == 1
    assert not [failure for failure in played[0].retried if "blocked" in failure.cause]


@pytest.mark.slow
async def test_an_engine_that_never_replies_costs_one_episode_and_overlapping_batches_share_a_limit(
    tokenizer, scenarios
):
    async with rig_for(tokenizer, scenarios, engine_timeout=3, max_retries=0, max_concurrent=4) as rig:
        episode = await with_healthy_siblings(rig, {}, [rig.engine.say("late", delay=600)], delay=0)
        assert "rollout.engine_timeout" in episode.failure.cause

        halves = [{f"{half}_{sample}": {} for sample in range(4)} for half in "ab"]
        rig.engine.play({name: [rig.engine.say("ok", delay=1)] for half in halves for name in half})
        await asyncio.gather(*(rig.generator.generate(rig.batch(half)) for half in halves))
        assert rig.engine.most_at_once == 4


async def test_by_default_a_whole_batch_is_in_play_at_once(tokenizer, scenarios):
    async with rig_for(tokenizer, scenarios, num_workers=1) as rig:
        tasks = {f"a_{sample}": {} for sample in range(300)}
        rig.engine.play({name: [rig.engine.say("ok", delay=600)] for name in tasks})
        # SkyRL's client has a limit of its own, so the episodes are counted at the gateway.
        batch = asyncio.create_task(rig.generator.generate(rig.batch(tasks)))
        async with asyncio.timeout(120):
            while not (runner := rig.generator._runner) or len(runner._gateway._sessions) < len(tasks):
                await asyncio.sleep(0.05)
        assert not batch.done()
        batch.cancel()
        await asyncio.gather(batch, return_exceptions=True)


@pytest.mark.slow
async def test_waiting_for_a_slot_or_a_busy_worker_is_not_the_environments_time(tokenizer, scenarios):
    async with rig_for(tokenizer, scenarios, num_workers=1, env_timeout=4, max_retries=0, max_concurrent=60) as rig:
        batches = [
            rig.batch({f"{half}{score}_0": {"score": score, "fault": "slow start"} for score in range(35)})
            for half in "ab"
        ]
        outputs = await asyncio.gather(*map(rig.generator.generate, batches))
        assert [output["rewards"] for output in outputs] == [list(range(35))] * 2
        assert [output["rollout_metrics"]["rollout/num_retries"] for output in outputs] == [0, 0]


@pytest.mark.slow
async def test_a_worker_that_dies_as_it_starts_is_replaced_and_closing_ends_a_batch(
    tokenizer, scenarios, tmp_path, monkeypatch
):
    monkeypatch.setenv("SKYVF_ALLOW_WRITE", str(tmp_path))
    monkeypatch.setenv("SCENARIOS_TRIPWIRE", str(tripwire := tmp_path / "tripwire"))
    async with rig_for(tokenizer, scenarios, num_workers=1, max_retries=0) as rig:
        await rig.generate({"a_0": {}})
        tripwire.touch()
        workers()[0].kill()
        while workers():
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.5)
        assert (await with_healthy_siblings(rig, {"score": 9}, delay=0)).trajectories[0].reward == 9
        assert not tripwire.exists()

        script = {"b_0": ["first", rig.engine.say("late", delay=600)]}
        playing = asyncio.create_task(rig.generate({"b_0": {"observations": ["Go on."]}, "b_1": {}}, script))
        while not any(call.session == "b_0" for call in rig.engine.calls):
            await asyncio.sleep(0.05)
        await rig.generator.aclose()
        with pytest.raises(RuntimeError, match="closed while a batch was in play"):
            await playing
        assert "b_0" in rig.engine.finished
        assert not workers()


class Crowd:
    """Stands for a worker: if a deadly episode is in play, all that are in play are lost."""

    def __init__(self, deadly):
        self.deadly, self.playing, self.deaths = deadly, set(), 0
        self.isolator = CrashIsolator(lambda: self)

    def judge(self, number):
        async def play(pool, crowded):
            self.playing.add(number)
            try:
                await asyncio.sleep(0)
                lost, first = bool(self.playing & self.deadly), number == min(self.playing)
                self.deaths += lost and first
                await asyncio.sleep(3600 if number < 0 else 0)
                return Attempt([number], lost)
            finally:
                self.playing.discard(number)

        return self.isolator.play(number // 16, number, play)


@pytest.mark.parametrize("own_loop", [False, True])
async def test_a_classic_environment_hears_of_a_dropped_connection_as_from_openais_own_client(own_loop):
    async def answer(request):
        if request.match_info["name"] == "dropped":
            request.transport.abort()
        return web.json_response({"id": "served"})

    app = web.Application()
    app.router.add_get("/v1/models/{name}", answer)
    async with LoopbackServer(app) as server, http_client(url := str(server.make_url("/v1"))) as http:
        client = openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http)

        async def ask(name):
            call = client.models.retrieve(name)
            return await (asyncio.to_thread(asyncio.run, call) if own_loop else call)

        with pytest.raises(openai.APIConnectionError):
            await ask("dropped")
        assert (await ask("kept")).id == "served"


async def test_halving_singles_out_the_deadly_and_gives_up_when_all_are():
    crowd = Crowd({3, 200})
    verdicts = await asyncio.gather(*map(crowd.judge, range(256)))
    assert [verdict.results for verdict in verdicts] == [[number] for number in range(256)]
    assert {verdict.results[0] for verdict in verdicts if verdict.worker_lost} == {3, 200}
    assert crowd.deaths == 17

    crowd = Crowd(set(range(48)))  # Three tasks, in all their samples.
    for _ in range(2):
        verdicts = await asyncio.gather(*map(crowd.judge, range(256)))
        assert [bool(verdict and not verdict.worker_lost) for verdict in verdicts] == [False] * 48 + [True] * 208
    assert crowd.deaths < 40

    crowd = Crowd(set(range(4096)))
    assert all(not verdict or verdict.worker_lost for verdict in await asyncio.gather(*map(crowd.judge, range(4096))))
    assert crowd.deaths < 60


def test_an_error_that_the_environment_swallowed_fails_the_whole_of_a_compared_group():
    sessions = [SimpleNamespace(failure=Failure(cause), calls={}) for cause in ("The engine failed.", "Another cause.")]
    for relative, causes in ((True, 1), (False, 2)):
        assert len({failure.cause for failure in join_all(sessions, [Outcome(relative=relative)] * 2)}) == causes


async def test_a_cancelled_suspect_stops_playing():
    crowd = Crowd(set())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(crowd.judge(-1), 0.05)
    assert (await crowd.judge(1)).results == [1]
    assert not crowd.playing


FEW_FILES = """
import asyncio, sys
from transformers import AutoTokenizer
from support.rollouts import rig_for
from skyrl_verifiers.environments.store import Store

async def main():
    async with rig_for(AutoTokenizer.from_pretrained(sys.argv[1]), Store().resolve("scenarios"), max_retries=0) as rig:
        tasks = {f"t{number}_0": {"score": number} for number in range(300)}
        print((await rig.generate(tasks, {name: [rig.engine.say("ok", delay=0.2)] for name in tasks}))["rewards"])

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_hard_limit_on_open_files_lowers_the_concurrency_and_loses_nothing(scenarios, tiny_model):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    output = run(sys.executable, "-c", FEW_FILES, tiny_model, cwd=ROOT / "tests", preexec_fn=limit).stdout
    assert json.loads(output.splitlines()[-1]) == list(range(300))


def test_the_budget_is_spent_by_steps_in_a_row():
    def step(failed):
        return [
            Episode(None, "", "", 0, [], Failure("It broke.", None, []) if at < failed else None, 0) for at in range(4)
        ]

    budget = FailureBudget(RolloutOptions(), total_steps=99)
    for failed in (3, 3, 2, 3, 3):
        budget.spend(step(failed), trainable=True)
    with pytest.raises(RunError, match=r"Over 50% .* 3 step.*It broke"):
        budget.spend(step(3), trainable=True)


@pytest.mark.slow
def test_a_spent_budget_or_a_full_disk_stops_a_run_that_can_be_resumed(skyvf, scenarios, home, tiny_model, monkeypatch):
    budget = ["env.args.fault=sometimes", "rollout.max_failed_share=0", "trainer.max_training_steps=5"]
    result = skyvf("train", "scenarios", "run_dir=run", *quick(tiny_model), *budget, "trainer.eval_interval=-1")
    assert result.returncode == 1
    assert all(text in result.stderr.partition("error:")[2] for text in ("the scorer broke", "resume after step 2"))
    failed = [row for row in episodes(home / "run") if row["error"] and row["step"] == 1]
    assert metrics(home / "run")[0]["rollout/num_retries"] == 2 * len(failed) > 0
    assert all("in judged" in attempt["traceback"] for row in failed for attempt in json.loads(row["retried"]))

    again, save = ["train", "--resume", "run", "rollout.max_failed_share=1", "trainer.ckpt_interval=2"], torch.save
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda state, path: save(state, "/dev/full"))
        result = skyvf(*again)
    assert result.returncode == 1
    assert all(text in result.stderr for text in ("If the disk is full", "resume after step 2"))
    assert [path.name for path in (home / "run").glob("checkpoints/global_step_*")] == ["global_step_2"]

    assert skyvf(*again).returncode == 0
    assert [row["step"] for row in metrics(home / "run")] == [1, 2, 3, 4, 5]
    assert len(episodes(home / "run")) == 5 * 4 * 3


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def test_a_task_or_a_call_past_a_limit_is_refused():
    assert json.loads(stored_text(nested(DEEPEST_JSON))) == nested(DEEPEST_JSON)
    for payload, message in ((nested(DEEPEST_JSON + 1), "levels deep"), ({"a": "x" * LARGEST_TASK}, "over 64 MiB")):
        with pytest.raises(UserError, match=message):
            stored_text(payload)
    with pytest.raises(BadRequest, match="levels deep"):
        parse_request({"messages": [{"role": "user", "content": "Hi"}], "tools": [nested(DEEPEST_JSON)]})


async def test_an_endless_episode_fails_and_a_finished_one_is_not_served(tokenizer, scenarios, monkeypatch):
    monkeypatch.setattr("skyrl_verifiers.rollout.session.MOST_CALLS_AN_EPISODE", 2)
    gateways, ids, opening = [], [], Gateway.open
    monkeypatch.setattr(
        Gateway, "open", lambda self, one: gateways.append(self) or ids.append(one.id) or opening(self, one)
    )
    async with rig_for(tokenizer, scenarios, max_retries=0) as rig, aiohttp.ClientSession() as http:
        episode = await with_healthy_siblings(rig, {"observations": ["Again?"] * 5})
        assert "may make 2 model calls" in episode.failure.cause

        gateway = gateways[0]
        assert gateway.base_url.startswith("http://127.0.0.1:")
        huge = {"Content-Length": str(LARGEST_REQUEST + 1)}
        for key, extra, status in (("wrong", {}, 401), (gateway.secret, {}, 404), (gateway.secret, huge, 413)):
            url, headers = f"{gateway.base_url}/chat/completions", {"Authorization": f"Bearer {key}", **extra}
            async with http.post(url, json={"model": ids[0]}, headers=headers) as response:
                assert response.status == status
