"""Run folders that hold just the episodes that a test asks for, written as a run writes them."""

import json
import re
from statistics import fmean

import yaml

from skyrl_verifiers.files import write_record
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.types import Episode, Failure, Row, Task, Trajectory


def chat(prompt, reply="A reply."):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def played(task, reward, env="game", sample=0, messages=None, stop="stop", metrics=None):
    """`reward` is a number, a number for each agent, or the cause of a failure."""
    messages = messages or chat(f"Task {task}")
    agents = {} if isinstance(reward, str) else reward if isinstance(reward, dict) else {"player": reward}
    rows = [Row([0], [1, 2], [1, 1], [0.0, 0.0])]
    trajectories = [Trajectory(agent, x, rows, stop, 1, 2, metrics or {}, messages) for agent, x in agents.items()]
    failure = None if agents else Failure(reward, f"Traceback of {reward}", messages[:1])
    return Episode(Task(env, "{}", str(task), "{}"), f"verifiers/{env}", str(task), sample, trajectories, failure, 0.1)


def new_run(path, status="finished", config=None, start=None):
    run = RunFolder(path)
    path.mkdir(parents=True)
    run.write_start(start or {})
    run.config.write_text(yaml.safe_dump({"run_dir": str(path), **(config or {"backend": "local"})}))
    if status:
        run.write_summary({"status": status})
    return run


def log(run, step, train=(), held_out=(), metrics=None):
    row = {}
    for phase, episodes in (("train", train), ("eval", held_out)):
        if episodes:
            write_rollouts(run.rollouts, step, phase, list(episodes))
            row |= _means("eval/all/" if phase == "eval" else "", episodes)
            sources = {episode.data_source for episode in episodes}
            for source in sources if phase == "eval" or len(sources) > 1 else ():
                own = [episode for episode in episodes if episode.data_source == source]
                row |= _means(f"{phase}/{source.replace('/', '_')}/", own)
    run.append_metrics(step, row | (metrics or {}))


def before_and_after(path, before, after, **options):
    """A run of two steps whose held-out task `n` scored `before[n]`, and then `after[n]`."""
    run = new_run(path, **options)
    log(run, 0, held_out=[played(task, reward) for task, reward in enumerate(before)])
    log(run, 1, [played("a", 0.0)])
    log(run, 2, [played("b", 1.0)], [played(task, reward) for task, reward in enumerate(after)])
    return run


def swept(path, algo, seed, after, **options):
    """A run as a sweep leaves it, with the keys that follow from its algo and from its folder."""
    trainer = {"seed": seed, "run_name": path.name, "ckpt_path": f"/elsewhere/{path.name}"}
    config = {"trainer": trainer | {"algorithm": {"policy_loss_type": f"loss of {algo}"}}, "algo": {"name": algo}}
    options = {"start": {"written": ["algo.name", "trainer.seed"]}} | options
    return before_and_after(path, [0.0] * len(after), after, **options | {"config": config | options.get("config", {})})


def warm_started(path, steps, after, seed=1, **record):
    """As its config is saved: the model is the warmed one, and no warm start is asked for."""
    model = {"model": {"path": f"{path}/warm_start"}}
    config = {"trainer": {"seed": seed, "policy": model, "ref": model}, "warm_start": {"steps": 0, "epochs": None}}
    run = before_and_after(path, [0.1] * len(after), after, config=config, start={"chosen": ["trainer.seed"]})
    run.warm_start.mkdir()
    write_record(run.warm_start / "warm_start.json", 1, {"model": "Qwen/Qwen3-0.6B", "steps": steps, **record})
    return run


def data_of(page):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page.read_text())[1])


def _means(prefix, episodes):
    scored = [trajectory for episode in episodes for trajectory in episode.trajectories]
    row = {"rollout/num_episodes": len(episodes), "rollout/num_failed": sum(bool(one.failure) for one in episodes)}
    if scored:
        row["avg_score" if prefix else "reward/avg_raw_reward"] = fmean(one.reward for one in scored)
        row["rollout/avg_truncated"] = fmean(one.stop_reason != "stop" for one in scored)
        row["generate/avg_assistant_tokens"] = fmean(one.num_tokens for one in scored)
        for name in {name for one in scored for name in one.metrics}:
            row[f"environment/{name}/mean"] = fmean(one.metrics[name] for one in scored if name in one.metrics)
    return {prefix + key: value for key, value in row.items()}
