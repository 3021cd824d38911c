"""Run a command under Linux's Landlock: `python landlock.py RULES COMMAND...`.

RULES is a JSON object with the arguments of `restrict`.
The numbers are those of linux/landlock.h. Python has no binding for these calls.
"""

import ctypes
import json
import os
import struct
import sys
from pathlib import Path

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION = PATH_BENEATH = 1
NO_NEW_PRIVILEGES = 38
CAPABILITY_VERSION = 0x20080522

EXECUTE, WRITE_FILE, READ_FILE, READ_FOLDER = 1, 2, 4, 8
TRUNCATE, DEVICE_CONTROL, CONNECT_SOCKET = 1 << 14, 1 << 15, 1 << 16
READING = EXECUTE | READ_FILE | READ_FOLDER
ON_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | DEVICE_CONTROL | CONNECT_SOCKET
# Before this version, any file of the user's could still be truncated.
OLDEST_VERSION = 3
ABSTRACT_SOCKETS_AND_SIGNALS = 3

libc = ctypes.CDLL(None, use_errno=True)


def restrict(read: list[str], write: list[str], listed: list[str]) -> None:
    version = _call(CREATE_RULESET, None, 0, ASK_VERSION)
    if version < OLDEST_VERSION:
        raise OSError(f"This kernel has version {version}, and {OLDEST_VERSION} is needed")
    everything = 2 * (CONNECT_SOCKET if version >= 9 else DEVICE_CONTROL if version >= 5 else TRUNCATE) - 1
    handled = struct.pack("=QQQ", everything, 0, ABSTRACT_SOCKETS_AND_SIGNALS if version >= 6 else 0)
    ruleset = _call(CREATE_RULESET, handled, len(handled), 0)
    for paths, rights in ((read, READING), (write, everything), (listed, READ_FOLDER)):
        for path in paths:
            allowed = rights if Path(path).is_dir() else rights & ON_FILES
            _call(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", allowed, os.open(path, os.O_PATH)), 0)
    # Root's capabilities would reach round the rules, to raw disks and other processes' memory.
    _checked(libc.prctl(NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(libc.capset(struct.pack("=Ii", CAPABILITY_VERSION, 0), bytes(24)))
    _call(RESTRICT_SELF, ruleset, 0)


def _call(*arguments: int | bytes | None) -> int:
    return _checked(libc.syscall(*(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    try:
        restrict(**json.loads(sys.argv[1]))
    except OSError as error:
        sys.exit(f"Landlock cannot be used: {error}.")
    os.execv(sys.argv[2], sys.argv[2:])
