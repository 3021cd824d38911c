"""The runs that `--multirun` makes of a command's overrides. Hydra's parser says which list several values."""

import json
import math
import re
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.errors import HydraException

from skyrl_verifiers.config.groups import group_options
from skyrl_verifiers.errors import UserError, first_line

# Hydra refuses much that a single run takes, such as `[</answer>]`. Only these can have been meant as several values.
LIKE_A_SWEEP = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag)\(|[^\"'\[{].*,|.*[\"'\]}]\s*,", re.DOTALL)
ENCLOSED = re.compile(r"\"([^\"\\]|\\.)*\"|'([^']|'')*'|\[([^\[\]]|\[[^\[\]]*\])*\]|\{([^{}]|\{[^{}]*\})*\}", re.DOTALL)
LONGEST_LABEL, LONGEST_NAME = 32, 100


@dataclass(frozen=True)
class Combination:
    name: str
    """For its folder, such as `3_algo-topr_seed-1`."""
    overrides: list[str]
    swept: list[str]
    """Those among them that differ from run to run."""


def combinations(overrides: list[str], most: int) -> list[Combination]:
    """The last key changes fastest. An override with one value stays exactly as it was written."""
    axes = [_choices(word, most + 1) for word in overrides]
    if (total := math.prod(map(len, axes))) > most:
        raise UserError(f"A sweep has at most {most} runs, which is what its report holds. List fewer values.")
    found = []
    for number, words in enumerate(product(*axes)):
        swept = [word for word, axis in zip(words, axes, strict=True) if len(axis) > 1]
        name = "_".join([str(number).zfill(len(str(total - 1))), *map(_label, swept)])
        found.append(Combination(name[:LONGEST_NAME], list(words), swept))
    return found


def _choices(word: str, most: int) -> list[str]:
    given, _, text = word.partition("=")
    key, text = given.strip().lstrip("+"), text.strip()
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
        if not parsed.is_sweep_override():
            return [word]
        if isinstance(glob := parsed.value(), Glob):
            values: list[Any] = glob.filter(group_options().get(key, []))
        else:
            values = list(islice(parsed.sweep_iterator(), most))
        spelt = [f"{given}={_spelt(value, key in group_options())}" for value in values]
    except (HydraException, ValueError, yaml.YAMLError) as error:
        if ENCLOSED.fullmatch(text) or not LIKE_A_SWEEP.match(text):
            return [word]
        raise UserError(
            f"The values of {key} cannot be listed: {first_line(error)}. Write a,b,c or range(1,4), and put text in "
            f"""quotes, as in '{key}="one, two"' for one value or '{key}="one!","two!"' for two."""
        ) from error
    if not values:
        raise UserError(f"{word} gives no value. List some, as in {key}=a,b. glob() is only for a group, such as algo.")
    return spelt


def _spelt(value: Any, is_option: bool) -> str:
    """As a single run's command would have it."""
    if isinstance(value, QuotedString) and is_option:
        return value.text
    if isinstance(value, str | float):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=_unquoted)


def _unquoted(value: QuotedString) -> str:
    """Hydra leaves `\\n` as it is, where a single run reads it as YAML does."""
    return yaml.safe_load(value.with_quotes()) if value.quote is Quote.double else value.text


def _label(word: str) -> str:
    key, _, value = word.partition("=")
    label = re.sub(r"[^A-Za-z0-9.-]+", "-", value).strip("-")[-LONGEST_LABEL:]
    return f"{key.strip().lstrip('+').rpartition('.')[2]}-{label}"
