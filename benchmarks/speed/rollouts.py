"""What a turn costs beside its peers, how long rollouts take behind a slow engine, and what a worker takes to start."""

import gc
from collections import defaultdict
from statistics import median

import peers
import rig

EPISODES, TURNS, ROUNDS = 256, 5, 7
# Stock Verifiers starts a process for every turn, so it gets few episodes.
STOCK_EPISODES = 2
SLOW_EPISODES, SLOW_SECONDS = 512, 2.0


async def turns() -> list[bool]:
    wanted, few = rig.plays(EPISODES, TURNS), rig.plays(STOCK_EPISODES, TURNS)
    costs: dict[str, list[float]] = defaultdict(list)
    async with rig.engine() as client, rig.generator(client) as ours, peers.stock_verifiers(client.proxy_url) as stock:
        theirs = peers.skyrl_generator(client)
        paths = {
            "gym": lambda batch: theirs.generate(batch, disable_tqdm=True),
            "v1": ours.generate,
            "classic": ours.generate,
        }
        for _ in range(ROUNDS + 1):
            gc.collect()
            gc.freeze()  # Else whichever path met a full collection would pay for walking over all of torch.
            for api, generate in paths.items():
                output, cost = await rig.metered(generate(rig.batch(api, wanted)))
                rig.check_played(output, wanted)
                costs[f"{api} trainer"].append(1000 * cost.own / (EPISODES * TURNS))
                costs[api].append(1000 * (cost.own + cost.workers) / (EPISODES * TURNS))
            _, cost = await rig.metered(stock(few))
            costs["stock"].append(1000 * cost.own / (STOCK_EPISODES * TURNS))
    warm = {name: values[1:] for name, values in costs.items()}

    def row(figure: str, name: str, peer: str, target: float) -> bool:
        saving = peer == "stock"
        ratios = [b / a if saving else a / b for a, b in zip(warm[name], warm[peer], strict=True)]
        label = "Stock Verifiers v1" if saving else "`SkyRLGymGenerator`"
        return rig.report(
            figure,
            f"{median(warm[name]):.2f} ms",
            f"{label}, {median(warm[peer]):.2f} ms",
            f"{rig.spread(ratios, '.0f')} times less" if saving else f"{rig.spread(ratios)} times",
            f"at {'least' if saving else 'most'} {target}",
            met=median(ratios) >= target if saving else median(ratios) <= target,
        )

    return [
        row("CPU a turn, trainer process", "v1 trainer", "gym", 2),
        row("CPU a turn, with v1 workers", "v1", "gym", 4.5),
        row("CPU a turn, with classic workers", "classic", "gym", 13),
        row("CPU a turn, with v1 workers", "v1", "stock", 200),
    ]


async def waiting() -> list[bool]:
    wanted, alone = rig.plays(SLOW_EPISODES, TURNS), TURNS * SLOW_SECONDS
    seconds: dict[str, list[float]] = defaultdict(list)
    async with rig.engine(SLOW_SECONDS) as client, rig.generator(client, max_concurrent=SLOW_EPISODES) as ours:
        for api in ("v1", "classic"):
            await ours.generate(rig.batch(api, rig.plays(SLOW_EPISODES, 1)))
        for api in ("v1", "classic") * 3:
            output, cost = await rig.metered(ours.generate(rig.batch(api, wanted)))
            rig.check_played(output, wanted)
            seconds[api].append(cost.wall)
    return [
        rig.report(
            f"Rollout time behind a slow engine, {api}",
            f"{median(walls):.1f} s",
            f"The engine's time alone, {alone:.0f} s",
            f"{rig.spread([wall / alone for wall in walls])} times",
            "at most 1.3",
            met=median(walls) <= 1.3 * alone,
        )
        for api, walls in seconds.items()
    ]


async def workers() -> list[bool]:
    starts, sizes = defaultdict(list), defaultdict(list)
    async with rig.engine() as client:
        for api in ("v1", "classic") * 3:
            async with rig.generator(client, num_workers=1) as ours:
                await ours.generate(rig.batch(api, rig.plays(1, 1)))
                (worker,) = rig.workers()
                starts[api].append(rig.cpu_seconds(worker))
                await ours.generate(rig.batch(api, rig.plays(EPISODES, TURNS)))
                sizes[api].append(rig.peak_memory(worker) / 1e6)
    return [
        rig.report(
            f"A {api} worker's start, and its peak memory",
            f"{median(starts[api]):.1f} CPU-s, {max(sizes[api]):.0f} MB",
            *("", ""),
            "6 CPU-s, 300 MB",
            met=median(starts[api]) <= 6 and max(sizes[api]) <= 300,
        )
        for api in starts
    ]
