"""A place in object storage. It goes through fsspec as SkyRL's workers do, so both find the same credentials."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from skyrl_verifiers.errors import StorageError, UserError, describe

# The schemes that SkyRL takes, and the package that serves each.
PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# How the variables begin that those packages read.
VARIABLES = ("AWS_", "GOOGLE_", "GCSFS_", "FSSPEC_", "STORAGE_EMULATOR_HOST")


def is_url(text: str) -> bool:
    return "://" in text


def bucket_url(key: str, text: str) -> str:
    scheme, _, rest = text.partition("://")
    if scheme not in PACKAGES:
        raise UserError(f"{key} cannot be a {scheme}:// address. Give a folder, or a URL that begins s3:// or gs://.")
    parts = rest.rstrip("/").split("/")
    # fsspec would take some of these for a pattern, and delete whatever matches it.
    if len(parts) < 2 or {"", ".", ".."} & set(parts) or set("*?[]#@") & set(rest) or "::" in rest:
        raise UserError(
            f"{key} must name a bucket and a folder in it, like {scheme}://my-bucket/my-run, with no password and "
            "none of * ? [ ] # or @."
        )
    return text.rstrip("/")


@contextmanager
def on_disk(folder: str) -> Iterator[Path]:
    """That folder, or a passing copy of it if it is in a bucket. It must hold only files."""
    if not is_url(folder):
        yield Path(folder)
        return
    with tempfile.TemporaryDirectory(prefix="skyvf-") as copy:
        for file in BucketPath(folder).glob("*"):
            file.download(Path(copy, file.name))
        yield Path(copy)


@dataclass(frozen=True)
class BucketPath:
    """As much of `Path` as checkpoints need.

    fsspec's own `isfile` and `glob` take an outage for a missing file, which would make a whole checkpoint look
    unfinished. So only its `info` and `ls` are asked.
    """

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def is_file(self) -> bool:
        with self._store() as store, suppress(FileNotFoundError):
            return store.info(self.url)["type"] == "file"
        return False

    def glob(self, pattern: str) -> list["BucketPath"]:
        names = []
        with self._store() as store, suppress(FileNotFoundError):
            names = [entry.rstrip("/").rpartition("/")[2] for entry in store.ls(self.url, detail=False)]
        return [self / name for name in names if fnmatchcase(name, pattern)]

    def read_text(self) -> str:
        with self._store() as store:
            return store.cat_file(self.url).decode()

    def write_text(self, text: str) -> None:
        with self._store() as store:
            store.pipe_file(self.url, text.encode())

    def upload(self, file: Path) -> None:
        with self._store() as store:
            store.put_file(str(file), self.url)

    def download(self, file: Path) -> None:
        with self._store() as store:
            store.get_file(self.url, str(file))

    def unlink(self) -> None:
        with self._store() as store, suppress(FileNotFoundError):
            store.rm_file(self.url)

    def delete_tree(self) -> None:
        with self._store() as store, suppress(FileNotFoundError):
            store.rm(self.url, recursive=True)

    def require_writable(self) -> None:
        probe = self / f".probe-{secrets.token_hex(4)}"
        try:
            probe.write_text("")
            probe.unlink()
            self.glob("*")
        except StorageError as error:
            raise UserError(str(error).replace(probe.url, self.url)) from error

    @contextmanager
    def _store(self) -> Iterator[Any]:
        import fsspec  # It is slow to load, and most commands have no bucket.

        scheme = self.url.partition("://")[0]
        try:
            store = fsspec.filesystem(scheme)
            store.invalidate_cache()  # Other processes write here too.
            yield store
        except ImportError as error:
            package = PACKAGES[scheme]
            raise UserError(f"{self.url} needs the package {package}. Run `uv pip install {package}`.") from error
        except Exception as error:  # Each provider's library has kinds of its own.
            raise StorageError(
                f"{self.url} cannot be used. {describe(error)[-500:]}\nCheck that the bucket exists, and that your "
                "credentials may list, read, write and delete in it."
            ) from error
