"""What we assume of SkyRL and Verifiers beyond their public names, and the rules of our own layout."""

import ast
import importlib.util
import inspect
import json
import os
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from support.packages import ROOT

from skyrl_verifiers.worker.replies import as_event_stream, completion
from skyrl_verifiers.worker.wire import CALL_NUMBER_UNIT, OUT_OF_TOKENS

PACKAGE = ROOT / "src" / "skyrl_verifiers"


def test_skyrl_still_calls_the_private_methods_that_we_override():
    from skyrl.train.trainer import RayPPOTrainer

    from skyrl_verifiers.trainer.skyrl_internals import HookedTrainer

    overridden = [name for name in vars(HookedTrainer) if name.startswith("_") and not name.startswith("__")]
    assert overridden
    for name in overridden:
        assert f"self.{name}(" in inspect.getsource(RayPPOTrainer)
        ours, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in (HookedTrainer, RayPPOTrainer))
        assert list(ours) == list(theirs)


def test_the_defects_of_skyrl_that_we_work_around_are_still_there():
    from skyrl.train.utils.utils import prepare_runtime_environment
    from transformers import modeling_utils

    def source(path):
        return Path(importlib.util.find_spec("skyrl.train").origin).parents[1].joinpath(path).read_text()

    assert "from transformers.modeling_utils import no_init_weights" in source(
        "backends/skyrl_train/workers/model_wrapper.py"
    )
    assert not hasattr(modeling_utils, "no_init_weights")
    # It masks that one variable, and not a password in HF_ENDPOINT.
    assert '"[REDACTED]" if var_name == "HF_TOKEN" else value' in inspect.getsource(prepare_runtime_environment)
    assert "peer_access_supported(max_num_gpus_per_node=" in inspect.getsource(prepare_runtime_environment)
    assert "temperature if sample_support_replay else 1.0" in source("backends/skyrl_train/workers/worker.py")
    assert "seed=seed," in source("backends/skyrl_train/inference_servers/utils.py")
    assert 'else "0.0.0.0"' in source("backends/skyrl_train/inference_servers/common.py")
    entry_point = source("train/entrypoints/main_base.py")
    assert "trainer = self._setup_trainer()" in entry_point
    assert "self._inference_router = server_setup.router" in entry_point
    assert "aclose" not in entry_point
    assert 'module.to(torch.device("meta"))' in source("backends/skyrl_train/distributed/fsdp_strategy.py")
    assert "os.makedirs(self.cfg.trainer.ckpt_path" in entry_point
    assert "checkpoint_path = Path(self.cfg.trainer.resume_path)" in source("train/trainer.py")
    assert "self._save_lora_adapters(save_model, ckpt_dir)" in source(
        "backends/skyrl_train/distributed/fsdp_strategy.py"
    )


def test_ray_is_restricted_whatever_the_users_environment(monkeypatch, tmp_path):
    """No Ray starts here: the process that would ask a cloud is only looked at."""
    from ray._private import node, ray_constants, services, worker
    from ray.dashboard.modules.usage_stats import usage_stats_head

    from skyrl_verifiers.backends.ray.internals import restricted_ray

    assert "services.start_api_server(" in inspect.getsource(node)
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in inspect.getsource(worker)
    assert 'expanduser("~/ray_bootstrap_config.yaml")' in inspect.getsource(usage_stats_head)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    monkeypatch.setattr(services, "start_api_server", lambda: (Path.home() / "ray_bootstrap_config.yaml").is_file())
    with restricted_ray(loopback=True):
        assert services.start_api_server()
        assert (Path.home(), os.environ["RAY_USAGE_STATS_ENABLED"]) == (tmp_path, "0")
        assert not ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
        assert not ray_constants.ENABLE_RAY_CLUSTER
    assert not any(tmp_path.iterdir())


def test_a_runtime_starts_processes_only_through_the_methods_that_we_guard():
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime

    from skyrl_verifiers.worker.v1.internals import RUNTIME_COMMANDS

    methods = inspect.getmembers(SubprocessRuntime, inspect.isfunction)
    assert {name for name, method in methods if "create_subprocess" in inspect.getsource(method)} == set(
        RUNTIME_COMMANDS
    )


