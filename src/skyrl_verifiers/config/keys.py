"""Config as a flat map from dotted keys to values: which keys exist, and what type each takes."""

import dataclasses
import difflib
import typing
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from skyrl_verifiers.config.foreign import ROOTS, is_foreign
from skyrl_verifiers.config.key_list import key_types, type_name
from skyrl_verifiers.config.renamed import DROPPED, RENAMED, note_about
from skyrl_verifiers.errors import WrongSetting

Values = dict[str, Any]

ALIASES = {
    "zero_truncated_completions": "generator.zero_reward_on_non_stop",
    "generator.zero_truncated_completions": "generator.zero_reward_on_non_stop",
    "mask_truncated_completions": "generator.apply_overlong_filtering",
    "generator.mask_truncated_completions": "generator.apply_overlong_filtering",
}


@cache
def default_values() -> Values:
    """SkyRL's defaults and ours, before any preset. A section that is absent by default has none."""
    from skyrl_verifiers.config.schema import RunConfig  # It loads SkyRL, for which a mistyped key must not wait.

    return flatten(dataclasses.asdict(RunConfig()))


@cache
def sections() -> frozenset[str]:
    return frozenset(key.rsplit(".", cut)[0] for key in key_types() for cut in range(1, key.count(".") + 1))


def flatten(tree: dict[Any, Any], prefix: str = "", notes: list[str] | None = None) -> Values:
    """Nested or dotted keys as flat ones. What lies under a free-form key, such as `env.args`, stays nested.

    `notes` gains a sentence for each key of an earlier SkyRL. Keys of other trainers are kept, for `translate`.
    """
    values: Values = {}
    for name, value in tree.items():
        head, _, rest = str(name).partition(".")
        if notes is not None and (note := note_about(prefix + head)):
            notes.append(note)
        key, value = (ALIASES | RENAMED).get(prefix + head, prefix + head), {rest: value} if rest else value
        if key in key_types() or is_foreign(key):
            values = overlay(values, {key: value})
        elif key in DROPPED or (key in sections() and value is None):
            continue
        elif isinstance(value, dict) and (value or key in sections()):
            values = overlay(values, flatten(value, f"{key}.", notes))
        elif key in sections():
            example = next(leaf for leaf in key_types() if leaf.startswith(f"{key}."))
            raise WrongSetting(key, f"'{key}' is a section, not a setting. Set a key in it, such as {example}.")
        elif key.startswith(ROOTS):
            raise WrongSetting(
                key,
                f"'{key}' is a key of GRL, RAGEN or ROLL that means nothing here. Leave it out. Our nearest key is "
                f"'{nearest_key(key)}'.",
            )
        else:
            raise WrongSetting(
                key, f"Unknown config key '{key}'. Did you mean '{nearest_key(key)}'? --dry-run lists them all."
            )
    return values


def nest(values: Values) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def overlay(lower: Values, upper: Values) -> Values:
    merged = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = overlay(merged[key], value) if both else value
    return merged


def nearest_key(key: str) -> str:
    """The last part counts most, so that a right name in the wrong section is found too."""

    def likeness(candidate: str) -> float:
        pairs = ((key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2]))
        whole, last = (difflib.SequenceMatcher(None, given[:200], known).ratio() for given, known in pairs)
        return whole + 2 * last

    return max([*key_types(), *ALIASES], key=likeness)


def typed(key: str, value: Any) -> Any:
    """`value` as the key's type. A quoted number is a number, None is null, and one item is a list of one."""
    annotation = key_types()[key]
    kinds, advice = {annotation, *typing.get_args(annotation)}, f"Give it a value of type {type_name(annotation)}."
    if value == "None" and type(None) in kinds:
        return None
    if isinstance(value, bool) and bool not in kinds:  # Pydantic would take `true` for 1.
        raise WrongSetting(key, f"{key} cannot be {str(value).lower()}. {advice}")
    for candidate in (value, [value]) if isinstance(value, str) else (value,):
        try:
            return _adapter(key).validate_python(candidate)
        except ValidationError:
            continue
    raise WrongSetting(key, f"{key} cannot be {value!r}. {advice}")


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(key_types()[key], config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))
