"""The batch script that trains a run or a sweep under Slurm."""

import hashlib
import re
import secrets
import shlex
import sys
from pathlib import Path
from string import Template

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError

TEMPLATE = Path(__file__).parent / "templates" / "slurm.sh.txt"
CPUS_A_GPU = 8


class ShellTemplate(Template):
    delimiter = "@"


def batch_script(folder: Path, words: list[str], configs: list[RunConfig]) -> str:
    """`words` start the run in `folder`. A sweep has several configs, and gets what the largest needs."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(
            f"{folder} is not empty. Choose another run_dir. To go on with it, submit its own script again."
        )
    if any(cfg.trainer.ckpt_interval <= 0 for cfg in configs):
        raise UserError(
            "Without checkpoints, a requeued job would start over. Give trainer.ckpt_interval a positive number."
        )
    on_gpus = [cfg for cfg in configs if cfg.backend == "gpu"]
    if len({cfg.trainer.strategy for cfg in on_gpus}) > 1:
        raise UserError("A job's nodes run one GPU runtime. Write a script for each trainer.strategy.")
    nodes, gpus = allocation(on_gpus) if on_gpus else (1, 0)
    # With `singleton`, the name keeps two jobs from training in one folder at once.
    name = f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', folder.name)[:40]}-{hashlib.sha256(bytes(folder)).hexdigest()[:6]}"
    options = [f"job-name={name}", f"nodes={nodes}", *[f"gpus-per-node={gpus}"] * bool(gpus)]
    options.append(f"cpus-per-task={CPUS_A_GPU * max(gpus, 1)}")
    shielded = all(cfg.gpu.worker_nodes == "trainer" for cfg in on_gpus)
    return ShellTemplate(TEMPLATE.read_text(encoding="utf-8")).substitute(
        options="\n".join(f"#SBATCH --{option}" for option in options),
        python=shlex.quote(sys.executable),
        cwd=shlex.quote(str(Path.cwd())),
        run=shlex.quote(str(folder)),
        words="\n".join(f"  {_quoted(word)}" for word in words),
        cluster=f"{on_gpus[0].trainer.strategy} {'shielded' if shielded else 'exposed'}" if on_gpus else "",
        id=secrets.token_hex(8),
    )


def allocation(configs: list[RunConfig]) -> tuple[int, int]:
    """The nodes, and the GPUs of each. A node has as many as the widest model's share."""
    getters = list(map(placement.reading, configs))
    width = max(placement.layout(get, role)[1] for get in getters for role in placement.roles(get))
    return max(_nodes_for(placement.claims(get), width) for get in getters), width


def _nodes_for(claims: list[placement.Claim], width: int) -> int:
    room: list[int] = []
    for share in sorted((claim.gpus_per_node for claim in claims for _ in range(claim.nodes)), reverse=True):
        if max(room, default=0) < share:
            room.append(width)
        room[room.index(min(left for left in room if left >= share))] -= share
    return len(room)


def _quoted(word: str) -> str:
    """Always, since in an array a bare `key=a,b` looks like a mistake to shellcheck."""
    return "'" + word.replace("'", "'\\''") + "'"
