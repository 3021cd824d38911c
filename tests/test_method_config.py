"""Choosing losses, filters and curricula, in our keys and in those of GRL, RAGEN and ROLL."""

import re

import pytest
import yaml
from support.packages import assert_refused

from skyrl_verifiers.commands.inputs.resume import resumed_settings
from skyrl_verifiers.config import foreign
from skyrl_verifiers.config.keys import flatten, key_types
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("empty_store", "home")

A = "trainer.algorithm."
RAGEN_EXAMPLE = """system.CUDA_VISIBLE_DEVICES="0" trainer.experiment_name=sokoban-grpo algorithm.adv_estimator=grpo
    algorithm.kl_ctrl.kl_coef=0.001 actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_coef=0.001
    actor_rollout_ref.actor.clip_ratio_high=0.2 actor_rollout_ref.rollout.rollout_filter_ratio=1"""


@pytest.fixture
def dry_run(skyvf):
    return lambda arguments: skyvf("train", "--dry-run", "run_dir=run", *arguments.split())


@pytest.fixture
def resolved(dry_run):
    def run(arguments):
        result = dry_run(arguments)
        assert result.returncode == 0, result.stderr
        return flatten(yaml.safe_load(result.stdout))

    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("algo=topr", {f"{A}policy_loss_type": "roll_topr", "trainer.update_epochs_per_batch": 2}),
        ("algo.name=cispo", {f"{A}cispo.cispo_eps_clip_high": 0.1, "algo.anchor": "old"}),
        ("reverse-words algo=tis", {f"{A}policy_loss_type": "roll_tis", "algo.anchor": "rollout"}),
        ("backend=gpu algo=tis trainer.fully_async.enabled=true", {"algo.anchor": "rollout"}),
        ("backend=gpu algo=topr filter=std curriculum=sfl", {"filter.ratio": 0.25, "curriculum.name": "sfl"}),
        ("curriculum=accel_sparse", {"curriculum.name": "accel", "curriculum.num_edits": 1}),
        ("curriculum=plr curriculum.replay_prob=0.8", {"curriculum.replay_prob": 0.8}),
        (
            "--config-name sokoban_grpo algo=gigpo",
            {f"{A}advantage_estimator": "gigpo", f"{A}policy_loss_type": "regular"},
        ),
        (
            "reverse-words algo=turn_grpo",
            {f"{A}advantage_estimator": "turn_grpo", f"{A}policy_loss_type": "rollout_is"},
        ),
        (
            "backend=gpu algo=bilevel_gae model_path=some/model algorithm.high_level_gamma=0.9",
            {"trainer.critic.model.path": "some/model", "advantage.turn_gamma": 0.9},
        ),
        (f"algo=topr {A}advantage_estimator=gigpo", {f"{A}policy_loss_type": "roll_topr"}),
        ("backend=gpu algo=gigpo trainer.fully_async.enabled=true", {f"{A}policy_loss_type": "rollout_is"}),
        ("filter.ratio=0.5", {"filter.name": "std"}),
        ("--config-name sokoban_ppo", {"filter.name": "std", "filter.ratio": 0.25}),
        ("--config-name sokoban_ppo filter=none", {"filter.name": "none", "filter.ratio": 1}),
        ("--config-name sokoban_ppo trainer.train_batch_size=2", {"filter.ratio": 0.5}),
        (
            f"--config-name sokoban_ppo {RAGEN_EXAMPLE}",
            {
                **{f"{A}advantage_estimator": "grpo", f"{A}use_kl_loss": True, f"{A}use_kl_in_reward": False},
                **{f"{A}eps_clip_high": 0.2, "filter.ratio": 1, "trainer.critic.model.path": None},
                **{"trainer.run_name": "sokoban-grpo", "system.CUDA_VISIBLE_DEVICES": "0"},
            },
        ),
        (
            "pg_variant=ppo pg_clip_high=0.28 pg_clip=0.1",
            {"algo.name": "ppo", f"{A}eps_clip_low": 0.1, f"{A}eps_clip_high": 0.28, f"{A}clip_ratio_c": 1.2},
        ),
        ("algo=ppo pg_clip_high=0.28 use_pg_clip_range=false", {f"{A}eps_clip_high": 0.2}),
        ("adv_estimator=reinforce", {f"{A}advantage_estimator": "reinforce++", "advantage.whiten": False}),
        ("whiten_advantages=true adv_estimator=reinforce", {"advantage.whiten": True}),
        ("actor_rollout_ref.actor.entropy_coeff=0.01", {f"{A}use_entropy_loss": True, f"{A}entropy_loss_coef": 0.01}),
        (
            "sokoban sokobanAgent.env_config.num_boxes=2 sokobanAgent.agent_config.max_turns=3 env.args.seed=1",
            {"env.args": {"num_train": 16384, "num_boxes": 2, "max_turns": 3, "seed": 1}},
        ),
        ("sokoban data.train_data=[mine.parquet]", {"env.args": {}}),
        ("sokoban", {"algo.name": "topr", "algo.topr_negative_weight": 0.3, "trainer.update_epochs_per_batch": 1}),
        ("sokoban algo=ppo filter=none", {"trainer.update_epochs_per_batch": 2, "filter.ratio": 1}),
        ("sokoban algo=gigpo", {f"{A}policy_loss_type": "rollout_is", "filter.name": "std", "filter.ratio": 0.5}),
        (f"sokoban {A}policy_loss_type=regular", {f"{A}policy_loss_type": "regular", "algo.name": "none"}),
        (f"sokoban {A}dynamic_sampling.type=filter", {"filter.name": "none", "filter.ratio": 1}),
        (f"sokoban {A}advantage_estimator=gae generator.n_samples_per_prompt=1", {"filter.name": "none"}),
        (f"sokoban {A}advantage_batch_normalize=true", {"algo.name": "none", "algo.topr_negative_weight": 1}),
        ("algo=topr_soft filter=std_half", {"algo.name": "topr", "filter.name": "std", "filter.ratio": 0.5}),
    ],
)
def test_what_a_choice_resolves_to(resolved, arguments, expected):
    config = resolved(arguments)
    assert {key: config[key] for key in expected} == expected


