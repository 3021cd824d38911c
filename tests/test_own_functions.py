"""A loss, an advantage and a filter that the user names as file.py:function or module:function."""

import json
import os
import re
import shutil
import sys

import cloudpickle
import pytest
import torch
from support.gpus import CpuRun, in_float32, quiet_variables
from support.packages import ROOT, assert_refused
from support.runs import episodes, largest_difference, metrics, quick

from skyrl_verifiers import Spread, Tokens, UserError
from skyrl_verifiers.backends.ray import machine_checks, runtime
from skyrl_verifiers.config.functions import SEARCH_PATH
from skyrl_verifiers.config.resolve import require_comparison, resolve, warnings_about
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.trainer.own_code import load_own

pytestmark = pytest.mark.usefixtures("home")

ADVANTAGE = "trainer.algorithm.advantage_estimator"
# The same as algo=kimi15, grpo and filter=std, with a part of the loss in a second file.
SAME = """
import penalties


def loss(batch, tau):
    return -batch.advantages * batch.log_probs + penalties.squared(batch.log_ratio, tau), {"one": 1}


def advantage(rewards):
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)


def keep(groups, number):
    return sorted(groups, key=lambda name: -round(groups[name].std, 9))[:number]
"""
PENALTIES = "def squared(x, tau):\n    return tau / 2 * x**2\n"
OWN = (
    *("algo=code/same.py:loss", "algo.args.tau=0.5", f"{ADVANTAGE}=code/same.py:advantage"),
    *("filter=code/same.py:keep", "filter.args.number=2"),
)
BUILT_IN = "algo=kimi15", "algo.kimi15_tau=0.5", "filter=std", "filter.ratio=0.5"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def config(*words):
    return resolve(compose_settings("any", None, None, [], list(words)))


def tokens():
    log_probs = torch.tensor([[-1.0, -2.0], [-3.0, -4.0]], requires_grad=True)
    mask, advantages = torch.tensor([[1, 1], [0, 1]]), torch.tensor([[1.0, 1.0], [-1.0, -1.0]])
    return Tokens.of(log_probs, log_probs - 0.5, advantages, mask, torch.tensor([1.0, 0.0]))


