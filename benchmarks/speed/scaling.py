"""What ten times the episodes, the turns and the exported tasks cost, in CPU time."""

import sys
import tempfile
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Any

import peers
import rig

ROUNDS = 3
# "About ten".
MOST_GROWTH, MOST_TRAINER_GROWTH = 12.5, 11
Generate = Callable[[dict[str, Any]], Awaitable[Any]]
Costs = tuple[list[rig.Cost], list[rig.Cost]]


async def _growth(paths: dict[str, Generate], small: list[rig.Play], large: list[rig.Play]) -> dict[str, Costs]:
    """What each path spends on the small batch and on the large one, in each round."""
    costs: dict[str, Costs] = {api: ([], []) for api in paths}
    for _ in range(ROUNDS):
        for api, generate in paths.items():
            for size, wanted in enumerate((small, large)):
                output, cost = await rig.metered(generate(rig.batch(api, wanted)))
                rig.check_played(output, wanted)
                costs[api][size].append(cost)
    return costs


async def rollouts() -> list[bool]:
    async with rig.engine() as client, rig.generator(client) as ours:
        theirs = peers.skyrl_generator(client)
        paths: dict[str, Generate] = {"v1": ours.generate, "classic": ours.generate}
        for api in paths:
            await ours.generate(rig.batch(api, rig.plays(256)))
        paths["gym"] = lambda batch: theirs.generate(batch, disable_tqdm=True)
        episodes = await _growth(paths, rig.plays(256), rig.plays(2560))
        turns = await _growth(paths, rig.plays(64, 5), rig.plays(64, 50))

    def row(figure: str, costs: dict[str, Costs], api: str, workers: bool = True) -> bool:
        (small, large), (peer_small, peer_large) = (
            [median(cost.own + workers * cost.workers for cost in rounds) for rounds in costs[path]]
            for path in (api, "gym")
        )
        # SkyRL's generator does no more in a late turn than send a longer prompt, so its excess is that cost.
        sending = max(0.0, peer_large - 10 * peer_small) if costs is turns else 0.0
        growth, most = (large - sending) / small, MOST_GROWTH if workers else MOST_TRAINER_GROWTH
        return rig.report(
            f"{figure}, {api}" + ", trainer process" * (not workers),
            f"{small:.2f} to {large:.2f} CPU-s",
            f"`SkyRLGymGenerator`, {peer_small:.2f} to {peer_large:.2f} CPU-s",
            f"{growth:.1f} times" + ", apart from sending" * (costs is turns),
            f"at most {most}",
            met=growth <= most,
        )

    return [
        *(row("256 to 2,560 episodes", episodes, api) for api in ("v1", "classic")),
        *(row("5 to 50 turns", turns, api) for api in ("v1", "classic")),
        row("5 to 50 turns", turns, "v1", workers=False),
    ]


async def export() -> list[bool]:
    def prepare(size: int) -> rig.Finished:
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["prepare", rig.game("v1").id, "--output-dir", folder, "--env-args", f'{{"size": {size}}}']
            return rig.run([sys.executable, "-m", "skyrl_verifiers.cli.main", *arguments])

    start, small, large = map(prepare, (10, 50_000, 500_000))
    growth = (large.cpu - start.cpu) / (small.cpu - start.cpu)
    times = f"{small.cpu - start.cpu:.1f} to {large.cpu - start.cpu:.1f} CPU-s, after starting"
    sizes = f"{small.memory / 1e6:.0f} to {large.memory / 1e6:.0f} MB", "", f"{large.memory / small.memory:.2f} times"
    figure = "50,000 to 500,000 exported tasks"
    return [
        rig.report(figure, times, "", f"{growth:.1f} times", f"at most {MOST_GROWTH}", met=growth <= MOST_GROWTH),
        rig.report(f"{figure}, peak memory", *sizes, "bounded", met=large.memory <= 1.25 * small.memory),
    ]
