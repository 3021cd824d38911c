"""The games from end to end: exported, played through the generator, and trained on with their recipes."""

import json

import pyarrow.parquet as pq
import pytest
import yaml
from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.base import BatchMetadata, TrajectoryID
from sokoban.config import SokobanConfig
from sokoban.taskset import SokobanTaskset
from support.engine import ScriptedEngine, sampled_tokens, trained_tokens
from support.games import answer, board_in, shortest_solution, symmetries
from support.packages import assert_refused
from support.runs import metrics, quick

from skyrl_verifiers import VerifiersGenerator
from skyrl_verifiers.cli.main import main
from skyrl_verifiers.config.keys import flatten
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.extras import extras_of
from skyrl_verifiers.rollout.rows import place_rewards
from skyrl_verifiers.types import Task, Turn, TurnReward


def prepared(folder, name, num_train, num_eval):
    sizes = ["--num-train", str(num_train), "--num-eval", str(num_eval)]
    assert main(["prepare", name, "--output-dir", str(folder), *sizes]) == 0
    return [pq.read_table(file).to_pylist() for file in sorted(folder.glob("*.parquet"))]


@pytest.fixture(scope="module")
def boards(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("sokoban"), "sokoban", 1500, 256)


async def play(tokenizer, attempts):
    """`attempts` maps a session, `<uid>_<repetition>`, to a row and the replies to give."""
    engine, rows = ScriptedEngine(tokenizer, 4096), [row for row, _ in attempts.values()]
    engine.play({session: replies for session, (_, replies) in attempts.items()})
    batch = {
        "prompts": [row["prompt"] for row in rows],
        "env_classes": [row["env_class"] for row in rows],
        "env_extras": rows,
        "sampling_params": None,
        "trajectory_ids": [TrajectoryID(name.split("_")[0], int(name.split("_")[1])) for name in attempts],
        "batch_metadata": BatchMetadata(1, "train"),
    }
    async with engine.client() as client:
        generator = VerifiersGenerator(GeneratorConfig(max_input_length=4000), client, tokenizer, "base")
        try:
            output = await generator.generate(batch)
        finally:
            await generator.aclose()
    assert trained_tokens(output) == sampled_tokens(engine.calls)
    assert not any(engine.scripts.values())
    return output


@pytest.mark.slow
def test_exported_splits_are_disjoint_and_the_same_in_any_process(boards):
    train, validation = ([tuple(board_in(row["prompt"][-1]["content"])) for row in rows] for rows in boards)
    assert (len(set(train)), len(set(validation))) == (1500, 256)
    assert not set(train) & {image for rows in validation for image in symmetries(rows)}
    assert [tuple(board_in(task.data.prompt)) for task in SokobanTaskset(SokobanConfig()).take(1500)] == train


