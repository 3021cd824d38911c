"""Our chat harness, as the releases before 0.4 call one."""

import sys
from typing import Any

import verifiers.v1 as vf

from skyrl_verifiers.worker.v1 import chat_harness

__all__ = ["EarlyChatHarness"]


def install() -> None:
    """It takes the place of the other under its id."""
    sys.modules[chat_harness.ID] = sys.modules[__name__]


class EarlyChatConfig(vf.HarnessConfig):
    """Release 0.2 has no time limit for a tool in its configs, and its MCP client does not read this one."""

    tool_timeout: float = 600.0


class EarlyChatHarness(chat_harness.ChatHarness):
    SUPPORTS_USER_SIM = True
    SUPPORTS_MESSAGE_PROMPT = True
    SUPPORTS_TOOL_INTERCEPTION = False  # Their `null` harness has none either.

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData | None = None,
        tool_interception_url: Any = None,
    ) -> vf.ProgramResult:
        try:
            return await super().launch(ctx, trace, runtime, endpoint, secret, mcp_urls, data or trace.task.data)
        except Exception:
            # Verifiers ends a rollout by refusing its next call. It then disregards an exit status, but not an error.
            if trace.stop_condition is None:
                raise
            return vf.ProgramResult(exit_code=1, stdout="", stderr="")