def test_verifiers_and_pydantic_still_look_up_the_names_that_a_worker_replaces():
    from pydantic.fields import FieldInfo

    from skyrl_verifiers.worker.v1.client import GatewayClient
    from skyrl_verifiers.worker.v1.internals import Client, interception_server

    assert " resolve_client(config)" in inspect.getsource(interception_server.InterceptionServer)
    assert "_fields.takes_validated_data_argument(" in inspect.getsource(FieldInfo)
    ours, theirs = (list(inspect.signature(kind.get_response).parameters) for kind in (GatewayClient, Client))
    assert ours == theirs


async def test_a_harness_that_streams_reaches_the_gateway_too(monkeypatch):
    import verifiers.v1 as vf
    from verifiers.v1.dialects.chat import ChatDialect

    from skyrl_verifiers.worker.transport import http_session
    from skyrl_verifiers.worker.v1.client import GatewayClient

    events, seen = as_event_stream(completion("model", 1, {"role": "assistant", "content": "hi"}, "stop", (1, 1))), []

    async def answer(request):
        seen.append((request.path, request.headers["Authorization"], request.headers["X-Session-ID"]))
        return web.Response(text=events, content_type="text/event-stream")

    monkeypatch.setenv("MY_KEY", "secret")
    async with RawTestServer(answer) as server, http_session() as http:
        client = GatewayClient(vf.EvalClientConfig(base_url=str(server.make_url("/v1")), api_key_var="MY_KEY"), http)
        reply = await client.relay(ChatDialect(), {"stream": True}, session_id="trace")
        assert b"".join([chunk async for chunk in reply.chunks]).decode() == events
        await client.close()
    assert seen == [("/v1/chat/completions", "Bearer secret", "trace")]


@pytest.mark.parametrize("number", [1, 7, 123_456])
def test_a_calls_number_survives_in_a_trace_streamed_or_not(number):
    from verifiers.v1.dialects.chat import ChatDialect

    call = {"id": "call_1_0", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    body = completion("model", number, {"role": "assistant", "content": "hi", "tool_calls": [call]}, "stop", (1, 1))
    dialect = ChatDialect()
    parser = dialect.stream_parser()
    parser.feed(as_event_stream(body).split("\n\n")[0].encode())
    for response in (dialect.parse_response(dialect.validate_response(json.loads(json.dumps(body)))), parser.finish()):
        assert response.usage.cost / CALL_NUMBER_UNIT == number
        assert (response.message.content, response.message.tool_calls[0].name) == ("hi", "add")


def test_verifiers_own_harnesses_know_our_code_for_a_full_context():
    from verifiers.v1.harnesses.utils.compaction import CONTEXT_OVERFLOW_MARKERS

    assert OUT_OF_TOKENS in CONTEXT_OVERFLOW_MARKERS


def imports(folder):
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield file, node.module


def test_only_the_worker_imports_verifiers_and_it_needs_nothing_of_the_trainers():
    allowed = {*sys.stdlib_module_names, "verifiers", "aiohttp", "httpx", "numpy", "openai", "pydantic"}
    allowed |= {"pydantic_core", "mcp"}  # Verifiers itself depends on each of these.
    shared = ("errors", "secrets")
    for file, module in imports(PACKAGE):
        if file.parent == PACKAGE and file.stem in shared:
            assert module.split(".")[0] in sys.stdlib_module_names, (file, module)
        elif PACKAGE / "worker" in file.parents:
            ours = module.startswith(tuple(f"skyrl_verifiers.{name}" for name in ("worker", *shared)))
            of_classic = (file.parent.name, module) == ("classic", "datasets")  # Every classic release depends on it.
            assert ours or of_classic or module.split(".")[0] in allowed, (file, module)
        else:
            assert module.split(".")[0] != "verifiers", file


def test_bundled_environments_import_nothing_of_ours():
    assert not [file for file, module in imports(ROOT / "envs") if module.startswith("skyrl")]