async def test_an_independent_solver_earns_11_less_a_tenth_a_move_on_every_board(boards, tokenizer):
    rows = boards[1]
    solutions = [shortest_solution(board_in(row["prompt"][-1]["content"])) for row in rows]
    attempts = {
        f"{index}_0": (row, [answer(*moves[start : start + 5]) for start in range(0, len(moves), 5)])
        for index, (row, moves) in enumerate(zip(rows, solutions, strict=True))
    }
    output = await play(tokenizer, attempts)
    assert output["rewards"] == pytest.approx([11 - 0.1 * len(moves) for moves in solutions])
    assert output["rollout_metrics"]["environment/success/mean"] == 1
    for moves, placed, response, mask in zip(
        solutions, output["turn_rewards"], output["response_ids"], output["loss_masks"], strict=True
    ):
        expected = [11 - 0.1 * len(moves)] if len(moves) <= 5 else [-0.5, 11.5 - 0.1 * len(moves)]
        assert [reward for _, reward in placed] == pytest.approx(expected)
        ends = [place for place, token in enumerate(response) if mask[place] and token == tokenizer.eos_token_id]
        assert [place for place, _ in placed] == ends


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sokoban", "wordle", "frozen-lake"])
async def test_a_baseline_scores_what_its_replies_score_when_the_policy_gives_them(name, boards, tokenizer, tmp_path):
    rows = boards[0][:6] if name == "sokoban" else prepared(tmp_path, name, 6, 0)[0]
    tasks = [Task(**row["verifiers"]) for row in rows]
    with extras_of(tasks[0], Reporter()) as extras:
        assert (extras.baselines, extras.can_mutate) == (["random", "fixed", "oracle"], name == "sokoban")
        episodes = [[extras.play(baseline, task) for baseline in ("random", "oracle")] for task in tasks]
        assert extras.play("random", tasks[0]) == episodes[0][0] != extras.play("random", tasks[0], seed=1)
    attempts = {
        f"{index}_{number}": (row, [message["content"] for message in episode.messages[2::2]])
        for index, row in enumerate(rows)
        for number, episode in enumerate(episodes[index])
    }
    attempts |= {f"junk_{number}": (rows[0], []) for number in range(2)}
    output = await play(tokenizer, attempts)
    flat = [episode for pair in episodes for episode in pair]
    assert output["rewards"][:12] == [episode.reward for episode in flat]
    assert output["rewards"][-1] == {"sokoban": -1.5, "wordle": -0.6, "frozen-lake": -0.5}[name]
    for episode, prompt, response in zip(flat, output["prompt_token_ids"], output["response_ids"], strict=False):
        assert tokenizer.decode(prompt + response) + "\n" == tokenizer.apply_chat_template(
            episode.messages, tokenize=False
        )
    logged = output["rollout_metrics"]
    for metric in ("success", "num_actions", "action_is_valid", "action_is_effective"):
        total = sum(episode.metrics[metric] for episode in flat)
        assert logged[f"environment/{metric}/mean"] == pytest.approx(total / 14)
    passed = sum(any(episode.metrics["success"] for episode in pair) for pair in episodes)
    assert logged["environment/success/pass_at_2/mean"] == pytest.approx(passed / 7)


async def test_a_mutant_is_a_task_like_any_other(boards, tokenizer):
    row = boards[0][0]
    task = Task(**row["verifiers"])
    with extras_of(task, Reporter()) as extras:
        mutant = extras.mutate(task, seed=0)
        assert extras.mutate(task, seed=0) == mutant
    assert mutant.task.task_id != task.task_id
    moves = shortest_solution(board_in(mutant.prompt[-1]["content"]))
    assert json.loads(mutant.task.payload)["solution_length"] == len(moves)
    replies = [answer(*moves[start : start + 5]) for start in range(0, len(moves), 5)]
    output = await play(tokenizer, {"a_0": (row | {"verifiers": vars(mutant.task)}, replies)})
    assert output["rewards"] == pytest.approx([11 - 0.1 * len(moves)])


def test_turn_rewards_follow_their_turns_into_forks_and_past_empty_replies():
    calls = [([1], [2]), ([1, 2, 3], []), ([1, 2, 3, 4], [5, 6]), ([1], [2])]
    turns = [Turn.of(prompt, ids, [0.0] * len(ids), "stop") for prompt, ids in calls]
    placed = place_rewards(turns, [1, 2, 4, 8])
    assert placed == [TurnReward(0, 0, 1), TurnReward(0, 4, 6), TurnReward(1, 0, 8)]


def test_three_boxes_in_a_small_room_are_refused_by_name(skyvf, home):
    result = skyvf("prepare", "sokoban", "--env-args", '{"dim_room": [4, 4], "num_boxes": 3}')
    assert_refused(result, "4x4", "dim_room", "num_boxes")
    assert not list(home.iterdir())


@pytest.fixture
def resolved(skyvf, home):
    def resolve(*arguments):
        result = skyvf("train", "--dry-run", "run_dir=run", *arguments)
        assert result.returncode == 0, result.stderr
        return flatten(yaml.safe_load(result.stdout))

    return resolve