def test_every_translation_leads_to_a_key_of_ours_and_hides_none():
    tables = (foreign.CONVERTED, foreign.IMPLIED)
    targets = {
        key
        for table in tables
        for name, rule in table.items()
        for key in rule({} if name.startswith("sokobanAgent") else 1)
    }
    assert targets | set(foreign.SAME.values()) <= key_types().keys()
    assert not list(filter(foreign.is_foreign, key_types()))


def test_a_saved_config_keeps_its_presets_until_they_are_swapped(dry_run, resolved, home):
    chosen = "reverse-words trainer.run_name=same algo=ppo filter=std curriculum=robust_plr"
    (home / "saved.yaml").write_text(dry_run(chosen).stdout)
    assert resolved("--config saved.yaml") == resolved(chosen)
    for swap in ("algo=cispo filter=none curriculum=plr", "algo=topr filter=top_p curriculum=sfl"):
        assert resolved(f"--config saved.yaml {swap}") == resolved(f"{chosen} {swap}")
    (home / "plain.yaml").write_text(dry_run("any trainer.run_name=same").stdout)
    swap = "algo=ppo filter=std curriculum=robust_plr"
    assert resolved(f"--config plain.yaml {swap}") == resolved(f"any trainer.run_name=same {swap}")
    assert not resolved("--config saved.yaml algo=none")[f"{A}policy_loss_type"].startswith("roll_")
    (home / "roll.yaml").write_text("actor_train:\n  pg_variant: kimi15\nkimi15_tau: 0.3\ncurriculum: sfl\n")
    config = resolved("--config roll.yaml")
    assert (config["algo.name"], config["algo.kimi15_tau"], config["curriculum.name"]) == ("kimi15", 0.3, "sfl")
    (home / "roll.yaml").write_text("whiten_advantages: true\npg_clip_high: 0.28\n")
    config = resolved("--config roll.yaml adv_estimator=reinforce pg_clip=0.1")
    assert [config[key] for key in ("advantage.whiten", f"{A}eps_clip_low", f"{A}eps_clip_high")] == [True, 0.1, 0.28]


