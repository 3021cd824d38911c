"""Put local sandboxes in the place of Prime's, as the modules that hold those are imported."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.prime_client import AsyncLocalSandboxClient, LocalApiClient, LocalSandboxClient

OLD_MODULE = "prime_cli.api.sandbox"
CLIENTS = {
    "SandboxClient": LocalSandboxClient,
    "AsyncSandboxClient": AsyncLocalSandboxClient,
    "APIClient": LocalApiClient,
    "AsyncAPIClient": LocalApiClient,
}

_replaced: list[tuple[ModuleType, str, Any]] = []


class InterpreterEnded(Exception):
    """The policy's code ended the Python of a `PythonEnv`."""


def use_sandboxes(settings: dict[str, Any], modules: list[str]) -> None:
    """Before the environment and Verifiers are imported."""
    link.connect(settings, modules)
    sys.meta_path.insert(0, _PatchingFinder())


def restore_prime() -> None:
    """For a v1 agent whose runtime the user has set to Prime's."""
    link.settings["prime_restored"] = True
    for module, name, original in _replaced:
        setattr(module, name, original)


def _replace_clients(package: ModuleType) -> None:
    if "prime_restored" in link.settings:
        return
    ours: dict[str, Any] = dict(CLIENTS) if link.is_local() else {}
    if request := getattr(package, "CreateSandboxRequest", None):
        ours["CreateSandboxRequest"] = _lenient(request) if link.is_local() else _taking_text(request, package)
    for module in [module for name, module in list(sys.modules.items()) if name.startswith(package.__name__)]:
        for name in ours.keys() & vars(module).keys():
            _replaced.append((module, name, getattr(module, name)))
            setattr(module, name, ours[name])


def _lenient(request: Any) -> Any:
    """With the same fields, and without the cloud's rules, which change from release to release."""
    import pydantic

    fields: dict[str, Any] = {
        name: (Any, ... if field.is_required() else field.get_default(call_default_factory=True))
        for name, field in request.model_fields.items()
    }
    return pydantic.create_model(request.__name__, __config__=pydantic.ConfigDict(extra="allow"), **fields)


def _taking_text(request: Any, package: ModuleType) -> Any:
    """Classic Verifiers gives the start command as text, which later releases of the client refuse."""
    field = request.model_fields.get("start_command")
    if field is None or str in getattr(field.annotation, "__args__", (str,)):
        return request

    def initialise(self: Any, /, **fields: Any) -> None:
        if isinstance(text := fields.get("start_command"), str):
            fields["start_command"] = package.StartCommand(executable="sh", args=["-c", text])
        request.__init__(self, **fields)

    return type(request.__name__, (request,), {"__init__": initialise, "__module__": request.__module__})


def _without_thread_pool(module: ModuleType) -> None:
    """Its 50 threads would let commands that loop hold up the other episodes'."""
    client, threaded = AsyncLocalSandboxClient(), module.ThreadedAsyncSandboxClient
    threaded.__getattr__ = lambda _, name: getattr(client, name)
    if "run_background_job" in vars(threaded):  # It looks for the result only every three seconds.
        del threaded.run_background_job


def _without_rate_limit(module: ModuleType) -> None:
    vars(module)["AsyncLimiter"] = lambda *args, **kwargs: None


def _score_ended_interpreters(module: ModuleType) -> None:
    """`PythonEnv` reports one as it does a broken sandbox. Those that do break are noted where they do."""
    if (dead := getattr(module, "PythonWorkerDeadError", None)) is None:
        return
    send = module.PythonEnv._send_worker_request

    async def sending(env: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await send(env, *args, **kwargs)
        except Exception as error:
            if not isinstance(error.__cause__, dead):
                raise
            if env._should_stop_for_error(error) and InterpreterEnded not in env.stop_errors:
                env.stop_errors = [*env.stop_errors, InterpreterEnded]
        raise InterpreterEnded

    module.PythonEnv._send_worker_request = sending


VERIFIERS_PATCHES = {
    "threaded_sandbox_client": _without_thread_pool,
    "sandbox_mixin": _without_rate_limit,
    "python_env": _score_ended_interpreters,
}


def _patch_for(name: str) -> Callable[[ModuleType], None] | None:
    if name in ("prime_sandboxes", "prime_cli.api.client", OLD_MODULE):
        return _replace_clients
    if name.startswith("verifiers.") and link.is_local():
        return VERIFIERS_PATCHES.get(name.rpartition(".")[2])
    return None


class _PatchingFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if (patch := _patch_for(name)) is None:
            return None
        if (spec := PathFinder.find_spec(name, path)) is None or spec.loader is None:
            return importlib.util.spec_from_loader(name, self) if name == OLD_MODULE else None
        execute = spec.loader.exec_module

        def executing(module: ModuleType) -> None:
            execute(module)
            patch(module)

        spec.loader.exec_module = executing  # type: ignore[method-assign]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Later releases of Prime's command have moved the old module to a package of its own."""
        package = importlib.import_module("prime_sandboxes")
        vars(module).update({name: getattr(package, name) for name in package.__all__})
