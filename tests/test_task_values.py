"""A task's values come back from its payload as they were."""

import datetime as dt
import json
import math
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.tasks import classic_task, stored_text
from skyrl_verifiers.worker.values import TYPE, TYPED_ROW, restored

PROMPT = [{"role": "user", "content": "When?"}]
PARIS = ZoneInfo("Europe/Paris")
VALUES = [
    dt.date(2025, 3, 1),
    dt.time(9, 30, 1, 5),
    dt.time(9, 30, tzinfo=dt.UTC),
    dt.datetime(2025, 3, 1, 9, 30),
    dt.datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=PARIS),
    dt.datetime(2025, 3, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3.5))),
    dt.timedelta(days=-1, microseconds=7),
    pd.Timestamp("2025-03-01 09:30:00.123456789"),
    pd.Timestamp("2025-03-01 09:30:00.123456789", tz=PARIS),
    pd.Timedelta(1234567891, "ns"),
    pd.NaT,
    Decimal("1.50"),
    UUID(int=7),
    b"\xff\x00",
    1 + 2j,
    [math.nan, -math.inf, 2**80, "\udcff"],
    (1, [2, (3,)]),
    {1: "a", (2, 3): {None: True}},
    frozenset({1, 2}),
    {TYPE: "date", "value": ["2025-03-01"]},
    np.float32(0.1),
    np.float64(0.1),
    np.bool_(True),
    np.str_("a"),
    np.datetime64("2025-03-01T09:30:00.123456789"),
    np.arange(6, dtype="int16").reshape(2, 3),
    np.array([[1, 2], [3]], dtype=object),
    np.array([], dtype="float32"),
    *pa.array([[("key", 1)]], pa.map_(pa.string(), pa.int8())).to_pylist(),
    *pa.array([1], pa.timestamp("s", "Asia/Tokyo")).to_pylist(),
]


def after_the_trip(row):
    return restored(json.loads(stored_text(classic_task(row).payload)))


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_value_comes_back_with_its_type(value):
    row = {"prompt": PROMPT, "answer": value, "info": {"nested": [value], "day": dt.date.min}}
    assert repr(after_the_trip(row)) == repr(row)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_an_image_comes_back_with_every_pixel(mode):
    photo = Image.linear_gradient("L").convert(mode)
    photo.format = "JPEG"
    back = after_the_trip({"prompt": PROMPT, "info": {"photo": photo}})["info"]["photo"]
    assert (back.mode, back.size, back.format, back.tobytes()) == (mode, photo.size, "JPEG", photo.tobytes())


def test_plain_json_is_stored_as_it_is_whatever_its_keys():
    row = {"prompt": PROMPT, "answer": math.nan, "info": {TYPE: "date", "value": ["2025-03-01"]}}
    assert stored_text(classic_task(row).payload) == json.dumps(row)
    assert repr(after_the_trip(row)) == repr(row)


def test_tasks_that_differ_only_in_a_values_type_are_not_the_same():
    answers = (dt.date(2025, 3, 1), "2025-03-01")
    assert len({json.dumps(classic_task({"prompt": PROMPT, "answer": answer}).content) for answer in answers}) == 2


@pytest.mark.parametrize(
    ("columns", "phrase"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "of the type 'input_audio'"),
        ({"prompt": None}, "has no prompt"),
        ({"info": object()}, r"holds a builtins\.object"),
        ({TYPED_ROW: 1}, f"column named {TYPED_ROW}"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(columns, phrase):
    with pytest.raises(UserError, match=phrase):
        classic_task({"prompt": PROMPT, **columns})