def test_an_algo_replaces_a_saved_configs_advantage_and_takes_its_own_away(dry_run, resolved, home):
    for saved, swap in (("none", "gigpo"), ("gigpo", "turn_grpo"), ("gigpo", "none"), ("turn_grpo", "topr")):
        (home / "saved.yaml").write_text(dry_run(f"any trainer.run_name=same algo={saved}").stdout)
        assert resolved(f"--config saved.yaml algo={swap}") == resolved(f"any trainer.run_name=same algo={swap}")


ONE = "generator.n_samples_per_prompt=1"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("algo=trpo", ["no algo 'trpo'", "topr"]),
        ("algo=ppo pg_variant=tis", ["algo=ppo", "algo.name=tis"]),
        (f"algo=topr {A}policy_loss_type=gspo", ["algo=topr", "policy_loss_type=gspo"]),
        (f"algo=topr {A}advantage_batch_normalize=true", ["algo=topr", "advantage.whiten"]),
        ("algo=tis algo.tis_lower_bound=2", ["algo.tis_lower_bound", "algo.tis_upper_bound"]),
        ("backend=gpu algo=tis algo.anchor=old trainer.fully_async.enabled=true", ["algo.anchor", "fully_async"]),
        (ONE, ["grpo", "nothing to compare", "gae or reinforce++"]),
        (f"algo=gigpo {ONE}", ["gigpo", "nothing to compare"]),
        (f"algo=gigpo {A}advantage_estimator=rloo", ["algo=gigpo", "advantage_estimator=rloo"]),
        ("algo=turn_grpo advantage.turn_gamma=2", ["advantage.turn_gamma", "from 0 to 1"]),
        ("algorithm.bi_level_gae=true", ["algo=bilevel_gae"]),
        (f"filter=std {ONE}", ["filter=std", "n_samples_per_prompt"]),
        (f"filter=top_p {A}dynamic_sampling.type=filter", ["filter=top_p", "dynamic_sampling"]),
        ("filter=std filter.ratio=0.1", ["filter.ratio", "train_batch_size"]),
        ("filter=std filter.ratio=25", ["filter.ratio", "up to 1"]),
        (f"curriculum=plr {ONE}", ["curriculum=plr", "n_samples_per_prompt"]),
        ("backend=gpu curriculum=sfl trainer.fully_async.enabled=true", ["curriculum=sfl", "fully_async"]),
        ("curriculum=plr curriculum.buffer_size=2", ["buffer_size", "train_batch_size"]),
        ("curriculum=sfl curriculum.scout_size=4", ["scout_size", "buffer_size"]),
        ("curriculum=robust_plr curriculum.replay_prob=0", ["replay_prob", "train_on_new"]),
        ("curriculum=plr curriculum.score=regrets", ["Did you mean 'regret'"]),
        (f"advantage.normalization=mean {ONE}", ["advantage.normalization", "n_samples_per_prompt"]),
        (f"advantage.normalization=mean {A}advantage_estimator=maxrl", ["advantage.normalization", "maxrl"]),
        ("data.train_batch_size=128", ["counts episodes", "trainer.train_batch_size counts tasks"]),
        ("actor_rollout_ref.actor.ppo_mini_batch_size=32", ["counts episodes", "trainer.policy_mini_batch_size"]),
        ("algorithm.kl_ctrl.kl_coef=0.1 actor_rollout_ref.actor.kl_loss_coef=0.2", ["differ", f"{A}kl_loss_coef"]),
        ("actor_rollout_ref.model.use_liger=true", ["means nothing here"]),
        ("pg_clip=wide", ["pg_clip cannot be 'wide'"]),
    ],
)
def test_what_cannot_work_is_refused_by_name(dry_run, arguments, named):
    assert_refused(dry_run(arguments), *named)


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("algo=topr trainer.update_epochs_per_batch=1", "one update a batch"),
        ("--config-name sokoban_ppo algo=topr ppo_epochs=1", "one update a batch"),
        ("algo=topr algo.kimi15_tau=1", "algo.kimi15_tau does nothing with algo=topr"),
        ("curriculum.replay_prob=0.8", "does nothing with curriculum=random"),
        ("dual_clip_loss=true", "does nothing with algo=none"),
        ("algo=ppo cispo_epsilon_low=0.3", "It is for algo=cispo"),
        ("advantage.turn_gamma=0.5", "It is for algo=turn_grpo"),
        ("algo=turn_grpo advantage.state_weight=2", "It is for algo=gigpo"),
        (f"algo=gigpo {A}gamma=0.9", "discounts by advantage.turn_gamma"),
        ("filter=std_rev", "filter.include_zero=false"),
        ("advantage.normalization=mean", "undoes most of"),
    ],
)
def test_a_choice_that_cannot_matter_gets_a_warning(dry_run, arguments, warning):
    assert warning in " ".join(dry_run(arguments).stderr.split())
    assert "arning" not in dry_run("algo=topr filter=std curriculum=robust_plr").stderr


