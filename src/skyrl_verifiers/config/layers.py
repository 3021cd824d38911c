"""One layer of config in our own keys, and the layer that a command line's `key=value` arguments make."""

from typing import Any, NamedTuple

import yaml

from skyrl_verifiers.config.foreign import translate
from skyrl_verifiers.config.functions import ADVANTAGE_KEY, is_own, locate
from skyrl_verifiers.config.groups import SECTION_GROUPS, group_options, option_named
from skyrl_verifiers.config.keys import Values, flatten, nest, overlay
from skyrl_verifiers.config.presets import method_of
from skyrl_verifiers.config.yaml_text import value_of
from skyrl_verifiers.errors import UserError, WrongSetting, first_line


class Layer(NamedTuple):
    groups: dict[str, str]
    """The option that it selects in each group."""
    values: Values


def parse_overrides(arguments: list[str], notes: list[str] | None = None, below: Values | None = None) -> Layer:
    """`notes` gains a sentence for each key that was translated. `below` is the file's keys, as they were written."""
    groups: dict[str, str] = {}
    values: Values = {}
    for argument in arguments:
        given, equals, text = argument.partition("=")
        key = given.strip().lstrip("+")
        if notes is not None and key != given.strip():
            notes.append(f"{given.strip()} is read as {key}. No key needs a '+'.")
        if not equals or not key:
            raise UserError(f"'{argument}' is not an override. Write key=value, with no spaces around the '='.")
        if key in group_options():
            groups[key] = text.strip()
        else:
            values = overlay(values, flatten(nest({key: _value(key, text.strip())}), notes=notes))
    return in_our_keys(Layer(groups, values), below or {}, notes)


def _value(key: str, text: str) -> Any:
    """It is read as YAML, since Hydra's grammar refuses new keys and lists such as `[</answer>]`."""
    try:
        node = yaml.compose(text, yaml.SafeLoader)
        # A command line has no comments, so a '#' that YAML would stop at is part of the text.
        if "#" in text and (node is None or (isinstance(node, yaml.ScalarNode) and not node.style)):
            return text
        return value_of(node, key)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"The value of {key} cannot be read: {getattr(error, 'problem', None) or first_line(error)}. Close "
            f"""each bracket, and put text in quotes, as in '{key}="[text]"'."""
        ) from error


def in_our_keys(written: Layer, below: Values, notes: list[str] | None) -> Layer:
    """With other trainers' keys translated, and with `algo=topr` and `algo.name=topr` each implying the other."""
    groups, values = dict(written.groups), translate(written.values, below, overlay, [] if notes is None else notes)
    for group in SECTION_GROUPS:
        key = f"{group}.name"
        given = {option_named(group, name) for name in (groups.get(group), values.get(key)) if name is not None}
        if len(given) > 1:
            raise WrongSetting(key, f"{group}={groups[group]} and {key}={values[key]} differ. Leave one out.")
        values.pop(key, None)
        for option in given:
            groups[group], values[key] = option, method_of(group, option)
    if is_own(values.get(ADVANTAGE_KEY)):
        values[ADVANTAGE_KEY] = str(locate(ADVANTAGE_KEY, values[ADVANTAGE_KEY]))
    return Layer(groups, values)
