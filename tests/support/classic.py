"""The classic test environments under real Verifiers releases. Each release is installed once a session."""

import functools
from dataclasses import replace

import pytest

from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.reporter import Reporter
from support.hub import local_hub
from support.packages import ROOT

SCORING = (ROOT / "tests/envs/classic_scoring.py").read_text()
GAME = (ROOT / "tests/envs/classic_game.py").read_text()
OTHERS = {f"{name}.py": (ROOT / f"tests/envs/classic_{name}.py").read_text() for name in ("story", "batches")}
# What ties the game to a release, by a real change in Verifiers, and the day on which it is published.
TIES = {
    "0.3.1": ("", "2026-09-01"),
    # Gone by 0.3.1, with the rest of the old v1.
    "0.1.14": ("from verifiers.v1.toolset import Toolset", "2026-06-01"),
    # A task's name as plain text loads under any release, and fails in an episode from 0.1.14 on.
    "0.1.9.post3": (
        "plain_rows = rows\ndef rows(numbers): return plain_rows(numbers).add_column('task', ['quiz'] * len(numbers))",
        "2026-01-20",
    ),
    # So does this signature, from 0.1.8 on.
    "0.1.7.post0": (
        "async def done(self, messages, state, **kwargs): return len(replies(messages)) >= 2\nGame.is_completed = done",
        "2025-11-10",
    ),
    # This never fails, but from the day that messages became objects it would see no reply.
    "0.1.3.post0": (
        "seen = replies\ndef replies(messages): return seen([m for m in messages if isinstance(m, dict)]) or ['']",
        "2025-09-08",
    ),
}


@functools.cache
def game_for(release):
    """Installs from a local Hub, with no pin, the game that was written for a release."""
    tie, day = TIES[release]
    env_id = f"era-{release.replace('.', '-')}/classic-game"
    with local_hub() as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIME_API_BASE_URL", hub.url)
        hub.publish(env_id, f"{GAME}\n{tie}\n", day=day, more={"scoring.py": SCORING, **OTHERS})
        environment = install(Store(), env_id, Reporter())
    assert environment.verifiers == release
    return environment


@functools.cache
def beside_game(release, module):
    """Another environment in the game's package."""
    game = game_for(release)
    Store().add(other := replace(game, id=game.id.replace("classic-game", module), module=module))
    return other


def scoring_for(release):
    return beside_game(release, "scoring")
