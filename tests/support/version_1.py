"""Move the files of `tests/version_1` to another folder, as though they had been written there.

Nothing here imports the package, so a change to it cannot change these files too.
"""

import hashlib
import json
import pickletools
import struct
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FILES = Path(__file__).parents[1] / "version_1"
PLACEHOLDER = "/PLACEHOLDER"
TOKEN = "made-up-for-tests-4821"


def replace_path(folder, old, new):
    replacers = {".parquet": _in_parquet, ".pt": _in_pickle, ".safetensors": lambda *_: None}
    for file in filter(Path.is_file, folder.rglob("*")):
        replacers.get(file.suffix, _in_text)(file, old, new)


def update_hashes(folder):
    """Three kinds of hash cover the environment's path. These are the formulas of version 1."""
    (record,) = folder.glob("store/records/*.json")
    record.rename(record.with_stem(_sha256(json.loads(record.read_text())["id"].encode())[:16]))
    manifest, start = folder / "data/manifest.json", folder / "run/run.json"
    for kind, name in (("training", "train.parquet"), ("validation", "validation.parquet")):
        file = folder / "data" / name
        tasks = pq.read_table(file)["verifiers"].to_pylist()
        fields = "".join(f"{field}\0" for task in tasks for field in task.values())
        _in_text(manifest, json.loads(manifest.read_text())["files"][name]["sha256"], _sha256(file.read_bytes()))
        _in_text(start, json.loads(start.read_text())["data"][kind], _sha256(fields.encode()))


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _in_text(file, old, new):
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))


def _in_parquet(file, old, new):
    table = pq.ParquetFile(file).read()
    if old in (text := json.dumps(table.to_pylist())):
        pq.write_table(pa.Table.from_pylist(json.loads(text.replace(old, new)), table.schema), file, compression="zstd")


def _in_pickle(file, old, new):
    """Torch's files are zip archives. The pickle in one is not loaded, so any class keeps the name that it had."""
    with zipfile.ZipFile(file) as archive:
        members = {entry: archive.read(entry) for entry in archive.infolist()}
    (pickle,) = (entry for entry in members if entry.filename.endswith("/data.pkl"))
    content = members[pickle]
    if old.encode() not in content:
        return
    for operation, text, _ in pickletools.genops(content):
        if operation.name == "BINUNICODE" and old in text:
            members[pickle] = members[pickle].replace(_pickled(text), _pickled(text.replace(old, new)))
    with zipfile.ZipFile(file, "w") as archive:
        for entry, content in members.items():
            archive.writestr(entry, content)


def _pickled(text):
    return b"X" + struct.pack("<I", len(text.encode())) + text.encode()
