"""A mistyped name is refused before torch or SkyRL loads."""

import json
import runpy
import sys

from support.hub import local_hub
from support.packages import ROOT, run

from skyrl_verifiers.config.key_list import key_types

# One process tries them all, and says after each what it has imported.
SCRIPT = """
import contextlib, io, json, sys
from skyrl_verifiers.cli.main import main

for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = main(words)
        except SystemExit as exit:
            status = exit.code
    print(json.dumps([status, errors.getvalue(), sorted({"torch", "skyrl"} & set(sys.modules))]))
"""
FILES = {
    "key.yaml": "trainer:\n  epochs: 2\n  epoch: 3\n",
    "group.yaml": "trainer.seed: 1\nalgo: topper\n",
    "env.yaml": "env: {id: sokobna}\n",
    "old/run.json": '{"format_version": 1}',
}
FOR_ALL = {
    "sokoban trainer.seed=1 trainer.epoch=2": "Did you mean 'trainer.epochs'?",
    "sokoban generator.gpu_memory_utilization=0.5 rollout.max_turn=2": "Did you mean 'rollout.max_turns'?",
    "sokoban --confg x": "--confg",
    "sokoban algo=topper": "Did you mean 'topr'?",
    "sokoban backend=locl": "Did you mean 'local'?",
    "--config-name sokoban_po": "Did you mean 'sokoban_ppo'?",
    "sokobna": "Did you mean 'sokoban'?",
    "env.mix=[sokoban,wordel]": "Did you mean 'wordle'?",
    "./sokobna": "is not a folder",
    "will/wordel": "The Hub has no environment will/wordel",
    "sokoban algo=mine.py": "names no function",
    "sokoban --config key.yaml": "line 3: Unknown config key 'trainer.epoch'",
    "sokoban --config group.yaml": "line 2: There is no algo 'topper'",
    "--config env.yaml": "Did you mean 'sokoban'?",
}
CASES = {
    **{f"{command} {words}": phrase for command in ("train", "check", "eval") for words, phrase in FOR_ALL.items()},
    "train sokoban --dry-run trainer.epochs=two": "Give it a value of type int",
    "train sokoban algo=mine.py:loss": "mine.py, which is not there",
    "check sokoban filter=mine.filters:keep": "the module 'mine.filters', which is not in the working directory",
    "train --resume old trainer.epoch=2": "Did you mean 'trainer.epochs'?",
    "train --resume odl": "is not a run folder",
    "eval old trainer.epoch=2": "Did you mean 'trainer.epochs'?",
}


def test_each_is_named_with_neither_torch_nor_skyrl_imported(home, empty_store, monkeypatch):
    (home / "old").mkdir()
    for name, text in FILES.items():
        (home / name).write_text(text)
    with local_hub() as hub:
        monkeypatch.setenv("PRIME_API_BASE_URL", hub.url)
        printed = run(sys.executable, "-c", SCRIPT, json.dumps([case.split() for case in CASES])).stdout
    for (case, phrase), line in zip(CASES.items(), printed.splitlines(), strict=True):
        status, errors, imported = json.loads(line)
        assert (status, imported) == (2, []), (case, errors)
        assert phrase in errors, case


def test_the_list_that_judges_keys_has_the_schemas_keys_and_types():
    schema = runpy.run_path(str(ROOT / "docs/update_keys.py"))["schema_types"]()
    assert key_types() == schema, "Run: uv run python docs/update_keys.py"
