"""Verifiers hashes each message as UTF-8, and so fails an episode over a lone surrogate before the gateway sees it."""

import json
from typing import Any

from skyrl_verifiers.worker.text import mended
from skyrl_verifiers.worker.v1.internals import graph, interception_server


def mend_messages() -> None:
    from_json, message_hash = interception_server.from_json, graph.message_hash

    def read(raw: bytes) -> Any:
        try:
            return from_json(raw)
        except ValueError:
            return mended(json.loads(raw))

    def hashed(message: Any) -> str:
        """A task's interceptors are given its messages before any request is."""
        try:
            return message_hash(message)
        except UnicodeEncodeError:
            return message_hash(type(message).model_validate(mended(message.model_dump())))

    interception_server.from_json, graph.message_hash = read, hashed
