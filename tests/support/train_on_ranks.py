"""`python -m support.train_on_ranks RANK FOLDER`: one of two FSDP ranks, with no Ray. It trains each case in FOLDER."""

import copy
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from skyrl_verifiers.backends.micro_batches import MicroBatches
from skyrl_verifiers.backends.ray.fsdp_workers import PatchedReference, PatchedWorker
from support import cpu_ranks


class Policy(PatchedWorker, cpu_ranks.Policy):
    pass


class Reference(PatchedReference, cpu_ranks.Reference):
    pass


def started(kind, cfg, rank, **options):
    place = {"world_size": 2, "rank": rank, "local_rank": rank, "master_addr": "127.0.0.1", "master_port": 1}
    worker = kind(cfg=cfg, sequence_parallel_size=1, **place)
    worker.init_worker_process_group()
    worker.init_model(cfg.policy.model.path, **options)
    return worker


def logprobs(worker, rows):
    return torch.tensor([row["logprobs"] for row in worker.forward(rows).loss_fn_outputs])


def resume_untied(case, cfg, rank, rows):
    """SkyRL's own worker, which parts tied weights, writes the checkpoint that an earlier release did."""

    def step(worker):
        worker.forward_backward(rows)
        worker.optim_step()

    step(earlier := started(cpu_ranks.Policy, cfg, rank, num_training_steps=3))
    earlier.save_checkpoint(str(case / "untied"))
    earlier.save_hf_model(str(case / "untied export"), None)
    cfg_from_export = copy.deepcopy(cfg)
    cfg_from_export.policy.model.path = str(case / "untied export")
    results = (
        {} if cfg.policy.model.lora.rank else {"from export": logprobs(started(Policy, cfg_from_export, rank), rows)}
    )
    for checkpoint, following in (("untied", "tied"), ("tied", "last")):
        (policy := started(Policy, cfg, rank, num_training_steps=3)).load_checkpoint(str(case / checkpoint))
        results[f"from {checkpoint}"] = logprobs(policy, rows)
        step(policy)
        results[following] = logprobs(policy, rows)
        policy.save_checkpoint(str(case / following))
    return results | {"steps": {int(one["step"]) for one in policy.optimizer.state.values()}}


def train(case, rank):
    cfg, batch = pickle.loads((case / "input.pkl").read_bytes())
    rows = batch.chunk(len(batch) // 2)[rank]
    policy = started(Policy, cfg, rank, num_training_steps=2)
    results = {"before": logprobs(policy, rows), "reference": logprobs(started(Reference, cfg, rank), rows)}
    results["packed sizes"] = [len(part) for part in MicroBatches(rows, 1, cfg.max_tokens_per_microbatch)]
    rows["action_log_probs"], rows["base_action_log_probs"] = results["before"], results["reference"]
    for _ in range(2):
        results["metrics"] = policy.forward_backward(rows).metrics
        policy.optim_step()
    results["after"] = logprobs(policy, rows)
    policy.save_hf_model(str(case / "export"), None)
    if (case / "resume").exists():
        results |= resume_untied(case, cfg, rank, rows)
    torch.save(results, case / f"{rank}.pt")


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for case in sorted(folder.glob("*/input.pkl")):
        train(case.parent, rank)
    dist.destroy_process_group()
