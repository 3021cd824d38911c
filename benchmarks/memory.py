"""Compare the plan's training memory with the peak of tensor memory in SkyRL's FSDP training, on a CPU.

    python benchmarks/memory.py [--only TEXT]

`real` cases train random weights in SkyRL's policy worker, and the peak is that of torch's allocator. Only the
arithmetic of the matrix products is skipped. `traced` cases run SkyRL's model wrapper and sharding on tensors that have
sizes and no data, as one rank of many, with kernels that keep what flash-attn's keep.

The exit status is 1 if a case is off by more than the stated error.
"""

import argparse
import gc
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in ("tests", "skyrl_train/pypi"))

import torch
import torch.distributed as dist
import transformers as hf
from skyrl.backends.skyrl_train.distributed.fsdp_utils import apply_fsdp2
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.workers import model_wrapper
from support import cpu_ranks
from support.public_models import public_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skyrl_verifiers.backends.ray.fsdp_workers import PatchedWorker
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.memory import fsdp
from skyrl_verifiers.memory.phases import held_as
from skyrl_verifiers.memory.records import ERROR, GIB, MicroBatch
from skyrl_verifiers.memory.shapes import shape_of

LORA, ENTROPY = "trainer.policy.model.lora.rank=32", "trainer.algorithm.use_entropy_loss=true"
NO_CHECKPOINTS = "trainer.gradient_checkpointing=false"


@dataclass(frozen=True)
class Case:
    kind: str
    model: str
    gpus: int
    rows: int
    row_tokens: int
    overrides: tuple[str, ...] = ()

    def __str__(self) -> str:
        keys = " ".join(key.rpartition(".")[2] for key in self.overrides)
        return f"{self.kind} | {self.model} | {self.gpus} | {self.rows} x {self.row_tokens} | {keys}"


CASES = [
    Case("real", "SmolLM2-135M", 1, 2, 512),
    Case("real", "Gemma-3-270M", 1, 2, 128),
    Case("real", "Qwen2.5-0.5B", 1, 1, 64),
    Case("real", "SmolLM2-135M", 1, 2, 256, (LORA,)),
    Case("traced", "Qwen2.5-1.5B", 4, 1, 16384),
    Case("traced", "Qwen3-1.7B", 8, 1, 8192, (NO_CHECKPOINTS,)),
    Case("traced", "Gemma-2-2B", 4, 1, 8192, (ENTROPY,)),
    Case("traced", "Llama-3.1-8B", 1, 1, 8192, (LORA,)),
    Case("traced", "Qwen3-30B-A3B", 16, 1, 8192),
    Case("traced", "Qwen2.5-72B", 64, 1, 4096),
]


class Policy(PatchedWorker, cpu_ranks.Policy):
    pass


class InPlaceCrossEntropy(torch.autograd.Function):
    """Like flash-attn's, it keeps the logits and writes their gradient over them."""

    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits)
        return torch.empty(labels.shape)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].detach(), None


class Tally(TorchDispatchMode):
    """The peak of the bytes that fake tensors would take."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.fake_mode, self.sizes, self.held, self.peak = fake_mode, {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:  # It comes back as operations on this rank's shard.
            return NotImplemented
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if getattr(tensor, "fake_mode", None) is self.fake_mode:
                self.add(tensor.untyped_storage())
        return result

    def add(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._drop, id(storage))
        self.held += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.held)

    def _drop(self, key: int) -> None:
        self.held -= self.sizes.pop(key)


def flash_attention(module, query, key, value, attention_mask, **_):
    """The CPU's flash kernel keeps the same tensors as flash-attn: these three, the output and one number a head."""
    output, _ = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, is_causal=True)
    return output.transpose(1, 2), None


def configured(case: Case, folder: str) -> RunConfig:
    rows = [f"trainer.micro_{kind}_batch_size_per_gpu={case.rows}" for kind in ("train", "forward")]
    keys = ["backend=gpu", f"run_dir={folder}", f"trainer.policy.model.path={folder}", *rows, *case.overrides]
    keys += ["trainer.algorithm.use_kl_loss=false", f"trainer.placement.policy_num_gpus_per_node={case.gpus}"]
    return resolve(compose_settings("none", None, None, [], keys))


