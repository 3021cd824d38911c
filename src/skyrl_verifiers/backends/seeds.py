"""A seed for each request. It follows from the request, not from the order of arrival, so a run can be repeated."""

import zlib
from collections import Counter, defaultdict


class Seeds:
    def __init__(self, run_seed: int) -> None:
        self._run_seed = run_seed
        self._repeats: dict[str, Counter[int]] = defaultdict(Counter)

    def draw(self, session: str, prompt: list[int], version: int = 0) -> int:
        """A session that sends a prompt again gets another seed."""
        digest, repeats = zlib.crc32(repr(prompt).encode()), self._repeats[session]
        repeats[digest] += 1
        return zlib.crc32(f"{self._run_seed} {version} {session} {digest} {repeats[digest]}".encode())

    def forget(self, session: str) -> None:
        self._repeats.pop(session, None)
