"""A sandbox's `pip`. It installs nothing, and succeeds if all that it is asked for is there or was skipped."""

import os
import re
import sys


def _is_installed(requirement: str) -> bool:
    from importlib import metadata

    try:
        return bool(metadata.distribution(re.split(r"[^\w.-]", requirement)[0]))
    except (metadata.PackageNotFoundError, ValueError):
        return False


if __name__ == "__main__":
    if "install" not in sys.argv:
        sys.exit("ERROR: In this sandbox, pip has only the command 'install'.")
    settled = os.environ.get("SKYVF_PIP_SETTLED", "").splitlines()
    wanted = (word for word in sys.argv[sys.argv.index("install") + 1 :] if not word.startswith("-"))
    if missing := [word for word in wanted if word not in settled and not _is_installed(word)]:
        sys.exit(f"ERROR: Cannot install {' '.join(missing)}: this sandbox has no network.")