def test_the_manuals_functions_do_what_it_says(home):
    page = (ROOT / "docs/extending.md").read_text()
    write(home, {"mine.py": "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))})
    words = re.findall(r"\S+=mine\S+", page.partition("```bash")[2].partition("```")[0])
    own = load_own(cfg := config(*words, "algo.args.weight=2", "trainer.update_epochs_per_batch=1"))
    assert own.loss(tokens())[0].tolist() == [[2, 4], [0, 0]]
    assert own.filter({"a": Spread(0, 1, 1), "b": Spread(0.5, 1, 0.5)}) == {"b"}
    rewards = torch.tensor([[0.0, 1.0], [0.0, 5.0], [1.0, 2.0], [0.0, 7.0], [0.0, 1.0]])
    mask = torch.tensor([[1, 1], [0, 1], [1, 1], [1, 1], [1, 1]])
    advantages, _ = own.advantage.estimate(rewards, mask, ["a", "b", "a", "b", "pad0"])
    assert advantages.tolist() == [[-1, -1], [0, -1], [1, 1], [1, 1], [0, 0]]
    assert warnings_about(cfg, frozenset()) == []


@pytest.mark.parametrize(
    ("key", "body", "phrase"),
    [
        ("algo", "x.reinforce.mean()", r"a tensor of shape \[\]\. Return each token's loss"),
        ("algo", "x.log_probs / x.advantages", "a loss that is not finite"),
        ("algo", "x.ratio * x.advantages", "a loss with no gradient"),
        ("algo", "(x.log_ratio**2).sqrt()", "gradient is not finite"),
        ("algo", "x.reinforce, {'rows': x.advantages.sum(-1)}", "the metric 'rows'"),
        ("algo", "x.logprobs", r"failed. AttributeError.*mine.py, line 2"),
        ("algo", "(", "cannot be imported. SyntaxError"),
        (ADVANTAGE, "x.mean()", "one number for each"),
        (ADVANTAGE, "None", "returned None"),
        (ADVANTAGE, "(x - x.mean()) / x.std()", r"\[nan, .* for the rewards \[1.0, "),
        ("filter", "[spread.std > 0 for spread in x.values()]", "True, which is no group"),
        ("filter", "{name: spread.std > 0 for name, spread in x.items()}", "a dict of other values"),
        ("filter", "(name for name in x if 1 / x[name].std)", "ZeroDivisionError"),
        ("filter", "None", "returned None"),
    ],
)
def test_a_wrong_function_is_refused_before_it_trains(home, key, body, phrase):
    write(home, {"mine.py": f"def f(x):\n    return {body}\n"})
    with pytest.raises(UserError, match=phrase):
        load_own(config(f"{key}=mine.py:f"))


def test_a_wrong_name_or_setting_is_refused(home):
    write(home, {"mine.py": "def loss(x):\n    return x.reinforce\n", "random.py": ""})
    for words, phrase in {
        ("algo=mine:los",): "Did you mean 'loss'",
        ("algo=mine:loss", "algo.args.tau=1"): "unexpected keyword argument 'tau'",
        ("algo=random:random",): "a library is called 'random' too",
    }.items():
        with pytest.raises(UserError, match=phrase):
            load_own(config(*words))
    with pytest.raises(UserError, match="gives it nothing to compare"):
        require_comparison(config(f"{ADVANTAGE}=mine:f", "generator.n_samples_per_prompt=1"))
    assert "algo.args does nothing" in warnings_about(config("algo=tis", "algo.args.tau=1"), frozenset())[0]


def test_only_the_trained_tokens_must_be_finite(home):
    write(home, {"mine.py": "def f(x):\n    return x.log_probs / x.mask, {'share': 1 / x.mask}\n"})
    losses, parts = load_own(config("algo=mine:f")).loss(tokens())
    assert (losses.tolist(), parts["share"].tolist()) == ([[-1, -2], [0, -4]], [[1, 1], [0, 1]])


@pytest.mark.parametrize("init", [{}, {"lab/__init__.py": ""}])
def test_a_packages_loss_is_pickled_with_its_code(home, init):
    source = SAME.replace("import penalties", "from . import penalties")
    write(home, {"lab/same.py": source, "lab/penalties.py": PENALTIES, **init})
    path = list(sys.path)
    own = load_own(config("algo=lab.same:loss", "algo.args.tau=8", "backend=gpu"))
    shutil.rmtree(home / "lab")
    assert ("lab" in sys.modules, sys.path) == (False, path)
    assert cloudpickle.loads(cloudpickle.dumps(own.loss))(tokens())[0].tolist() == [[2, 3], [0, -3]]


def test_a_loss_that_cannot_reach_the_workers_is_refused_for_gpus_only(home):
    source = "import threading\nlock = threading.Lock()\ndef f(x):\n    with lock:\n        return x.reinforce\n"
    write(home, {"mine.py": source})
    assert load_own(config("algo=mine:f")).loss
    with pytest.raises(UserError, match="cannot reach SkyRL's workers"):
        load_own(config("algo=mine:f", "backend=gpu"))


def test_the_gpu_runtime_finds_a_module_that_only_the_users_python_has(home, skyvf, monkeypatch):
    class Replaced(BaseException):
        pass

    def enter(*_):
        raise Replaced

    libraries = home / "venv/site-packages"
    write(libraries, {"mine.py": "import colorsys\ndef f(x):\n    return x.reinforce\n", "colorsys.py": "1 / 0"})
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    monkeypatch.setenv(SEARCH_PATH, "")
    with monkeypatch.context() as users_python, pytest.raises(Replaced):
        users_python.setattr(sys, "path", [*sys.path, str(libraries)])
        users_python.setenv("RAY_ADDRESS", "never-joined")
        users_python.setattr(machine_checks, "check", lambda *_: None)
        users_python.setattr(runtime, "enter", enter)
        skyvf("train", "reverse-words", "backend=gpu", "algo=mine:f")
    assert os.environ[SEARCH_PATH] == str(libraries)
    assert load_own(config("algo=mine:f", "backend=gpu")).loss(tokens())[0].tolist() == [[1, 2], [0, -4]]


@pytest.fixture
def words(home, scenarios, tiny_model):
    write(home, {"code/same.py": SAME, "code/penalties.py": PENALTIES})
    return "train", "scenarios", f"env.data_dir={home}/data", *quick(tiny_model), "trainer.max_training_steps=1"


@pytest.mark.slow
def test_own_functions_give_the_built_in_update_and_a_resume_finds_them(words, skyvf, home, tiny_model, monkeypatch):
    for name, choices in (("own", OWN), ("built-in", BUILT_IN)):
        result = skyvf(*words, f"run_dir={name}", *choices)
        assert result.returncode == 0, result.stderr
    run, last = home / "own", metrics(home / "own")[-1]
    assert (last["filter/num_kept"], last["policy/loss_metrics/one"]) == (2, 1)
    assert last["policy/policy_loss"] == pytest.approx(metrics(home / "built-in")[-1]["policy/policy_loss"], abs=1e-6)
    assert largest_difference(run / "model", home / "built-in/model") < 1e-6
    assert largest_difference(run / "model", tiny_model) > 1e-3

    monkeypatch.chdir(run)
    result = skyvf("train", "--resume", ".", "trainer.max_training_steps=2")
    assert (result.returncode, "has changed" in result.stderr) == (0, False), result.stderr

    (home / "code").rename(home / "moved")
    assert_refused(skyvf("train", "--resume", "."), "code/same.py, which is not there")
    write(home, {"moved/penalties.py": f"{PENALTIES}open({str(home / 'ran')!r}, 'w').close()\n"})
    moved = [word.replace("code/", "../moved/") for word in OWN]
    result = skyvf("train", "--resume", ".", "trainer.max_training_steps=3", *moved)
    assert (result.returncode, "The code of algo.name has changed" in result.stderr) == (0, True), result.stderr
    assert "moved/same.py" in json.loads((run / "run.json").read_text())["settings"]["algo.name"]

    (home / "ran").unlink()
    for command in ("report .", "eval . --tasks 1", "train --resume . --dry-run"):
        assert skyvf(*command.split()).returncode == 0
    assert not (home / "ran").exists()


@pytest.mark.slow
def test_on_skyrls_workers_they_give_the_built_in_update_too(words, skyvf, home, tiny_model):
    """No worker could import the files: their folder is on no path, and is not the working directory."""
    shared = *words, "trainer.algorithm.use_kl_loss=false", "trainer.eval_interval=-1", "trainer.ckpt_interval=-1"
    shared += "trainer.seed=1", "trainer.policy_mini_batch_size=4", *in_float32("policy")
    with quiet_variables() as variables:
        CpuRun(variables, *shared, *OWN, "run_dir=own", gpus=1).wait()
    result = skyvf(*shared, *BUILT_IN, "run_dir=built-in")
    assert result.returncode == 0, result.stderr
    own, built_in = home / "own", home / "built-in"
    assert [row["messages"] for row in episodes(own)] == [row["messages"] for row in episodes(built_in)]
    assert metrics(own)[-1]["policy/loss_metrics/one"] == 1
    for key in ("policy/grad_norm", "policy/policy_loss"):
        assert metrics(own)[-1][key] == pytest.approx(metrics(built_in)[-1][key], rel=1e-3)
    moved = largest_difference(built_in / "model", tiny_model)
    assert largest_difference(own / "model", built_in / "model") < 0.05 * moved
