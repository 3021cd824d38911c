"""SkyRL's real FSDP workers, with only CUDA taken out: they run on gloo, and hand their weights over in a file."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from skyrl.backends.skyrl_train.distributed import fsdp_utils
from skyrl.backends.skyrl_train.workers.fsdp import fsdp_worker

# Where the stand-ins of one run keep their files.
FOLDER = "SKYRL_TEST_FOLDER"


def scratch():
    return Path(os.environ[FOLDER])


class OnCpu:
    def init_worker_process_group(self):
        init_device_mesh = dist.device_mesh.init_device_mesh

        def cpu_mesh(device, *args, **kwargs):
            return init_device_mesh("cpu", *args, **kwargs)

        dist.device_mesh.init_device_mesh = fsdp_utils.init_device_mesh = cpu_mesh
        fsdp_utils._sync_non_persistent_buffers = broadcast_buffers
        torch.cuda.is_available, torch.cuda.current_device = lambda: False, lambda: "cpu"
        torch.cuda.set_device = torch.cuda.synchronize = lambda *args: None
        if not dist.is_initialized():
            dist.init_process_group("gloo")  # On SkyRL's MASTER_ADDR and MASTER_PORT.
        super().init_worker_process_group()

    def offload_to_cpu(self, **what):
        pass

    def backload_to_gpu(self, **what):
        if self.cfg.placement.colocate_all and (scratch() / "engine-holds-the-gpu").exists():
            raise torch.OutOfMemoryError("CUDA out of memory, since the engine is awake")


def broadcast_buffers(model, loaded):
    for module in model.modules():
        for name in sorted(module._non_persistent_buffers_set):
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = buffer if dist.get_rank() == 0 else torch.empty_like(buffer, device="cpu")
                dist.broadcast(module._buffers[name], src=0)


class Policy(OnCpu, fsdp_worker.FSDPPolicyWorkerBase):
    async def init_weight_sync_state(self, client, engine_config):
        self._weight_sync_inference_client = client

    async def _sync_weights_to_inference_engines(self, client, engine_config):
        weights = fsdp_utils.fsdp2_get_full_state_dict(self.model.model)
        if dist.get_rank() == 0:
            torch.save(weights, scratch() / "weights.pt")
            session = await client._get_session()
            async with session.post(f"{client.server_urls[0]}/take_weights", raise_for_status=True):
                pass
        dist.barrier()


class Critic(OnCpu, fsdp_worker.FSDPCriticWorkerBase):
    pass


class Reference(OnCpu, fsdp_worker.FSDPRefWorkerBase):
    pass
