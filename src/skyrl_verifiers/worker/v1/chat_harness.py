"""A chat loop with MCP tools that runs inside the worker.

It plays as Verifiers' `null` harness does, but that one starts a process for every turn.
"""

import json
import sys
from contextlib import AsyncExitStack
from typing import Any, ClassVar, NoReturn

import aiohttp
import verifiers.v1 as vf

from skyrl_verifiers.worker.v1.internals import (
    RUNTIME_COMMANDS,
    bound_tool_message,
    call_mcp,
    connect_mcp,
    message_to_wire,
)
from skyrl_verifiers.worker.v1.sandbox_runtime import SandboxRuntime, tool_sandbox
from skyrl_verifiers.worker.wire import OUT_OF_TOKENS

# Verifiers finds a harness by importing its id and reading `__all__`.
ID = "skyvf_chat"
__all__ = ["ChatHarness"]

REFUSED_KEY = "skyvf_command_refused"
COMMAND_REFUSED = (
    "The environment runs commands in its runtime after the policy has replied, so they may hold the policy's code, "
    "and the runtime is the worker itself. Set rollout.allow_code_execution=true to allow that. From Verifiers 0.3 on, "
    "an agent gets a sandbox if you leave env.args.AGENT.runtime out."
)

Message = dict[str, Any]


def install(http: aiohttp.ClientSession, allow_code: bool) -> None:
    """Make the harness loadable by its id."""
    sys.modules[ID] = sys.modules[__name__]
    ChatHarness.http, ChatHarness.allow_code = http, allow_code


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    http: ClassVar[aiohttp.ClientSession]
    allow_code: ClassVar[bool]

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
        tool_interception_url: str | None = None,
    ) -> vf.ProgramResult:
        if not self.allow_code and runtime.type == "subprocess":
            _refuse_commands(runtime, trace)
        if isinstance(runtime, SandboxRuntime):
            mcp_urls = {name: await runtime.worker_url(url) for name, url in mcp_urls.items()}
        boxes = {name: box for name, url in mcp_urls.items() if (box := tool_sandbox(url))}
        messages = self._opening(data)
        async with AsyncExitStack() as stack:
            specs = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
            tools, routes, servers = await connect_mcp({"mcpServers": specs}, stack)
            request = {"model": ctx.model, "messages": messages, **({"tools": tools} if tools else {})}
            while (reply := await self._complete(endpoint, secret, request)) and reply.get("tool_calls"):
                messages.append(reply)
                for call in reply["tool_calls"]:
                    denial = await self._denial(tool_interception_url, secret, call)
                    messages.append(bound_tool_message(denial or await _call_tool(call, routes, servers, boxes)))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")

    def _opening(self, data: vf.TaskData) -> list[Message]:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            return [*messages, {"role": "user", "content": prompt}]
        return messages + [message_to_wire(message) for message in prompt or []]

    async def _post(self, url: str, secret: str, body: dict[str, Any]) -> tuple[int, str]:
        async with self.http.post(url, json=body, headers={"Authorization": f"Bearer {secret}"}) as response:
            return response.status, await response.text()

    async def _complete(self, endpoint: str, secret: str, request: dict[str, Any]) -> Message | None:
        """The model's next message, or None when the episode has no tokens left."""
        status, text = await self._post(f"{endpoint}/chat/completions", secret, request)
        if status == 200:
            return json.loads(text)["choices"][0]["message"]
        if status == 400 and OUT_OF_TOKENS in text:
            return None
        # Verifiers also ends a rollout at a `@stop` by refusing the call, and then disregards this error.
        raise vf.HarnessError(f"The model call failed with status {status}: {text}")

    async def _denial(self, url: str | None, secret: str, call: Message) -> Message | None:
        """Ask the task's interceptors about a tool call. If they deny it, this is the result to show instead."""
        if url is None:
            return None
        body = {"tool_call_id": call["id"], "name": call["function"]["name"], "arguments": _arguments(call)}
        status, text = await self._post(url, secret, body)
        decision = json.loads(text)
        if status != 200 or decision["action"] == "stop":
            raise vf.HarnessError(f"The tool call was stopped: {text}")
        return decision["message"] if decision["action"] == "deny" else None


def _arguments(call: Message) -> Any:
    text = call["function"]["arguments"]
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError):
        return text


async def _call_tool(
    call: Message, routes: dict[str, Any], servers: dict[str, Any], boxes: dict[str, SandboxRuntime]
) -> Message:
    """A bad call is the policy's mistake, so it is answered, not raised."""
    name, arguments = call["function"]["name"], _arguments(call)
    if not isinstance(arguments, dict):
        content = "error: the arguments of a tool call must be a valid JSON object"
    elif name not in routes:
        content = f"error: unknown tool {name!r}"
    elif boxes and (box := boxes.get(routes[name][0])):
        content = await box.tool_result(call_mcp(servers, routes, name, arguments))
    else:
        content = await call_mcp(servers, routes, name, arguments)
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}


def _refuse_commands(runtime: vf.Runtime, trace: vf.Trace) -> None:
    """A reward may run the policy's reply in the runtime, which its author took for a sandbox."""

    async def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        trace.info[REFUSED_KEY] = True  # Noted apart from the exception, which the environment may swallow.
        raise vf.SandboxError(COMMAND_REFUSED)

    for name in RUNTIME_COMMANDS:
        setattr(runtime, name, refuse)
