"""Bytecode that the tests' virtualenvs share.

Each build compiles what it imports for itself, so that no environment can plant code in another. For Verifiers that
is 6,000 files, and over half the time of an install. Tests trust each other, so here a new build starts with links to
what earlier ones compiled. Python checks each file against its source's size and date, and uv links every
virtualenv's sources to the same files in its cache.
"""

import os
import sysconfig
from contextlib import suppress
from pathlib import Path


class SharedBytecode:
    def __init__(self, root):
        self._root = root
        self._lent = {}

    def lend(self, build):
        """Call it when a build's packages have just been installed."""
        self.take_back()  # This may be the same build, about to try another release.
        self._lent = self._folders(build)
        for own, shared in self._lent.items():
            link_files(shared, own)

    def take_back(self):
        """Keep what the last build has compiled since."""
        for own, shared in self._lent.items():
            link_files(own, shared)
        self._lent = {}

    def _folders(self, build):
        """Where a build keeps the bytecode of each library, and the shared folder for the same."""
        (packages,) = build.glob("venv/lib/*/site-packages")
        release = "".join(path.stem for path in packages.glob("verifiers-*.dist-info"))
        # An environment's own code differs from test to test, so its single modules and its package are left out.
        own = {path.parent.name.partition("-")[0] for path in packages.glob("*.dist-info/direct_url.json")}
        libraries = [path for path in packages.iterdir() if path.is_dir() and path.name not in own]
        shared = {path: self._root / release / path.name for path in libraries}
        shared[Path(sysconfig.get_path("stdlib"))] = self._root / "stdlib"
        return {build / "bytecode" / source.relative_to("/"): folder for source, folder in shared.items()}


def link_files(source, target):
    """Another process may be linking the same files. One that is missed is only compiled again."""
    for folder, _, names in source.walk():
        copy = target / folder.relative_to(source)
        copy.mkdir(parents=True, exist_ok=True)
        for name in names:
            old, new = f"{copy}/{name}", f"{folder}/{name}"
            with suppress(OSError):
                if os.path.lexists(old) and os.lstat(old).st_mtime < os.lstat(new).st_mtime:
                    os.unlink(old)  # noqa: PTH108 - paths are slow for so many files
                os.link(new, old)