@pytest.mark.parametrize("name", ["sokoban", "wordle", "frozen-lake", "guess-number"])
def test_a_game_trains_a_tiny_model_unless_another_is_named(resolved, name):
    keys = ("env.id", "trainer.policy.model.path", "warm_start.steps", "trainer.policy.optimizer_config.lr")
    own, named = resolved(name, "backend=local"), resolved(name, "trainer.policy.model.path=some/model")
    assert own == resolved("--config-name", f"{name}_cpu", "backend=local")
    assert [own[key] for key in keys[:2]] == [name, "scratch"]
    assert [named[key] for key in keys] == [name, "some/model", 0, 1e-6]


@pytest.mark.parametrize("backend", ["local", "gpu"])
def test_sokoban_ppo_is_the_run_of_grl(resolved, backend):
    config = resolved("--config-name", "sokoban_ppo", f"backend={backend}")
    algorithm = {"advantage_estimator": "gae", "eps_clip_low": 0.2, "eps_clip_high": 0.28, "kl_loss_coef": 0.001}
    algorithm |= {"use_kl_in_reward": True, "use_kl_loss": False, "kl_estimator_type": "k1", "value_clip": 0.5}
    assert {key: config[f"trainer.algorithm.{key}"] for key in algorithm} == algorithm
    assert {config[f"trainer.{role}.model.path"] for role in ("policy", "critic", "ref")} == {"Qwen/Qwen2.5-0.5B"}
    assert [config[f"trainer.{role}.optimizer_config.lr"] for role in ("policy", "critic")] == [1e-6, 1e-5]
    tasks = [config[f"trainer.{kind}_batch_size"] for kind in ("train", "policy_mini", "critic_mini")]
    assert [count * config["generator.n_samples_per_prompt"] for count in tasks] == [128, 32, 32]
    assert (config["backend"], config["generator.eval_sampling_params.temperature"]) == (backend, 0)


@pytest.mark.slow
def test_sokoban_ppo_trains_a_policy_and_a_critic_from_a_warm_start(skyvf, home):
    small = ["env.args={num_train: 40, num_eval: 4}", "trainer.train_batch_size=4", "generator.n_samples_per_prompt=2"]
    small += ["trainer.max_training_steps=2", "generator.sampling_params.max_generate_length=10", "backend=local"]
    model = ["trainer.policy.model.path=scratch", "scratch.num_layers=1", "warm_start={steps: 60, lr: 0.01}"]
    result = skyvf("train", "--config-name", "sokoban_ppo", "run_dir=run", *small, *model)
    assert result.returncode == 0, result.stderr
    first, *steps = metrics(home / "run")
    assert first["eval/all/environment/action_is_valid/mean"] > 0.5  # A new model's replies are noise.
    assert [row["step"] for row in steps] == [1, 2]
    for row in steps:
        assert row["policy/grad_norm"] > 0 < row["critic/grad_norm"]
        assert row["policy/rollout_train_logprobs_abs_diff_max"] < 1e-3
    # The reference is the warmed model, and the policy leaves it with the first update.
    assert steps[0]["loss/avg_kl_max"] < 1e-4
    config = flatten(yaml.safe_load((home / "run/config.yaml").read_text()))
    assert {config[f"trainer.{role}.model.path"] for role in ("policy", "critic", "ref")} == {f"{home}/run/warm_start"}

    # A resumed run starts from its checkpoint, even in another place, and is not warmed again.
    (home / "run").rename(home / "moved")
    result = skyvf("train", "--resume", "moved", "trainer.max_training_steps=3")
    assert result.returncode == 0, result.stderr
    assert "Warm start" not in result.stderr
    assert [row["step"] for row in metrics(home / "moved")] == [0, 1, 2, 3]


@pytest.mark.slow
def test_an_edited_level_file_is_exported_again(skyvf, home, tiny_model):
    two = "#####\n#@$.#\n#####\n\n######\n#@$ .#\n######\n\n"
    (home / "mine.xsb").write_text(two)
    assert skyvf("prepare", "sokoban", "--env-args", '{"levels": "mine.xsb"}').returncode == 0
    (home / "mine.xsb").write_text(f"{two}#######\n#@$  .#\n#######\n")
    result = skyvf("train", "sokoban", *quick(tiny_model))
    assert_refused(result, "too few for a batch")
    assert "mine.xsb has changed" in result.stderr
