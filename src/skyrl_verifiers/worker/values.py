"""A task's values as JSON and back, with no pickle. What JSON lacks becomes `{"__type__": name, "value": ...}`."""

import base64
import datetime as dt
import io
import json
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

TYPE = "__type__"
# Only a row that has this is decoded, so a row of plain JSON is stored as it is, whatever its keys.
TYPED_ROW = "__typed__"
PLAIN = (str, int, float, bool, type(None))
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


class Unstorable(TypeError):
    """Its message is the name of the value's class."""


def is_plain(value: Any) -> bool:
    """Whether JSON gives it back unchanged."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    return all(map(is_plain, value)) if type(value) is list else type(value) in PLAIN


def stored(row: dict[str, Any]) -> dict[str, Any]:
    if is_plain(row):
        return row
    return {name: encode(value) for name, value in row.items()} | {TYPED_ROW: True}


def restored(payload: dict[str, Any]) -> dict[str, Any]:
    if TYPED_ROW not in payload:
        return payload
    return {name: decode(value) for name, value in payload.items() if name != TYPED_ROW}


def encode(value: Any) -> Any:
    if type(value) in PLAIN:
        return value
    if isinstance(value, list):
        return list(map(encode, value))
    if isinstance(value, dict) and TYPE not in value and all(type(key) is str for key in value):
        return {key: encode(item) for key, item in value.items()}
    if parts := _numpy_parts(value) or _pandas_parts(value) or _picture_parts(value) or _parts(value):
        return {TYPE: parts[0], "value": encode(parts[1:])}
    if isinstance(value, str | int | float):  # An enum, for one. It equals its value.
        return json.loads(json.dumps(value))
    raise Unstorable(f"{type(value).__module__}.{type(value).__qualname__}")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decode, value))
    if not isinstance(value, dict):
        return value
    if TYPE in value:
        return BUILDERS[value[TYPE]](*decode(value["value"]))
    return {key: decode(item) for key, item in value.items()}


def _parts(value: Any) -> list[Any] | None:
    """The name of its builder, and that builder's arguments."""
    match value:
        case dict():
            return ["dict", *map(list, value.items())]
        case tuple():
            return ["tuple", *value]
        case set() | frozenset():  # In one order, since a task's id is a hash of this.
            items = sorted(value, key=lambda item: json.dumps(encode(item)))
            return ["set" if isinstance(value, set) else "frozenset", *items]
        case bytes() | bytearray():
            return ["bytes" if isinstance(value, bytes) else "bytearray", base64.b64encode(value).decode()]
        case dt.datetime() | dt.time():
            kind = "datetime" if isinstance(value, dt.datetime) else "time"
            return [kind, value.replace(tzinfo=None).isoformat(), value.fold, _zone(value)]
        case dt.date():
            return ["date", value.isoformat()]
        case dt.timedelta():
            return ["timedelta", value.days, value.seconds, value.microseconds]
        case complex():
            return ["complex", value.real, value.imag]
        case Decimal() | Fraction() | UUID():
            return [type(value).__name__, str(value)] if type(value).__name__ in BUILDERS else None
        case Path():
            return ["Path", str(value)]
    return None


def _zone(value: dt.datetime | dt.time) -> list[Any] | None:
    """Its library or None, and its name or its offset."""
    if name := getattr(value.tzinfo, "key", None):
        return ["zoneinfo", name]
    if name := getattr(value.tzinfo, "zone", None):
        return ["pytz", name, value.utcoffset()]
    return None if value.tzinfo is None else [None, value.utcoffset()]


def _zoned(naive: Any, fold: int, zone: list[Any] | None) -> Any:
    match zone:
        case ["zoneinfo", name]:
            return naive.replace(fold=fold, tzinfo=ZoneInfo(name))
        case ["pytz", name, offset] if isinstance(naive, dt.datetime):  # Its zones cannot simply be attached.
            return naive.replace(tzinfo=dt.timezone(offset)).astimezone(import_module("pytz").timezone(name))
        case [*_, dt.timedelta() as offset]:
            return naive.replace(fold=fold, tzinfo=dt.timezone(offset))
    return naive.replace(fold=fold)


def _numpy_parts(value: Any) -> list[Any] | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic) or value.dtype.names:
        return None
    shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
    flat = numpy.asarray(value).reshape(-1)
    return ["numpy", flat.dtype.str, shape, (flat.astype("int64") if flat.dtype.kind in "mM" else flat).tolist()]


def _numpy(dtype: str, shape: list[int] | None, items: list[Any]) -> Any:
    flat = import_module("numpy").fromiter(items, dtype, len(items))
    return flat[0] if shape is None else flat.reshape(shape)


def _pandas_parts(value: Any) -> list[Any] | None:
    """A dataset gives these for its columns in nanoseconds."""
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    if value is pandas.NaT or value is pandas.NA:
        return ["NaT" if value is pandas.NaT else "NA"]
    if isinstance(value, pandas.Timestamp):
        return ["Timestamp", value.asm8, value.to_pydatetime(warn=False) if value.tzinfo else None]
    return ["Timedelta", value.asm8] if isinstance(value, pandas.Timedelta) else None


def _picture_parts(value: Any) -> list[Any] | None:
    """A dataset gives these for its columns of images. Both formats keep every pixel."""
    if (pillow := sys.modules.get("PIL.Image")) is None or not isinstance(value, pillow.Image):
        return None
    value.save(file := io.BytesIO(), "PNG" if value.mode in PNG_MODES else "TIFF")
    return ["picture", file.getvalue(), value.format]


def _picture(data: bytes, kind: str | None) -> Any:
    picture = import_module("PIL.Image").open(io.BytesIO(data))
    picture.load()
    picture.format = kind
    return picture


def _timestamp(instant: Any, zoned: dt.datetime | None) -> Any:
    naive = import_module("pandas").Timestamp(instant)
    return naive if zoned is None else naive.tz_localize("UTC").tz_convert(zoned.tzinfo)


BUILDERS: dict[str, Callable[..., Any]] = {
    "dict": lambda *pairs: dict(pairs),
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "datetime": lambda text, fold, zone: _zoned(dt.datetime.fromisoformat(text), fold, zone),
    "time": lambda text, fold, zone: _zoned(dt.time.fromisoformat(text), fold, zone),
    "date": dt.date.fromisoformat,
    "timedelta": dt.timedelta,
    "complex": complex,
    "Decimal": Decimal,
    "Fraction": Fraction,
    "UUID": UUID,
    "Path": Path,
    "numpy": _numpy,
    "picture": _picture,
    "Timestamp": _timestamp,
    "Timedelta": lambda span: import_module("pandas").Timedelta(span),
    "NaT": lambda: import_module("pandas").NaT,
    "NA": lambda: import_module("pandas").NA,
}
