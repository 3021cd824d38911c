"""The reference models of `trainer.update_ref_every_epoch`.

SkyRL keeps no copy of a new reference, so a resumed run would go back to the first one.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class References:
    """A folder with a model for each step after which the reference was renewed."""

    path: Path

    def folder(self, step: int) -> Path:
        return self.path / str(step)

    def trained_against(self, step: int) -> Path | None:
        """The reference of `step`, unless that was the first one."""
        earlier = [renewed for renewed in self._steps() if renewed < step]
        return self.folder(max(earlier)) if earlier else None

    def keep_only(self, *needed: Path | None) -> None:
        for step in self._steps():
            if self.folder(step) not in needed:
                shutil.rmtree(self.folder(step))

    def _steps(self) -> list[int]:
        return [int(folder.name) for folder in self.path.glob("[0-9]*")]
