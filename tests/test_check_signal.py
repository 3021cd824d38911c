"""`check` suggests a curriculum only where the benchmark saw one help."""

import pytest

from skyrl_verifiers.commands.check.audit import Audit
from skyrl_verifiers.commands.check.evidence import Evidence
from skyrl_verifiers.commands.check.findings import _signal
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.types import Episode, Row, Task, Trajectory


def episode(group, sample, reward):
    messages = [{"role": "user", "content": f"task {group}"}, {"role": "assistant", "content": f"reply {sample}"}]
    played = Trajectory("", reward, [Row([1], [2], [1], [0.0])], "stop", 1, 1, {}, messages)
    return Episode(Task("env", "{}", str(group), "{}"), "env", str(group), sample, [played], None, 0.0)


@pytest.mark.parametrize(
    ("mixed", "usual", "can_mutate", "suggested"),
    [(4, 0.0, True, True), (5, 0.0, True, False), (4, 0.0, False, False), (4, 1.0, True, False)],
    ids=["rare successes", "over a tenth", "no mutation", "rare failures"],
)
def test_a_curriculum_is_suggested_for_rare_successes_alone(mixed, usual, can_mutate, suggested):
    episodes = [
        episode(group, sample, 1 - usual if group < mixed and not sample else usual)
        for group in range(40)
        for sample in range(4)
    ]
    evidence = Evidence(episodes, can_mutate=can_mutate)
    (finding,) = _signal(evidence, RunConfig(), Audit(evidence, None))
    assert finding.code == "little_signal"
    assert ("curriculum=" in finding.message) == ("curriculum=accel_sparse" in finding.message) == suggested