def test_a_recipes_number_of_tasks_gives_way_to_prepared_ones(resolved, tmp_path):
    arguments = f"sokoban env.data_dir={tmp_path}"
    assert resolved(arguments)["env.args"] == {"num_train": 16384}
    (tmp_path / "train.parquet").touch()
    assert resolved(arguments)["env.args"] == {}


def test_prepared_tasks_keep_their_rules_unless_a_recipe_is_named(resolved, tmp_path):
    arguments = f"wordle env.data_dir={tmp_path}"
    assert resolved(arguments)["env.args"]["word_length"] == 4
    (tmp_path / "train.parquet").touch()
    assert resolved(arguments)["env.args"] == {}
    assert resolved(f"--config-name wordle_cpu {arguments}")["env.args"]["word_length"] == 4


@pytest.mark.parametrize("game", ["sokoban", "wordle"])
def test_a_recipe_that_gives_way_says_how_to_get_its_own_tasks(dry_run, resolved, tmp_path, game):
    arguments = f"{game} env.data_dir={tmp_path}"
    own = resolved(arguments)["env.args"]
    (tmp_path / "train.parquet").touch()
    advice = " ".join(re.findall(r"env\.args\.\S+", dry_run(arguments).stderr))
    assert resolved(f"{arguments} {advice}")["env.args"] == own
    assert "has tasks" not in dry_run(f"{arguments} {advice}").stderr


@pytest.mark.parametrize("game", ["wordle", "guess-number"])
def test_a_recipes_estimator_outlasts_a_choice_of_loss_and_yields_to_another_estimator(resolved, game):
    key = f"{A}advantage_estimator"
    for loss in f"{A}policy_loss_type=regular", f"{A}advantage_batch_normalize=true", "algo=topr":
        assert resolved(f"{game} {loss}")[key] == "turn_grpo"
    assert resolved(f"{game} {key}=gae")[key] == "gae"
    assert resolved(f"{game} algo=gigpo")[key] == "gigpo"


@pytest.mark.parametrize("game", ["sokoban", "wordle"])
def test_the_default_recipe_of_a_game_gets_no_warning(dry_run, game):
    assert "arning" not in dry_run(game).stderr


@pytest.mark.parametrize(
    ("preset", "plain"),
    [
        ("curriculum=accel_sparse", "curriculum=accel"),
        ("algo=topr_soft", "algo=topr"),
        ("filter=std_half", "filter=std"),
    ],
)
def test_a_run_resumes_with_its_own_preset_and_not_with_other_settings_of_its_method(tmp_path, preset, plain):
    def resumed(first):
        settings = compose_settings("reverse-words", None, None, [], [first, f"run_dir={tmp_path}"])
        start = {"settings": settings.values, "chosen": settings.chosen}
        return resumed_settings(RunFolder(tmp_path), start, [preset], []).values, settings.values

    after, before = resumed(preset)
    assert after == before
    with pytest.raises(UserError, match="cannot switch"):
        resumed(plain)
