"""Reading files as people save them, and writing files that are never seen half-written."""

import fcntl
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from skyrl_verifiers.errors import UserError


def absolute(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 - Path.expanduser raises on an unknown ~name


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, without a byte-order mark and with plain line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def record_text(version: int, record: dict[str, Any]) -> str:
    return json.dumps({"format_version": version, **record}, indent=2) + "\n"


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    write_text(path, record_text(version, record))


def read_record(path: Path, version: int) -> dict[str, Any]:
    return parse_record(read_text(path), str(path), version)


def parse_record(text: str, path: str, version: int) -> dict[str, Any]:
    """Read what `record_text` gave. A file from a later release is refused rather than misread."""
    try:
        record: dict[str, Any] = json.loads(text)
        newer = record.pop("format_version") > version
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is damaged at line {error.lineno}: {error.msg}. Restore it or move it away."
        ) from error
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or skyvf did not write it. Restore it or move it away.") from error
    if newer:
        raise UserError(f"{path} was written by a later release of skyrl-verifiers. Upgrade to read it.")
    return record


@contextmanager
def making_folder(folder: Path) -> Iterator[None]:
    """Create `folder` and its parents. If the block fails, take back those that are new and still empty."""
    new = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot create the folder {folder}: {error.strerror}. Choose another path.") from error
        if not os.access(folder, os.W_OK):
            raise UserError(f"Cannot write to the folder {folder}. Change its permissions or choose another path.")
        yield
    except BaseException:
        for path in new:
            with suppress(OSError):
                path.rmdir()
        raise


@contextmanager
def locked(folder: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Lock a folder. The lock leaves no file and dies with its process. Without `wait`, raises BlockingIOError.

    Some network file systems cannot lock a folder. Then this yields False: work may go on, but must delete nothing
    that another process could be using.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            raise
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)
