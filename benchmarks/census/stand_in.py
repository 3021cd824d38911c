"""Read a stand-in: an environment's arguments, the files in place of its downloads, and its script."""

import csv
import gzip
import io
import itertools
import json
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from hub import file_url
from PIL import Image
from script import Script

from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.images import data_url

PLAIN = ("args", "needs", "stops_with", "keys", "sandbox_packages", "images")
KEYS = (*PLAIN, "rows", "datasets", "files", "replies", "verdicts")
ROWS = 12
IMAGE, IMAGE_FILE, IMAGE_URL = "{image}", "{image file}", "{image url}"


@dataclass(frozen=True)
class StandIn:
    args: dict[str, Any] = field(default_factory=dict)
    needs: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    """By URL, or by path from the current folder. The datasets are among them, as files on the Hugging Face Hub."""
    script: Script = field(default_factory=Script)
    stops_with: str | None = None
    keys: list[str] = field(default_factory=list)
    sandbox_packages: list[str] = field(default_factory=list)
    images: bool = False


def read_stand_in(path: Path) -> StandIn:
    if not path.exists():
        return StandIn()
    try:
        given = yaml.safe_load(path.read_text(encoding="utf-8")) or {}
        if unknown := sorted(given.keys() - KEYS):
            raise ValueError(f"'{unknown[0]}' is not one of {', '.join(KEYS)}")
        rows = Rows(given.get("rows", ROWS), itertools.count(1))
        files = {url.partition("?")[0]: rows.file(spec) for url, spec in given.get("files", {}).items()}
        for name, configs in given.get("datasets", {}).items():
            files |= rows.dataset(name, configs)
        script = Script(**{key: given[key] for key in ("replies", "verdicts") if key in given})
    except (yaml.YAMLError, pa.ArrowException, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a stand-in ({describe(error)}). See benchmarks/census/README.md.") from error
    plain = {key: given[key] for key in PLAIN if key in given}
    return StandIn(files=files, script=script, **plain)


@dataclass(frozen=True)
class Rows:
    """Turns templates into rows, and rows into files."""

    count: int
    numbers: Iterator[int]

    def expanded(self, value: Any, always: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: self.expanded(item) for key, item in value.items()}
        if isinstance(value, list) and (always or _numbered(value, 0) != value):
            return [_numbered(row, next(self.numbers)) for row in itertools.islice(itertools.cycle(value), self.count)]
        return value

    def file(self, spec: dict[str, Any]) -> bytes:
        ((kind, value),) = spec.items()
        match kind:
            case "text":
                return value.encode()
            case "json":
                return json.dumps(self.expanded(value), default=str).encode()
            case "jsonl":
                return "".join(f"{json.dumps(row, default=str)}\n" for row in self.expanded(value)).encode()
            case "lines":
                return "".join(f"{line}\n" for line in self.expanded(value, always=True)).encode()
            case "csv" | "tsv":
                return _separated(self.expanded(value), "," if kind == "csv" else "\t")
            case "parquet":
                return _parquet(self.expanded(value))
            case "png":
                return _png(value)
            case "gzip":
                return gzip.compress(self.file(value))
            case "zip" | "tar":
                return (_zipped if kind == "zip" else _tarred)({name: self.file(one) for name, one in value.items()})
        raise ValueError(f"'{kind}' is not a kind of file")

    def dataset(self, name: str, configs: dict[str, dict[str, list[Any]]]) -> dict[str, bytes]:
        """A Parquet file for each split, and the card that lists them."""
        files, listed = {}, []
        for config, splits in configs.items():
            paths = {split: f"{config}/{split}.parquet" for split in splits}
            files |= {file_url(name, paths[split]): self.file({"parquet": rows}) for split, rows in splits.items()}
            listed.append({"config_name": config, "data_files": [{"split": s, "path": p} for s, p in paths.items()]})
        return files | {file_url(name, "README.md"): f"---\n{yaml.safe_dump({'configs': listed})}---\n".encode()}


def _numbered(value: Any, number: int) -> Any:
    match value:
        case "{#}":
            return number
        case str() if value == IMAGE_FILE:
            return _png("white")
        case str() if value == IMAGE_URL:
            return data_url(_png("white"), "png")
        case str():
            return value.replace("{n}", str(number))
        case list():
            return [_numbered(item, number) for item in value]
        case dict():
            return {_numbered(key, number): _numbered(item, number) for key, item in value.items()}
    return value


def _parquet(rows: list[dict[str, Any]]) -> bytes:
    """`datasets` knows a column of images by the file's metadata."""
    images = {name: {"_type": "Image"} for name, value in rows[0].items() if value == IMAGE}
    pictures = {name: {"bytes": _png("white"), "path": "white.png"} for name in images}
    table = pa.Table.from_struct_array(pa.array([row | pictures for row in rows]))
    metadata = {"huggingface": json.dumps({"info": {"features": images}})} if images else None
    pq.write_table(table.replace_schema_metadata(metadata), buffer := io.BytesIO())
    return buffer.getvalue()


def _png(colour: str) -> bytes:
    Image.new("RGB", (8, 8), colour).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _separated(rows: list[dict[str, Any]], delimiter: str) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _zipped(members: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _tarred(members: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
