"""`python -m support.lost_nodes MODEL`: play batches while the nodes of a Ray on loopback are killed and replaced.

The last line printed holds each batch's episodes, as JSON.
"""

import asyncio
import json
import sys

import ray
from ray.cluster_utils import Cluster
from transformers import AutoTokenizer

from skyrl_verifiers.backends.ray.cluster_pool import worker_placement
from skyrl_verifiers.config.schema import GpuConfig
from skyrl_verifiers.environments.store import Store
from support.rollouts import rig_for

SIZE = 12
MEMORY = 100 << 20


def add_node(cluster):
    return cluster.add_node(num_cpus=1, resources={"envs": 1}, object_store_memory=MEMORY)


async def play(rig, cluster, doomed=None):
    """`doomed` is killed once every episode waits for the engine."""
    played = []
    rig.generator._observer = played.extend
    tasks = {f"t{score}_0": {"score": score} for score in range(SIZE)}
    scripts = {name: [rig.engine.say("ok", delay=10)] for name in tasks} if doomed else {}
    rig.engine.play(scripts)
    batch = asyncio.create_task(rig.generator.generate(rig.batch(tasks)))
    if doomed:
        while rig.engine.most_at_once < SIZE and not batch.done():
            await asyncio.sleep(0.05)
        await asyncio.to_thread(cluster.remove_node, doomed, allow_graceful=False)
    rewards = (await batch)["rewards"]
    return [
        {"reward": reward, "retries": len(episode.retried), "cause": episode.failure and episode.failure.cause}
        for reward, episode in zip(rewards, played, strict=True)
    ]


async def main(cluster):
    first, second = add_node(cluster), add_node(cluster)
    ray.init(address=cluster.address)
    async with rig_for(AutoTokenizer.from_pretrained(sys.argv[1]), Store().resolve("scenarios"), num_workers=1) as rig:
        rig.generator._placement = worker_placement(GpuConfig(worker_nodes="envs"))
        await play(rig, cluster)  # So that both nodes have a worker.
        batches = {"one lost": await play(rig, cluster, first), "all lost": await play(rig, cluster, second)}
        batches["none left"] = await play(rig, cluster)
        add_node(cluster)
        batches["one joined"] = await play(rig, cluster)
    return batches


if __name__ == "__main__":
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=MEMORY)
        batches = asyncio.run(main(cluster))
    finally:
        ray.shutdown()
        cluster.shutdown()
    print(json.dumps(batches))
