"""An episode at a real gateway, with a test in the environment's place."""

from contextlib import asynccontextmanager

import aiohttp

from skyrl_verifiers.rollout.episodes import join
from skyrl_verifiers.rollout.gateway import Gateway
from skyrl_verifiers.rollout.rows import turns_to_rows
from skyrl_verifiers.rollout.session import Session
from skyrl_verifiers.worker.wire import AgentOutcome, Outcome

HELLO = {"role": "user", "content": "Hello"}


class Line:
    def __init__(self, gateway, session, http, warnings):
        self.gateway, self.session, self.http, self.warnings = gateway, session, http, warnings

    async def post(self, route="chat/completions", **options):
        async with self.http.post(f"{self.gateway.base_url}/{route}", **options) as response:
            return response.status, await response.json()

    async def ask(self, *messages, **given):
        return (await self.post(json={"messages": messages or [HELLO], "model": self.session.id, **given}))[1]

    async def message(self, *messages, **given):
        return (await self.ask(*messages, **given))["choices"][0]["message"]

    def rows(self):
        return turns_to_rows([call.turn for call in self.session.calls.values()])

    def scored(self):
        """As if the environment had swallowed every error, and paid 1."""
        return join(self.session, Outcome([AgentOutcome("agent", 1.0, list(self.session.calls))]))


@asynccontextmanager
async def line_for(policy, classic=False):
    warnings = []
    gateway = Gateway(warn=warnings.append)
    session = Session(policy, "a_0", classic)
    async with gateway.serving(), aiohttp.ClientSession(headers={"Authorization": f"Bearer {gateway.secret}"}) as http:
        with gateway.open(session):
            yield Line(gateway, session, http, warnings)
