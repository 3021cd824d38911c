"""`python -m support.skyvf_on_cpus VLLM_FOLDER ...`: the real `skyvf`, with CPU stand-ins for SkyRL's GPU processes."""

import sys

if __name__ == "__main__":
    sys.path.append(sys.argv[1])  # For this process alone: in the workers, SkyRL would import vLLM and not use it.

    from skyrl.backends.skyrl_train.inference_servers import setup
    from skyrl.backends.skyrl_train.workers.fsdp import fsdp_worker
    from skyrl.train.opd.config import TeacherEngineConfig

    from skyrl_verifiers.cli.main import main
    from support import cpu_ranks
    from support.vllm_server import VllmServer

    def create_inference_servers(engine_config, cli_args, log_path, **placement):
        folder = cpu_ranks.scratch() / ("teacher" if isinstance(engine_config, TeacherEngineConfig) else "")
        folder.mkdir(exist_ok=True)  # A teacher has GPUs of its own.
        url = VllmServer(cli_args, folder).start()
        router = setup.VLLMRouter(setup.build_router_args(engine_config, server_urls=[url]), log_path)
        return setup.InferenceServerSetup(proxy_url=router.start(), server_urls=[url], router=router)

    setup.create_inference_servers = create_inference_servers
    fsdp_worker.FSDPCriticWorkerBase = cpu_ranks.Critic
    fsdp_worker.FSDPPolicyWorkerBase = cpu_ranks.Policy
    fsdp_worker.FSDPRefWorkerBase = cpu_ranks.Reference
    sys.exit(main(sys.argv[2:]))
