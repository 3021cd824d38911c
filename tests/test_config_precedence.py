"""A value that the user wrote beats a derived one."""

from types import SimpleNamespace

import pytest

from skyrl_verifiers.commands.inputs.resume import stored_settings
from skyrl_verifiers.config.resolve import as_yaml, resolve, warnings_about
from skyrl_verifiers.config.settings import FOLLOWERS, Settings, compose_settings
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs

BATCH, MINI = "trainer.train_batch_size", "trainer.policy_mini_batch_size"


@pytest.fixture
def composed(home):
    def compose(text, *overrides):
        (home / "config.yaml").write_text(text)
        return compose_settings("reverse-words", None, "config.yaml", [], list(overrides))

    return compose


@pytest.mark.parametrize("text", [f"{MINI}: 16", f"{MINI}: 16\n{BATCH}: 16"])
def test_a_files_mini_batch_stays_when_the_command_line_sets_the_batch(composed, text):
    trainer = resolve(composed(text, f"{BATCH}=64")).trainer
    assert (trainer.train_batch_size, trainer.policy_mini_batch_size) == (64, 16)


@pytest.mark.parametrize(("key", "lead"), FOLLOWERS.items())
def test_only_a_value_that_the_user_did_not_write_follows(key, lead):
    preset = Settings({key: 1, lead: 1}, frozenset())
    assert preset.updated({lead: 2}).values[key] == 2
    assert preset.updated({key: 1}).updated({lead: 2}).values[key] == 1
    assert preset.updated({key: 1}).updated({lead: 2}, chosen=False).values[key] == 1


def test_a_saved_config_knows_which_of_its_values_the_user_wrote(composed):
    first = composed("", f"{BATCH}=16", f"{MINI}=16")
    second = composed(first.heading() + as_yaml(resolve(first)))
    trainer = resolve(composed(second.heading() + as_yaml(resolve(second)), f"{BATCH}=64")).trainer
    assert (trainer.policy_mini_batch_size, trainer.critic_mini_batch_size) == (16, 64)


def test_a_printed_config_says_so_too(skyvf, composed):
    printed = skyvf("train", "reverse-words", "--dry-run", f"{BATCH}=16", f"{MINI}=16").stdout
    assert resolve(composed(printed, f"{BATCH}=64")).trainer.policy_mini_batch_size == 16


def test_a_path_inside_the_run_folder_stays_as_written(composed, home):
    settings = composed(f"run_dir: {home}/run\ntrainer.ckpt_path: {home}/run/mine")
    for folder in ("run", "other"):  # A run sets run_dir again as it starts.
        assert resolve(settings.updated({"run_dir": f"{home}/{folder}"})).trainer.ckpt_path == f"{home}/run/mine"


def test_a_value_that_equals_a_presets_stays_when_the_preset_is_swapped(composed):
    settings = composed("curriculum: {name: robust_plr, replay_prob: 0.8}", "curriculum=plr")
    assert settings.values["curriculum.replay_prob"] == 0.8


def test_a_runs_own_renderer_is_chosen_again_and_one_that_the_user_wrote_stays(composed):
    pinned = composed("").updated({"rollout.renderer": "plain"}, chosen=False)
    saved = pinned.heading() + as_yaml(resolve(pinned))
    assert resolve(composed(saved)).rollout.renderer == "auto"
    assert resolve(composed(saved.replace("renderer: plain", "renderer: qwen3"))).rollout.renderer == "qwen3"
    written = composed("", "rollout.renderer=plain")
    assert resolve(composed(written.heading() + as_yaml(resolve(written)))).rollout.renderer == "plain"


def test_a_resumed_run_still_knows_what_the_user_wrote(composed, home):
    first = composed("", f"{BATCH}=16", f"{MINI}=16")
    settings = composed(first.heading() + as_yaml(resolve(first)))
    start = RunInputs(
        "id", settings, None, None, SimpleNamespace(record=dict, one_of_each_environment=list), {}
    ).record()
    assert stored_settings(RunFolder(home), start).updated({BATCH: 64}).values[MINI] == 16


def test_a_written_limit_on_tokens_stays_when_rows_are_set_later(composed):
    rows = "trainer.micro_forward_batch_size_per_gpu=16"
    settings = composed("trainer.max_tokens_per_microbatch: 2048", "backend=gpu", rows)
    assert resolve(settings).trainer.max_tokens_per_microbatch == 2048
    assert "To count rows" in " ".join(warnings_about(resolve(settings), settings.chosen))
