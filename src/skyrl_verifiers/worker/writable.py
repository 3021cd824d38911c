"""Import an environment from the writable copy of its files, if it has been given one."""

import json
import os
import sys
from pathlib import Path

COPIES_VARIABLE = "SKYVF_WRITABLE_COPIES"


def prefer_copies() -> None:
    """Each copy goes just ahead of its original, so that it hides no library that the original does not."""
    for original, copy in json.loads(os.environ.get(COPIES_VARIABLE, "{}")).items():
        entries = [entry for entry in sys.path if Path(entry).is_relative_to(original)]
        for entry in entries:
            sys.path.insert(sys.path.index(entry), str(copy / Path(entry).relative_to(original)))
        if not entries:  # Setuptools finds an editable package with a hook, which is asked after the whole path.
            sys.path.append(copy)
