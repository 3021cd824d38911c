"""What is left to do when an environment does not quite fit a release, or the local machine."""

from types import SimpleNamespace

import pytest

from skyrl_verifiers.environments.fitting import least_bad
from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.wire import CALL_PREFIX, TrialResult


@pytest.fixture
def classic(monkeypatch):
    """The installed Verifiers has no classic API, and these modules look at two of its classes."""
    for name in ("Environment", "EnvGroup"):
        monkeypatch.setattr(f"verifiers.{name}", object, raising=False)
    from skyrl_verifiers.worker.classic import batches, own_groups

    return SimpleNamespace(batches=batches, own_groups=own_groups)


def test_a_release_that_only_skips_a_method_is_better_than_one_whose_reward_raises():
    trials = {
        "broken": TrialResult("It failed."),
        "raises": TrialResult("A reward raised.", tolerable=True),
        "skips, and gives lists": TrialResult("It skips.", tolerable=True, misfits=2),
        "skips": TrialResult("It skips.", tolerable=True, misfits=1),
        "gives lists": TrialResult("It gives lists.", tolerable=True, worked_around=True),
    }
    for release in reversed(list(trials)[1:]):
        assert least_bad(trials) == release
        del trials[release]
    assert least_bad(trials) is None


def test_an_own_evaluate_is_no_sign_of_another_release(classic):
    class Benchmark:
        def evaluate(self, client, model): ...

    class Ranking(Benchmark):
        def a_generate(self, client, model): ...

    assert [classic.batches.skipped_method(env) for env in (Benchmark(), Ranking())] == [None, "Ranking.a_generate"]


@pytest.mark.parametrize(
    ("steps", "given", "rewards"),
    [([0.25, 0.5], [0, 0], [0.25, 0.5]), ([0.25, 0.5], [0, 3], [0, 3]), ([0.25, float("nan")], [0, 3], None)],
)
def test_steps_count_where_an_own_batch_method_gives_no_reward(classic, steps, given, rewards):
    own_groups, env = classic.own_groups, SimpleNamespace(rollout=print, rubric=None)
    group, returned = own_groups._GroupInPlay(["a", "b"]), []
    for step, reward in zip(steps, given, strict=True):
        episode, mark = group.add(retries=0), own_groups._MarkedId()
        mark.episode, response = episode.id, SimpleNamespace(id=f"{CALL_PREFIX}0", model=episode.id)
        episode.rollout = SimpleNamespace(state={"trajectory": [{"reward": step}]}, responses=[response], completion="")
        returned.append(classic.batches.Returned(mark, reward, {}))
    outcomes = own_groups.OwnGroupPlayer(env, None, "run_group", 0)._outcomes(group, returned)
    if rewards:
        assert [outcome.agents[0].reward for outcome in outcomes] == rewards
    else:
        assert ["not a finite number" in outcome.error for outcome in outcomes] == [True, True]


@pytest.mark.parametrize(("runtime", "tunnel"), [("prime", True), (None, False)])
def test_a_harness_in_primes_cloud_keeps_its_tunnel(monkeypatch, runtime, tunnel):
    from skyrl_verifiers.worker.v1 import remote

    monkeypatch.setitem(link.settings, "runtime", runtime)
    monkeypatch.setattr(remote, "mcp_launch", SimpleNamespace(**{remote.SERVER_RUNTIME: None}))
    remote.keep_servers_here(env := SimpleNamespace(_requires_tunnel=lambda shared: True), {})
    assert env._requires_tunnel({}) is tunnel
