"""The example of docs/tools.md does what the page says."""

import json
import re
import shlex

import pytest
from support.packages import ROOT
from support.rollouts import rig_for
from support.runs import metrics

from skyrl_verifiers.environments.store import Store

pytestmark = pytest.mark.slow


def call(name="shelves_count", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def command(skyvf, home):
    """Installs the example as the page says, and gives its command for training."""
    project, source, commands = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/tools.md").read_text(), re.DOTALL)
    install, train = (shlex.split(line)[1:] for line in commands.splitlines())
    (home / "stockroom").mkdir()
    (home / "stockroom/pyproject.toml").write_text(project)
    (home / "stockroom/stockroom.py").write_text(source)
    assert skyvf(*install).returncode == 0
    return train


@pytest.fixture
def trained(command, skyvf, home, tiny_model):
    result = skyvf(*command, "run_dir=run", f"trainer.policy.model.path={tiny_model}", "trainer.train_batch_size=2")
    assert result.returncode == 0, result.stderr
    return metrics(home / "run")[-1]


async def test_the_example_trains_and_scores_good_and_bad_calls(trained, tokenizer, monkeypatch):
    assert (trained["rollout/num_episodes"], trained["rollout/num_failed"]) == (16, 0)

    cases = [
        ([call(part="A1"), "We have 137."], 1.2, "<tool_response>\n137\n"),
        ([call(part="A1"), "None."], 0.2, "Say how many of a part are in stock."),
        ([call(part="B1"), "137"], 1, "There is no such part."),
        ([call("shelves_order"), "None."], 0, "unknown tool"),
        (["<tool_call>{", "None."], 0, "unknown tool"),
        ([call(), "None."], 0, "Error executing tool count"),
        ([call(part=[1]), "None."], 0, "Error executing tool count"),
        ([call(part="A1")] * 4, 0.2, "137"),
    ]
    scripts = {f"a_{number}": replies for number, (replies, _, _) in enumerate(cases)}
    task = {"prompt": "How many of part A1 do we have?", "amount": 137}
    monkeypatch.setattr("support.rollouts.WINDOW", 1000)
    async with rig_for(tokenizer, Store().resolve("stockroom"), max_turns=3, num_workers=1) as rig:
        rig.cfg.max_input_length = 1000
        output = await rig.generate(dict.fromkeys(scripts, task), scripts)
        rig.assert_exact(output)
    assert output["rewards"] == pytest.approx([reward for _, reward, _ in cases])
    assert output["stop_reasons"] == ["stop"] * 7 + ["max_turns"]
    assert [text for row, (_, _, text) in enumerate(cases) if text not in rig.text(output, row)] == []
