"""Make the servers of SkyRL, vLLM and torch listen on one address, and ask for the run's key. None has such a setting.

Each library is changed only once it is imported: Ray gives a worker its GPUs after our set-up has run there, and a
library that is imported before that may take all of them.
"""

import errno
import random
import socket
from collections.abc import Callable
from functools import cache
from multiprocessing import spawn
from types import ModuleType
from typing import Any
from unittest.mock import patch

import wrapt

from skyrl_verifiers.backends.ray import engine_key

LOOPBACK = "127.0.0.1"
SKYRL = "skyrl.backends.skyrl_train"
# SkyRL gives each server so many ports to choose from.
PORTS_PER_SERVER = 100


@cache
def apply() -> None:
    """For this process, and those that it spawns."""
    hooks = {
        "torch.distributed": _bind_stores,
        f"{SKYRL}.inference_servers.vllm_server_actor": _bind_and_guard_servers,
        f"{SKYRL}.inference_servers.vllm_router": _bind_router,
        f"{SKYRL}.inference_servers.remote_inference_client": _add_key_to_client,
        f"{SKYRL}.weight_sync.control_plane": _add_key_to_weight_sender,
    }
    for module, hook in hooks.items():
        wrapt.register_post_import_hook(hook, module)
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: prepare(name) | {__name__: _ApplyWhenUnpickled()}


class _ApplyWhenUnpickled:
    """vLLM's engines are spawned processes, in which Ray sets nothing up. They unpickle this as they start."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return apply, ()


def _listen(host: str, port: int) -> socket.socket | None:
    """None if the port is taken."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    try:
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None


def _reserve(host: str, first: int) -> tuple[int, socket.socket]:
    for port in range(first, first + PORTS_PER_SERVER):
        if listener := _listen(host, port):
            return listener.getsockname()[1], listener
    raise RuntimeError(f"The {PORTS_PER_SERVER} ports from {first} on are all taken at {host}.")


def _bind_stores(distributed: ModuleType) -> None:
    """A TCP store listens everywhere, whichever host it is given, unless it is handed a socket."""
    start = distributed.TCPStore.__init__

    def start_on_its_host(
        self: Any, host_name: str, port: int, world_size: Any = None, is_master: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        # If the port is taken, torch shares this process's store on it, or raises the error that callers retry on.
        if is_master and kwargs.get("master_listen_fd") is None and (listener := _listen(host_name, port)):
            port, kwargs["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        start(self, host_name, port, world_size, is_master, *args, **kwargs)

    distributed.TCPStore.__init__ = start_on_its_host


def _bind_and_guard_servers(actor: Any) -> None:
    """A server listens where it is advertised: on its Ray node's address, which on one machine is loopback."""
    build_app = actor.build_app

    def build_guarded_app(*args: Any, **kwargs: Any) -> Any:
        app = build_app(*args, **kwargs)
        # vLLM has already built the stack, so `add_middleware` would refuse.
        app.middleware_stack = engine_key.KeyMiddleware(app.middleware_stack or app.build_middleware_stack())
        return app

    actor.build_app = build_guarded_app
    actor.default_bind_host = lambda node_address: node_address
    actor.find_and_reserve_port = lambda first: _reserve(actor.get_node_ip(), first)


def router_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Only the trainer's process calls the router, so even on a cluster no other node needs it."""
    return {"host": LOOPBACK, "prometheus_host": LOOPBACK} | given


def _bind_router(router: Any) -> None:
    start = router.VLLMRouter.start

    def start_and_name_its_host(self: Any) -> str:
        with patch.object(router, "get_node_ip", lambda: self._router_args.host):
            return start(self)

    router.RouterArgs.pd_disaggregation = False  # SkyRL reads it, and PyPI's router no longer has it.
    router.VLLMRouter._DEFAULT_PROMETHEUS_PORT = 0  # Any free one, or two runs that start together pick the same.
    router.VLLMRouter.start = start_and_name_its_host
    router.find_and_reserve_port = lambda first: _reserve(LOOPBACK, first)


def _add_key_to_client(client: Any) -> None:
    get_session = client.RemoteGenerateClient._get_session

    async def get_session_with_key(self: Any) -> Any:
        session = await get_session(self)
        session.headers.update(engine_key.headers())
        return session

    client.RemoteGenerateClient._get_session = get_session_with_key
    _send_images_past_the_router(client)


def _send_images_past_the_router(client: Any) -> None:
    """A server takes an image only with the key, and on most routes the router drops that."""
    get_sender, post = client.RemoteInferenceClient._get_generate_client, client.RemoteGenerateClient._post

    def get_sender_that_knows_the_servers(self: Any) -> Any:
        (sender := get_sender(self)).servers = self.server_urls
        return sender

    async def post_directly(self: Any, url: str, json: dict[str, Any], headers: Any = None, **options: Any) -> Any:
        if engine_key.headers() and (json.get("features") or url.endswith("/render")):
            # An episode stays with one server, which has its earlier turns in its cache.
            chooser = random.Random((headers or {}).get("X-Session-ID"))
            url = chooser.choice(self.servers) + url.removeprefix(self.proxy_url)
        return await post(self, url, json, headers, **options)

    client.RemoteInferenceClient._get_generate_client = get_sender_that_knows_the_servers
    client.RemoteGenerateClient._post = post_directly


def _add_key_to_weight_sender(control_plane: Any) -> None:
    start = control_plane.SkyrlWeightSyncClient.__init__

    def start_with_key(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        self._session.headers.update(engine_key.headers())

    control_plane.SkyrlWeightSyncClient.__init__ = start_with_key
