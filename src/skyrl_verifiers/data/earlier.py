"""Find the files that a run began on, after `prepare` has put other tasks in their place."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.folder import earlier_exports, own_manifest


@dataclass(frozen=True)
class DataFiles:
    train: list[str]
    validation: list[str]

    @classmethod
    def of(cls, cfg: RunConfig) -> "DataFiles":
        return cls(list(cfg.data.train_data), list(cfg.data.val_data))

    @property
    def paths(self) -> list[str]:
        return [*self.train, *self.validation]

    def moved(self, folders: dict[Path, Path]) -> "DataFiles":
        def move(paths: list[str]) -> list[str]:
            return [str(folders[path.parent] / path.name) for path in map(Path, paths)]

        return DataFiles(move(self.train), move(self.validation))


def files_at_start(files: DataFiles, start: dict[str, Any]) -> list[DataFiles]:
    """What the run's files may be now. If the run did not record their digests, only the tasks in them can tell."""
    names: dict[Path, list[str]] = {}
    for path in map(Path, files.paths):
        names.setdefault(path.parent, []).append(path.name)
    places = [_places(folder, own, start.get("data_files", [])) for folder, own in names.items()]
    return [files.moved(dict(zip(names, choice, strict=True))) for choice in product(*places)]


def with_earlier(path: Path) -> list[Path]:
    """A data file, and those that stood in its place."""
    return [path, *(kept / path.name for kept in earlier_exports(path.parent) if (kept / path.name).is_file())]


def _places(folder: Path, names: list[str], digests: list[str]) -> list[Path]:
    whole = [place for place in earlier_exports(folder) if all((place / name).is_file() for name in names)]
    if not digests:
        return [folder, *whole]
    for place in whole:
        manifest = own_manifest(place)
        if manifest and all(manifest.files.get(name, {}).get("sha256") in digests for name in names):
            return [place]
    return [folder]
