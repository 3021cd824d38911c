"""Verifiers' way to the gateway, over aiohttp. Its own client, on httpx, costs more than all the rest of a turn."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import aiohttp
import verifiers.v1 as vf

from skyrl_verifiers.worker.v1.internals import (
    SESSION_ID_HEADER,
    Client,
    EvalClient,
    interception_server,
    model_error,
    resolve_api_key,
    resolve_client,
    to_json,
)


def route_to_gateway(base_url: str, http: aiohttp.ClientSession) -> None:
    """Any other endpoint, such as a frozen agent's, keeps the stock client."""

    def client_for(config: vf.BaseClientConfig) -> Client:
        return GatewayClient(config, http) if config.base_url == base_url else resolve_client(config)

    interception_server.resolve_client = client_for


class GatewayClient(Client):
    def __init__(self, config: vf.BaseClientConfig, http: aiohttp.ClientSession) -> None:
        self._config, self._http = config, http
        self._headers = {"Authorization": f"Bearer {resolve_api_key(config)}", "Content-Type": "application/json"}

    async def get_response(
        self,
        dialect: Any,
        body: dict[str, Any],
        sampling: Any,
        session_id: str | None = None,
        turn: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> vf.Response:
        url = self._config.base_url + dialect.upstream_path.removeprefix("/v1")
        ours = {**self._headers, SESSION_ID_HEADER: session_id or ""}
        try:
            async with self._http.post(url, data=to_json(body, inf_nan_mode="null"), headers=ours) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            raise model_error(str(error), status_code=503) from error
        if reply.status != 200:
            raise model_error(f"upstream {reply.status}: {content.decode(errors='replace')}", status_code=reply.status)
        raw = json.loads(content)
        response = dialect.parse_response(dialect.validate_response(raw))
        response.raw = raw
        return response

    async def relay(self, *args: Any, **kwargs: Any) -> Any:
        return await self._stock.relay(*args, **kwargs)

    async def relay_aux(self, *args: Any, **kwargs: Any) -> Any:
        return await self._stock.relay_aux(*args, **kwargs)

    async def close(self) -> None:
        if "_stock" in vars(self):
            await self._stock.close()

    @cached_property
    def _stock(self) -> EvalClient:
        """For harnesses that stream. They are processes of their own, beside which its cost is small."""
        return EvalClient(self._config)
