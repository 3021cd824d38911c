"""As much of the Hugging Face Hub as `datasets` and `huggingface_hub` need to fetch the stand-in files."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs

HOST = "https://huggingface.co"
COMMIT = "c" * 40
FILE = re.compile(rf"{re.escape(HOST)}/datasets/(?P<name>.+?)/resolve/[^/]+/(?P<path>.+)")
API = re.compile(
    rf"{re.escape(HOST)}/api/datasets/(?P<name>.+?)(/(?P<call>revision|tree|paths-info)/[^/]+/?(?P<path>.*))?"
)


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


def as_json(value: Any, status: int = 200) -> Answer:
    """With no spaces, as vLLM writes it. Some Verifiers releases know an error by its first bytes."""
    return Answer(status, json.dumps(value, separators=(",", ":")).encode(), {"Content-Type": "application/json"})


def file_url(name: str, path: str) -> str:
    return f"{HOST}/datasets/{name}/resolve/main/{path}"


def hub_answer(files: dict[str, bytes], url: str, query: str, body: bytes) -> Answer | None:
    """None unless the URL is about a dataset that has a file among `files`."""
    if not (asked := FILE.fullmatch(url) or API.fullmatch(url)):
        return None
    name, path = asked["name"], asked["path"]
    known = ((FILE.fullmatch(address), data) for address, data in files.items())
    if not (own := {found["path"]: data for found, data in known if found and found["name"] == name}):
        return None
    missing = Answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
    if asked.re is FILE:
        return Answer(200, own[path], {"X-Repo-Commit": COMMIT, "ETag": _hash(own[path])}) if path in own else missing
    entries = _entries(own)
    if asked["call"] == "paths-info":
        return as_json([entries[path] for path in parse_qs(body.decode()).get("paths", []) if path in entries])
    if asked["call"] == "tree":
        folder, deep = PurePosixPath(path), "recursive=true" in query.lower()
        inside = [one for at, one in entries.items() if folder in PurePosixPath(at).parents[: None if deep else 1]]
        return as_json(inside) if inside else missing
    return as_json({"id": name, "sha": COMMIT, "private": False, "siblings": [{"rfilename": path} for path in own]})


def _entries(files: dict[str, bytes]) -> dict[str, dict[str, Any]]:
    folders = sorted({str(folder) for path in files for folder in PurePosixPath(path).parents[:-1]})
    entries = {path: {"type": "directory", "path": path, "oid": COMMIT} for path in folders}
    return entries | {
        at: {"type": "file", "path": at, "oid": _hash(one), "size": len(one)} for at, one in files.items()
    }


def _hash(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()