def real_peak(case: Case, cfg: RunConfig, folder: str) -> int:
    hf.AutoModelForCausalLM.from_config(public_config(case.model), dtype=torch.bfloat16).save_pretrained(folder)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    place = {"world_size": 1, "rank": 0, "local_rank": 0, "master_addr": "127.0.0.1", "master_port": 1}
    worker = Policy(cfg=cfg.trainer, sequence_parallel_size=1, **place)
    worker.init_worker_process_group()
    worker.init_model(folder, num_training_steps=2)
    worker.optimizer.param_groups[0]["foreach"] = True  # As torch chooses on a GPU.

    def step(rows: int, length: int) -> None:
        ids, ones = torch.randint(3, 1000, (rows, length)), torch.ones(rows, length - 1)
        batch = TrainingInputBatch(
            {"sequences": ids, "attention_mask": torch.ones_like(ids), "response_mask": ones, "loss_mask": ones}
            | {"advantages": ones / ones.sum(), "action_log_probs": -12 * ones}
        )
        batch.metadata = {"response_length": length - 1}
        worker.forward_backward(batch)
        worker.optim_step()

    loaded = sum(weight.to_local().nbytes for weight in worker.model.parameters())
    # The first step makes the optimiser's state. The second has two micro-batches, so that gradients wait.
    return loaded + allocator_peak(lambda: (step(1, 4), step(2 * case.rows, case.row_tokens)))


def skip_products() -> torch.library.Library:
    """Many processors take an hour over these in bfloat16. Zeros take the same memory."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", lambda left, right: left.new_zeros(len(left), right.shape[1]), "CPU")
    library.impl("addmm", lambda _, left, right, **__: left.new_zeros(len(left), right.shape[1]), "CPU")
    return library


def allocator_peak(work: Callable[[], object]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def traced_peak(case: Case, cfg: RunConfig, folder: str) -> int:
    public_config(case.model).save_pretrained(folder)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=case.gpus)
    mesh, trainer = dist.device_mesh.init_device_mesh("cpu", (case.gpus,)), cfg.trainer
    rank = trainer.policy.model.lora.rank
    wrapper = model_wrapper.HFModelWrapper(
        folder, bf16=bool(rank), lora_rank=rank, target_modules="all-linear", meta_init=True
    )
    hf.AttentionInterface.register("kept_as_flash", flash_attention)
    wrapper.model.config._attn_implementation = "kept_as_flash"
    if trainer.gradient_checkpointing:
        wrapper.gradient_checkpointing_enable()
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    apply_fsdp2(wrapper.model, {"mesh": mesh, "mp_policy": precision, "reshard_after_forward": True}, None)
    fake_mode, resize = FakeTensorMode(allow_non_fake_inputs=True), torch.UntypedStorage.resize_
    tally = Tally(fake_mode)
    with (
        fake_mode,
        patch.object(model_wrapper, "logprobs_from_logits", lambda x, y, **_: InPlaceCrossEntropy.apply(x, y)),
        # This is how FSDP frees gathered weights.
        patch.object(torch.UntypedStorage, "resize_", lambda held, size: (resize(held, size), tally.add(held))),
    ):
        wrapper.model.to_empty(device="cpu").train()
        trained = [weight for weight in wrapper.parameters() if weight.requires_grad]
        for weight in trained:  # As after an earlier micro-batch.
            weight.grad = torch.zeros_like(weight)
        with torch.no_grad():
            for weight in [*wrapper.parameters(), *(weight.grad for weight in trained)]:
                tally.add(weight.to_local().untyped_storage())
            # AdamW steps each shard alone. Given the shards themselves, it is traced much sooner.
            shards = [weight.to_local().detach() for weight in trained]
            for shard, weight in zip(shards, trained, strict=True):
                shard.grad = weight.grad.to_local()
        optimizer = torch.optim.AdamW(shards, foreach=True)
        with tally:
            optimizer.step()
            ids, entropy = torch.ones(1, case.row_tokens, dtype=torch.long), trainer.algorithm.use_entropy_loss
            options = {"return_output": True, "compute_entropy": True, "entropy_requires_grad": entropy}
            logprobs, output = wrapper(ids, case.row_tokens - 1, torch.ones_like(ids), **options)
            (logprobs.mean() + output["entropy"].mean()).backward()
    return tally.peak


def compare(case: Case) -> float:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        cfg, traced = configured(case, folder), case.kind == "traced"
        # CUDA's autocast takes a softmax in float32, and the CPU's does not.
        stack.enter_context(patch("torch.nn.functional.log_softmax", partial(torch.log_softmax, dtype=torch.float32)))
        measured = (traced_peak if traced else real_peak)(case, cfg, folder)
        dist.destroy_process_group()
    model = held_as(cfg, "policy", shape_of(public_config(case.model)), fused_loss=traced)
    planned = sum(fsdp.updating(model, MicroBatch(case.rows, case.row_tokens, packed=traced)).values())
    print(f"| {case} | {measured / GIB:.2f} | {planned / GIB:.2f} | {planned / measured - 1:+.1%} |", flush=True)
    gc.collect()
    return planned / measured - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="TEXT", default="", help="the cases whose line holds this text")
    only = parser.parse_args().only
    print("| Kind | Model | GPUs | Micro-batch | Settings | Measured GiB | Planned GiB | Error |", flush=True)
    library = skip_products()
    errors = [compare(case) for case in CASES if only in str(case)]
    sys.exit(not errors or max(map(abs, errors)) > ERROR)
