"""A request asks for the stock of a part at a site. The model must look it up, and repeat the result."""

import itertools
import json
import random

import verifiers as vf
from datasets import Dataset

PARTS = ("bolts", "nuts", "gears", "belts", "pipes", "valves", "springs", "hinges", "cables", "fuses", "pumps", "seals")
SITES = ("main", "north", "south")
VERBS = ("count", "check", "find", "report")
WORDINGS = (
    "Please {verb} the {part} at the {site} site.",
    "At the {site} site, {verb} the {part}.",
    "Can you {verb} the {part} that the {site} site has?",
    "Go to the {site} site and {verb} its {part}.",
)
HELD_OUT = 128


def count(part: str, site: str) -> str:
    """Say how many of a part a site has."""
    return str(1 + (PARTS.index(part) + 4 * SITES.index(site)) % 9) if part in PARTS and site in SITES else "none"


def success(completion, info, **_) -> float:
    calls = [call for message in completion for call in message.get("tool_calls") or ()]
    asked, wanted = [(call.name, json.loads(call.arguments)) for call in calls], info["wanted"]
    return float(asked == [("count", wanted)] and completion[-1].get("content") == count(**wanted))


def load_environment():
    rows = [
        {
            "question": wording.format(verb=verb, part=part, site=site),
            "info": {"wanted": {"part": part, "site": site}, "stock": {one: count(part, one) for one in SITES}},
        }
        for wording, verb, part, site in itertools.product(WORDINGS, VERBS, PARTS, SITES)
    ]
    random.Random(0).shuffle(rows)
    held_out, train = Dataset.from_list(rows[:HELD_OUT]), Dataset.from_list(rows[HELD_OUT:])
    rubric = vf.Rubric(funcs=[success])
    return vf.ToolEnv(tools=[count], max_turns=2, dataset=train, eval_dataset=held_out, rubric=rubric)
