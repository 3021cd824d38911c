"""Verifiers' client for the gateway. The stock one, on httpx, costs more than all the rest of a turn."""

import json
from collections.abc import Mapping
from typing import Any

import aiohttp
import httpx
import verifiers.v1 as vf

from skyrl_verifiers.worker.traffic import show
from skyrl_verifiers.worker.transport import AiohttpTransport
from skyrl_verifiers.worker.v1 import RELEASE, internals
from skyrl_verifiers.worker.v1.internals import SESSION_ID_HEADER, Client, EvalClient, model_error, to_json


def route_to_gateway(base_url: str, http: aiohttp.ClientSession) -> None:
    """Any other endpoint, such as a frozen agent's, keeps the stock client."""
    ours = GatewayClient if RELEASE >= (0, 3, 1) else EarlyGatewayClient

    def client_for(config: vf.BaseClientConfig) -> Client:
        return ours(config, http) if config.base_url == base_url else internals.resolve_client(config)

    internals.interception_server.resolve_client = client_for


class GatewayClient(EvalClient):
    """Streams are left to the stock code. Harnesses that stream are processes, beside which its cost is small."""

    def __init__(self, config: vf.BaseClientConfig, http: aiohttp.ClientSession) -> None:
        # The stock constructor would load the certificates again for each of Verifiers' servers.
        self.base_url, self.api_key, self._http = config.base_url, internals.resolve_api_key(config), http
        self.headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        self.client = httpx.AsyncClient(transport=AiohttpTransport(http))

    async def get_response(
        self,
        dialect: Any,
        body: dict[str, Any],
        sampling: Any,
        session_id: str | None = None,
        turn: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> vf.Response:
        url = self.base_url + dialect.upstream_path.removeprefix("/v1")
        ours = {**self.headers, SESSION_ID_HEADER: session_id or ""}
        show(data := to_json(body, inf_nan_mode="null"))
        try:
            async with self._http.post(url, data=data, headers=ours) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            raise model_error(str(error), status_code=503) from error
        if reply.status != 200:
            raise model_error(f"upstream {reply.status}: {content.decode(errors='replace')}", status_code=reply.status)
        raw = json.loads(content)
        response = dialect.parse_response(dialect.validate_response(raw))
        response.raw = raw
        return response


class EarlyGatewayClient(GatewayClient):
    """Up to 0.3.0, it is the client that puts the model's name and the sampling settings into a request."""

    @property
    def http(self) -> httpx.AsyncClient:
        """As 0.2 calls it."""
        return self.client

    async def get_response(  # type: ignore[override]
        self, dialect: Any, body: dict[str, Any], model: str, sampling: Any, *, turn: Any, **options: Any
    ) -> vf.Response:
        body = dialect.apply_overrides(body, model, sampling)
        response = await super().get_response(dialect, body, sampling, **options)
        # Release 0.2 would add the reply to a trace that has already been scored without it.
        if turn.trace.stop_condition == "harness_timeout":
            raise model_error("The rollout has ended.", status_code=409)
        return response
