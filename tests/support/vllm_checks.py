"""`python -m support.vllm_checks VLLM_FOLDER RESULTS`: put the cases on standard input to vLLM's own classes.

It is a process of its own because importing vLLM patches torch and transformers.
"""

import json
import sys
from pathlib import Path


def outcome(check, *arguments):
    try:
        return check(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def engine_arguments(overrides):
    from skyrl.backends.skyrl_train.inference_servers.utils import build_vllm_cli_args
    from skyrl.train.utils import validate_cfg
    from vllm import AsyncEngineArgs
    from vllm.config import LoRAConfig

    cfg = config(overrides)
    validate_cfg(cfg)
    args = AsyncEngineArgs.from_cli_args(build_vllm_cli_args(cfg))
    LoRAConfig(max_lora_rank=args.max_lora_rank)
    names = ("model", "tensor_parallel_size", "gpu_memory_utilization", "logprobs_mode", "enable_lora")
    return {name: getattr(args, name) for name in (*names, "enable_sleep_mode")}


def preflight(overrides):
    from skyrl_verifiers.backends.ray.preflight import check_engine

    check_engine(config(overrides))


def config(overrides):
    from skyrl_verifiers.config.resolve import resolve
    from skyrl_verifiers.config.settings import compose_settings

    return resolve(compose_settings("some-env", None, None, [], ["backend=gpu", *overrides]))


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    from support.vllm_server import GenerateRequest, validate

    checks = {"requests": validate, "recipes": engine_arguments, "preflight": preflight}
    results = {kind: [outcome(checks[kind], case) for case in cases] for kind, cases in json.load(sys.stdin).items()}
    results["fields"] = list(GenerateRequest.model_fields)
    Path(sys.argv[2]).write_text(json.dumps(results))
