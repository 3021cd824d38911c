import pytest
import yaml
from support.packages import assert_refused, contents

from skyrl_verifiers.config.keys import flatten

pytestmark = pytest.mark.usefixtures("empty_store", "home")


@pytest.fixture
def resolved(skyvf):
    def run(*arguments):
        result = skyvf("train", "--dry-run", "run_dir=run", *arguments)
        assert result.returncode == 0, result.stderr
        return flatten(yaml.safe_load(result.stdout))

    return run


def test_a_dry_run_installs_and_reads_nothing_and_says_which_backend(skyvf, tmp_path, home):
    result = skyvf("train", "./not_there", "--dry-run", "trainer.policy.model.path=no/such-model", "backend=auto")
    config = yaml.safe_load(result.stdout)
    assert (config["backend"], config["data"]["train_data"]) == ("local", [f"{home}/data/not-there/train.parquet"])
    assert "Backend: local" in result.stderr
    assert contents(tmp_path) == {home: False}


def test_layers_stack_in_order(resolved, home):
    (home / "mine.yaml").write_text("trainer:\n  eval_interval: 3\n  seed: 5\n")
    keys = ("trainer.policy.optimizer_config.lr", "trainer.eval_interval", "trainer.seed")
    assert [resolved("some-env")[key] for key in keys] == [1e-5, 25, 42]
    assert [resolved("reverse-words")[key] for key in keys] == [6e-5, 18, 42]
    assert [resolved("trainer.seed=6", "--config", "mine.yaml", "reverse-words")[key] for key in keys] == [6e-5, 3, 6]
    assert resolved("--config-name", "reverse_words_cpu") == resolved("reverse-words")
    (home / "child.yaml").write_text("defaults: [reverse_words, _self_]\ntrainer.seed: ${trainer.eval_interval}\n")
    assert [resolved("--config", "child.yaml")[key] for key in keys] == [4e-5, 15, 15]


def test_the_printed_config_can_be_given_back_with_another_run_folder(skyvf, resolved, home):
    (home / "saved.yaml").write_text(skyvf("train", "reverse-words", "--dry-run", "trainer.run_name=same").stdout)
    assert resolved("--config", "saved.yaml") == resolved("reverse-words", "trainer.run_name=same")
    changes = [
        "trainer.policy.model.path=other",
        "generator.sampling_params.max_generate_length=9",
        "trainer.train_batch_size=3",
    ]
    direct = resolved("--config-name", "reverse_words_cpu", "trainer.run_name=same", *changes)
    assert resolved("--config", "saved.yaml", *changes) == direct


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("trainer.train_batch_size=3", {"trainer.policy_mini_batch_size": 3, "trainer.critic_mini_batch_size": 3}),
        ("trainer.policy_mini_batch_size=32", {"trainer.train_batch_size": 32}),
        ("trainer.epochs=2", {"trainer.max_training_steps": None}),
        (
            "generator.sampling_params.max_generate_length=77 generator.eval_sampling_params.top_k=5",
            {"generator.eval_sampling_params.max_generate_length": 77, "generator.eval_sampling_params.temperature": 0},
        ),
        (
            "generator.sampling_params.temperature=0.7",
            {
                "trainer.algorithm.temperature": 0.7,
                "generator.inference_engine.engine_init_kwargs": {"logprobs_mode": "processed_logprobs"},
            },
        ),
        ("generator.sampling_params.stop=[</answer>]", {"generator.eval_sampling_params.stop": ["</answer>"]}),
        (
            "trainer.policy.model.path=other trainer.algorithm.advantage_estimator=gae",
            {"trainer.ref.model.path": "other", "trainer.critic.model.path": "other"},
        ),
        ("generator.max_input_length=100", {"trainer.max_prompt_length": 100}),
        ("trainer.max_prompt_length=50 generator.max_input_length=900", {"generator.max_input_length": 900}),
        ("env.args.num_words=4 +env.args.deep.x=[1]", {"env.args": {"num_words": 4, "deep": {"x": [1]}}}),
        (
            "trainer.logger=[console,wandb] trainer.run_name=2024",
            {"trainer.logger": ["console", "wandb"], "trainer.run_name": "2024"},
        ),
        ("", {"generator.zero_reward_on_non_stop": False, "generator.apply_overlong_filtering": False}),
        (
            "zero_truncated_completions=true generator.mask_truncated_completions=True",
            {"generator.zero_reward_on_non_stop": True, "generator.apply_overlong_filtering": True},
        ),
    ],
)
def test_values_follow_what_the_user_sets(resolved, overrides, expected):
    config = resolved("reverse-words", *overrides.split())
    assert {key: config[key] for key in expected} == expected


def test_a_presets_micro_batch_shrinks_to_divide_a_small_batch():
    from skyrl_verifiers.config.resolve import resolve
    from skyrl_verifiers.config.settings import Settings

    preset = Settings({"trainer.micro_train_batch_size_per_gpu": 32, "trainer.resume_mode": "none"}, frozenset())
    cfg = resolve(preset.updated({"trainer.train_batch_size": 10, "generator.n_samples_per_prompt": 5}))
    assert cfg.trainer.micro_train_batch_size_per_gpu == 25


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("trainer.trian_batch_size=4", "'trainer.trian_batch_size'. Did you mean 'trainer.train_batch_size'"),
        ("trainer.n_samples_per_prompt=4", "Did you mean 'generator.n_samples_per_prompt'"),
        ("trainer.policy.modle.path=x", "Did you mean 'trainer.policy.model.path'"),
        ("trainer.policy=x", "is a section"),
        ("trainer.epochs=many", "trainer.epochs cannot be 'many'"),
        ("trainer.epochs=true", "trainer.epochs cannot be true"),
        ("trainer.train_batch_size=0", "Give a positive number"),
        ("trainer.tags=[a", "The value of trainer.tags cannot be read"),
        ("trainer.seed=${nowhere}", "trainer.seed cannot be worked out"),
        ("trainer.train_batch_size=4 trainer.policy_mini_batch_size=8", "policy_mini_batch_size"),
        ("trainer.algorithm.policy_loss_type=nope", "invalid policy_loss_type"),
        ("trainer.logger=wandbb", "Did you mean 'wandb'"),
        ("trainer.resume_mode=latest", "--resume"),
        ("generator.sampling_params.top_p=2", "top_p must be"),
        (
            "trainer.algorithm.loss_reduction=token_mean_legacy trainer.micro_train_batch_size_per_gpu=2",
            "Use token_mean",
        ),
        ("rollout.max_turns=0", "rollout.max_turns is 0"),
        ("backend=tpu", "Choose from: gpu, local"),
        ("--config-name reverse_word", "Did you mean 'reverse_words'"),
        ("--config missing.yaml", "Cannot read"),
        ("--config broken.yaml", "broken.yaml, line 3"),
        ("--resume nowhere", "is not a run folder"),
    ],
)
def test_wrong_config_is_refused_by_name(skyvf, home, arguments, phrase):
    (home / "broken.yaml").write_text("trainer:\n  seed: 1\n epochs: 2\n")
    assert_refused(skyvf("train", *arguments.split()), phrase)
    assert [path.name for path in home.iterdir()] == ["broken.yaml"]
