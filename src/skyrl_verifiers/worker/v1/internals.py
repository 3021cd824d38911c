"""Every name that we use from Verifiers v1 and that `verifiers.v1` does not export.

`tests/test_contracts.py` fails when an upgrade moves one.
"""

from verifiers.v1.configs.client import resolve_api_key
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import runtime_is_local

# The methods through which a runtime starts a process.
RUNTIME_COMMANDS = ("run", "open_process", "run_background")

__all__ = [
    "RUNTIME_COMMANDS",
    "bound_tool_message",
    "call_mcp",
    "connect_mcp",
    "message_to_wire",
    "resolve_api_key",
    "runtime_is_local",
]
