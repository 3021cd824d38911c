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
MOST_GROWTH = 12.5
Generate = Callable[[dict[str, Any]], Awaitable[Any]]


async def _growth(paths: dict[str, Generate], small: list[rig.Play], large: list[rig.Play]) -> dict[str, list[float]]:
    """Each path's seconds for the small batch and the large one."""
    seconds: dict[tuple[str, int], list[float]] = {}
    for _ in range(ROUNDS):
        for api, generate in paths.items():
            for size, wanted in enumerate((small, large)):
                output, cost = await rig.metered(generate(rig.batch(api, wanted)))
                rig.check_played(output, wanted)
                seconds.setdefault((api, size), []).append(cost.own + cost.workers)
    return {api: [median(seconds[api, size]) for size in (0, 1)] for api in paths}


async def rollouts() -> list[bool]:
    async with rig.engine() as client, rig.generator(client) as ours:
        theirs = peers.skyrl_generator(client)
        paths: dict[str, Generate] = {"v1": ours.generate, "classic": ours.generate}
        for api in paths:
            await ours.generate(rig.batch(api, rig.plays(256)))
        paths["gym"] = lambda batch: theirs.generate(batch, disable_tqdm=True)
        episodes = await _growth(paths, rig.plays(256), rig.plays(2560))
        turns = await _growth(paths, rig.plays(64, 5), rig.plays(64, 50))

    def row(figure: str, costs: dict[str, list[float]], api: str, longer_prompts: bool) -> bool:
        (small, large), (peer_small, peer_large) = costs[api], costs["gym"]
        # SkyRL's generator does no more in a late turn than send a longer prompt, so its excess is that cost.
        sending = max(0.0, peer_large - 10 * peer_small) if longer_prompts else 0.0
        growth = (large - sending) / small
        return rig.report(
            f"{figure}, {api}",
            f"{small:.1f} to {large:.1f} CPU-s",
            f"`SkyRLGymGenerator`, {peer_small:.1f} to {peer_large:.1f} CPU-s",
            f"{growth:.1f} times" + ", apart from sending" * longer_prompts,
            f"at most {MOST_GROWTH}",
            met=growth <= MOST_GROWTH,
        )

    return [
        *(row("256 to 2,560 episodes", episodes, api, False) for api in ("v1", "classic")),
        *(row("5 to 50 turns", turns, api, True) for api in ("v1", "classic")),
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
