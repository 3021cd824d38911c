"""On-policy distillation: its settings, its teachers, and what a run learns from one."""

import asyncio
import json
import math
import pickle
import re

import pytest
import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.config import RefConfig
from skyrl.train.opd import TEACHER_LOGPROBS_KEY, TeacherConfig
from support import listeners
from support.gpus import CpuRun, in_float32, quiet_variables
from support.packages import assert_refused
from support.runs import episodes, metrics
from support.teachers import SPECIAL, byte_model, teacher_server, token_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

from skyrl_verifiers.backends.local.network import Compute, load_language_model
from skyrl_verifiers.backends.local.teacher import LocalTeacher
from skyrl_verifiers.commands.check.evidence import ERROR, NEVER_SUCCEEDS, WARNING, Finding
from skyrl_verifiers.commands.check.teacher import before_the_teachers_chats, given_the_teacher
from skyrl_verifiers.commands.inputs.teacher import check_teacher
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.resolve import require_comparison, resolve, warnings_about
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import RunError, UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.teacher_kl import HELD_OUT_KL, HELD_OUT_KL_ERROR, kl_change, token_mean
from skyrl_verifiers.trainer.teacher import Teacher, add_teacher_term
from skyrl_verifiers.trainer.teacher_server import served_teacher

pytestmark = pytest.mark.usefixtures("home")

A, T = "trainer.algorithm.", "trainer.teacher."
REWARDED = f"{A}opd.use_task_reward=true"
NUM_IDS = 258


class Warnings(Reporter):
    def __init__(self):
        self.seen = []

    def warn(self, text):
        self.seen.append(text)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("student"), seed=0)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its embedding is padded to another size than the student's."""
    return byte_model(tmp_path_factory.mktemp("teacher"), seed=1, padding=6, spread=0.3, habit=1.0)


def config(arguments, recipe=None):
    return resolve(compose_settings("some-env", recipe, None, [], arguments.split()))


def test_naming_a_teacher_is_enough_and_presets_for_a_reward_give_way():
    cfg = config(f"{T}model=big generator.n_samples_per_prompt=1", "sokoban_ppo")
    algorithm = cfg.trainer.algorithm
    assert (algorithm.advantage_estimator, cfg.trainer.critic.model.path) == ("grpo", None)
    assert not (algorithm.use_kl_in_reward or algorithm.use_kl_loss or cfg.filter.active)
    require_comparison(cfg)
    assert config(f"{T}model=big", "sokoban_cpu").generator.sampling_params.temperature == 1
    assert config(f"{T}model=big {T}server_url=http://localhost:8000").trainer.teacher.backend == "vllm"
    assert config(f"backend=gpu {T}model=big {A}use_kl_loss=true").trainer.algorithm.use_kl_loss

    rewarded = config(f"{T}model=big {REWARDED} generator.sampling_params.temperature=0.5", "sokoban_ppo")
    assert rewarded.trainer.algorithm.advantage_estimator == "gae"
    warnings = " ".join(warnings_about(rewarded, frozenset()))
    assert "read at temperature 1" in warnings
    assert "do not learn from the teacher either" in warnings
    with pytest.raises(UserError, match="nothing to compare"):
        require_comparison(config(f"{T}model=big {REWARDED} generator.n_samples_per_prompt=1"))


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (f"{T}model='' {A}opd.kl_coef=2", "do nothing without a teacher"),
        (f"{T}model='' {T}server_url=http://localhost:8000", "do nothing without a teacher"),
        (f"{A}opd.kl_coef=0", "nothing is trained"),
        (f"{A}opd.kl_coef=-1", "kl_coef must be >= 0"),
        ("filter=std", "chooses groups by a reward"),
        ("filter=mine.py:keep", "chooses groups by a reward"),
        (f"{A}advantage_estimator=mine.py:centre", "rewards that are all 0"),
        (f"{A}use_kl_in_reward=true", "would be the whole reward"),
        (f"{A}advantage_estimator=gae", "needs a task reward"),
        ("algo=bilevel_gae", "its critic's errors"),
        (f"{REWARDED} {A}zero_variance_filter=true", "zero_variance_filter must be False"),
        (f"{REWARDED} {A}dynamic_sampling.type=filter", "dynamic_sampling is not supported"),
        (f"{REWARDED} {A}advantage_batch_normalize=true", "advantage_batch_normalize must be False"),
        (f"{T}server_url=http://localhost:8000/v1", "drop the trailing /v1"),
        (f"{T}server_url=localhost:8000", "is not a URL"),
        (f"{T}server_url=http://me:not-a-real-password@localhost:8000", "holds a key or a password"),
        (f"{T}server_url=http://localhost:8000 {T}backend=skyrl", "server_url is for backend='vllm'"),
        (f"{T}inference_engine.engine_init_kwargs.api_key=not-a-real-key", "holds a key"),
        (f"backend=gpu {T}inference_engine.engine_init_kwargs.tensor_parallel_size=2", "would not reserve the GPUs"),
    ],
)
def test_settings_that_would_not_distil_are_refused(arguments, phrase):
    with pytest.raises(UserError, match=re.escape(phrase)):
        config(f"{T}model=big {arguments}")


@pytest.mark.parametrize("code", ["no_signal", NEVER_SUCCEEDS])
def test_check_does_not_fail_a_weak_model_that_has_a_teacher(code):
    def severities(judge, arguments):
        return [one.severity for one in judge([Finding(ERROR, code, "")], config(arguments))]

    alone = "generator.n_samples_per_prompt=1"
    assert severities(given_the_teacher, "") == [ERROR]
    assert severities(given_the_teacher, f"{T}model=big") == []
    assert severities(given_the_teacher, f"{T}model=big {REWARDED}") == [WARNING]
    assert severities(given_the_teacher, f"{T}model=big {REWARDED} {alone}") == [ERROR]
    assert severities(given_the_teacher, f"{T}model=big {REWARDED} {alone} {A}advantage_estimator=gae") == [WARNING]
    assert severities(before_the_teachers_chats, "") == [WARNING]
    assert severities(before_the_teachers_chats, alone) == [ERROR]


def test_a_teacher_that_the_run_starts_claims_its_own_gpus():
    def claimed(arguments):
        return {claim.holder: claim.gpus for claim in placement.claims(placement.reading(config(arguments)))}

    engines = f"{T}inference_engine.num_engines=2 {T}inference_engine.tensor_parallel_size=2"
    assert claimed(f"backend=gpu {T}model=big {engines}") == claimed("backend=gpu") | {"the teacher": 4}
    assert claimed(f"backend=gpu {T}model=big {T}server_url=http://localhost:8000") == claimed("backend=gpu")


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(
    "special", [SPECIAL, SPECIAL[::-1], ("<|begin|>", SPECIAL[1]), (*SPECIAL, "<think>"), SPECIAL[1:]], ids="".join
)
def test_only_a_teacher_with_the_students_ids_is_accepted(student, tmp_path, special, served):
    folder, reporter = byte_model(tmp_path / "teacher", 1, special, padding=6), Warnings()
    with teacher_server(folder) as server:
        cfg = config(f"{T}model=served {T}server_url={server.url}" if served else f"{T}model={folder}")
        if special == SPECIAL:
            check_teacher(cfg, AutoTokenizer.from_pretrained(student), reporter)
        else:
            with pytest.raises(UserError, match=r"other token ids than the student: .*<"):
                check_teacher(cfg, AutoTokenizer.from_pretrained(student), reporter)
    assert reporter.seen == []


def test_a_server_that_is_down_or_lacks_the_model_is_refused_and_one_that_hides_its_ids_is_warned_of(student):
    tokenizer, reporter = AutoTokenizer.from_pretrained(student), Warnings()
    with teacher_server(student, routes=("/v1/models",)) as server:
        with pytest.raises(UserError, match="to one of: served"):
            check_teacher(config(f"{T}model=other {T}server_url={server.url}"), tokenizer, reporter)
        check_teacher(cfg := config(f"{T}model=served {T}server_url={server.url}"), tokenizer, reporter)
    assert "token ids are not checked" in reporter.seen[0]
    with pytest.raises(UserError, match="Start it"):
        check_teacher(cfg, tokenizer, reporter)


def read(client, longest, rows, reporter=None):
    """The teacher's logprobs of rows, each given as its prompt, its response and its mask."""
    keys = ("prompt_token_ids", "response_ids", "loss_masks")
    output = dict(zip(keys, zip(*rows, strict=True), strict=True)) | {"rollout_logprobs": [row[2] for row in rows]}

    async def annotate():
        try:
            await Teacher(client, longest, NUM_IDS, reporter or Reporter()).annotate(output)
        finally:
            await client.aclose()

    asyncio.run(annotate())
    return output[TEACHER_LOGPROBS_KEY]


def local_teacher(folder):
    return LocalTeacher(load_language_model(RefConfig(), Compute(torch.device("cpu"), False, 1024), folder), 2)


def test_both_kinds_of_teacher_read_as_much_of_a_row_as_they_can_and_exactly(tmp_path):
    folder = byte_model(tmp_path / "teacher", 1, window=9, spread=0.3)
    rows = [
        ([1, 2, 3], [4, 5, 6], [1, 0, 1]),
        ([1, 2, 3], [4, 7, 8, 9, 10, 11, 12], [1] * 7),  # Over the window.
        ([1, 2, 3], [9, NUM_IDS + 3, 5], [1, 1, 1]),  # An id from the padding of the student's embedding.
        ([257], [257], [0]),  # A failed episode.
        (list(range(20)), [4], [1]),
    ]
    with teacher_server(folder) as server:
        served = served_teacher(TeacherConfig(model="served", server_url=server.url))
        for client, longest in (served, (local_teacher(folder), 8)):
            found = read(client, longest, rows, reporter := Warnings())
            for (prompt, response, _), logprobs, length in zip(rows, found, (3, 5, 1, 0, 0), strict=True):
                expected = token_logprobs(server.model, prompt + response[:length])[len(prompt) - 1 :].tolist()
                unread = [math.nan] * (len(response) - length)
                assert logprobs == pytest.approx(expected + unread, abs=1e-4, nan_ok=True)
            assert len(reporter.seen) == 1
            assert "reads only 8" in reporter.seen[0]
        assert len(server.scored) == 3


def test_a_teacher_that_fails_gives_no_signal(teacher):
    rows = [([1, 2], [3, 4], [1, 1])] * 3
    with teacher_server(teacher) as server:
        client, _ = served_teacher(TeacherConfig(model="served", server_url=server.url, max_retries=0))
        server.model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(4), -math.inf))
        with pytest.raises(RunError, match="minus infinity"):
            read(client, None, rows)
    with pytest.raises(RunError, match="The teacher failed"):
        read(client, None, rows)
    broken = load_language_model(RefConfig(), Compute(torch.device("cpu"), False, 1024), teacher)
    broken.model.lm_head.weight.data[0] = math.nan
    with pytest.raises(RunError, match="non-finite"):
        read(LocalTeacher(broken, 2), None, rows)


def test_only_sampled_tokens_that_were_read_get_the_term():
    def batch(theirs):
        tensors = {"advantages": [2.0] * 4, "action_log_probs": [-1.0] * 4, "loss_mask": [1.0, 0, 1, 1]}
        tensors[TEACHER_LOGPROBS_KEY] = theirs
        return TrainingInputBatch({key: torch.tensor([row]) for key, row in tensors.items()})

    logged = add_teacher_term(data := batch([-3.0, -3.0, -2.0, math.nan]), 0.5)
    assert data["advantages"].tolist() == [[1.0, 2.0, 1.5, 2.0]]
    assert (logged["opd/reverse_kl"], logged["opd/unread_share"]) == pytest.approx((1.5, 1 / 3))
    with pytest.raises(RunError, match="could read none"):
        add_teacher_term(batch([math.nan] * 4), 0.5)


def test_a_change_of_the_kl_is_held_against_its_noise():
    assert token_mean([[1.0], [2.0], [6.0]]) == pytest.approx((3, math.sqrt(7 / 3)))
    assert token_mean([[1.0, 3.0]]) == (2, None)
    first = {"step": 0, HELD_OUT_KL: 1.0, HELD_OUT_KL_ERROR: 0.1}
    assert kl_change([first, {"step": 5, HELD_OUT_KL: 0.8, HELD_OUT_KL_ERROR: 0.1}]).could_be_noise
    assert not kl_change([first, {"step": 5, HELD_OUT_KL: 0.6, HELD_OUT_KL_ERROR: 0.1}]).could_be_noise
    assert kl_change([first, {"step": 5, HELD_OUT_KL: 0.0}]).could_be_noise
    assert kl_change([first | {"step": 1}, first | {"step": 5}]) is None


def small(student, *more):
    return [
        *("scenarios", "env.args.size=100", f"trainer.policy.model.path={student}", "trainer.train_batch_size=4"),
        *("generator.sampling_params.max_generate_length=6", "trainer.policy.optimizer_config.lr=1e-2", *more),
    ]


@torch.no_grad()
def exact_kl(student, teacher, questions):
    """By plain transformers: over the whole vocabulary, at each place of replies that the student samples."""
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder) for folder in (student, teacher))
    torch.manual_seed(0)
    values = []
    for question in questions:
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
        ids = ours.generate(**prompt, do_sample=True, top_k=0, max_new_tokens=6, num_return_sequences=8)
        places = slice(prompt["input_ids"].shape[1] - 1, -1)
        own, other = (model(ids).logits[:, places].log_softmax(-1)[..., :NUM_IDS] for model in (ours, theirs))
        values.append((own.exp() * (own - other)).sum(-1).mean().item())
    return sum(values) / len(values)


@pytest.mark.slow
def test_the_held_out_kl_falls_with_one_sample_a_task_and_a_teacher_that_fails_on_the_way(
    scenarios, skyvf, home, student, teacher
):
    arguments = small(student, "run_dir=run", "generator.n_samples_per_prompt=1", "trainer.train_batch_size=16")
    arguments += ["trainer.max_training_steps=20", "collapse.stop=true", "collapse.patience=2", f"{T}model=served"]
    with teacher_server(teacher) as server:
        breaking = server.model.lm_head.register_forward_hook(
            lambda *call: call[2] * (math.nan if len(server.scored) > 200 else 1)
        )
        stopped = skyvf("train", *arguments, f"{T}server_url={server.url}")
        assert stopped.returncode == 1
        assert "The teacher failed" in stopped.stderr
        assert "To resume after step" in stopped.stderr
        breaking.remove()
        assert_refused(skyvf("train", "--resume", "run", f"{T}model=other"), "cannot change")
        result = skyvf("train", "--resume", "run")
    assert result.returncode == 0, result.stderr

    rows = metrics(home / "run")
    assert [row["step"] for row in rows] == list(range(21))
    assert all(row["opd/adv_rl_abs_mean"] == 0 < row["reward/avg_raw_reward"] for row in rows[1:])
    questions = [json.loads(row["messages"])[0] for row in episodes(home / "run", "eval") if row["step"] == 0]
    before, after = (exact_kl(model, teacher, questions) for model in (student, home / "run/model"))
    assert after < 0.7 * before
    for row, exact in ((rows[0], before), (rows[-1], after)):
        assert row[HELD_OUT_KL] == pytest.approx(exact, abs=4 * row[HELD_OUT_KL_ERROR])
    assert "the KL to the teacher fell" in result.stdout
    assert "The reward was only measured" in result.stdout
    assert "The model came closer to its teacher." in (home / "run/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "env.args.fault=sometimes rollout.append_only=false",
        f"env.args.fault=sometimes {REWARDED} filter=std filter.ratio=0.5 {A}advantage_estimator=gae",
        f"env.args.fault=partners {REWARDED} algo=topr algo.anchor=rollout advantage.whiten=true",
    ],
    ids=["forks and failures", "a filter and a critic", "two agents and whitening"],
)
def test_each_trained_token_gets_its_own_term(scenarios, skyvf, home, student, teacher, arguments):
    one_step = ["trainer.max_training_steps=1", "trainer.eval_interval=-1", "trainer.dump_data_batch=true"]
    own = [
        "generator.n_samples_per_prompt=2",
        f"{T}model={teacher}",
        f"{A}opd.kl_coef=0.5",
        "run_dir=run",
        *arguments.split(),
    ]
    result = skyvf("train", *small(student, *one_step, *own))
    assert result.returncode == 0, result.stderr
    (dump,) = (home / "run").rglob("*_training_input.pkl")
    data, (logged,) = pickle.loads(dump.read_bytes()), metrics(home / "run")

    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (student, teacher)]
    gaps, trained = torch.zeros_like(data["advantages"]), data["loss_mask"] > 0
    for row, (ids, attended) in enumerate(zip(data["sequences"], data["attention_mask"].bool(), strict=True)):
        ours, theirs = (token_logprobs(model, ids[attended]) for model in models)
        length = int(data["response_mask"][row].sum())
        gaps[row, -length:] = (ours - theirs)[-length:]
    of_reward = (data["advantages"] + 0.5 * gaps * trained)[trained]
    assert logged["opd/reverse_kl"] == pytest.approx(gaps[trained].mean().item(), abs=1e-4)
    assert logged["opd/adv_rl_abs_mean"] == pytest.approx(of_reward.abs().mean().item(), abs=1e-4)
    assert (logged["opd/adv_rl_abs_mean"] > 0) == (REWARDED in arguments)
    assert logged["policy/grad_norm"] > 0
    assert (logged["rollout/num_failed"] > 0) == ("sometimes" in arguments)
    if REWARDED in arguments:  # The reward's advantages are whitened, and the teacher's term is not.
        assert (of_reward.mean().item(), of_reward.std().item()) == pytest.approx((0, 1), abs=1e-3)
    else:  # Every sampled token counts once, also that of a group's lone survivor.
        scored = [row for row in episodes(home / "run") if row["reward"] is not None]
        assert len(data) > len(scored)
        assert trained.sum() == sum(row["num_tokens"] for row in scored)
        assert 1 in [sum(other["group"] == row["group"] for other in scored) for row in scored]


@pytest.mark.slow
def test_check_refuses_other_ids_and_does_not_ask_for_a_reward_that_is_off(scenarios, skyvf, student, teacher, home):
    arguments = ["check", *small(student, "generator.n_samples_per_prompt=1", "env.args.size=12")]
    other = byte_model(home / "other", 1, SPECIAL[::-1])
    assert_refused(skyvf(*arguments, f"{T}model={other}"), "other token ids")
    result = skyvf(*arguments, f"{T}model={teacher}", "--json")
    assert json.loads(result.stdout)["verdict"] == "pass", result.stdout


@pytest.mark.slow
def test_both_backends_agree_on_a_steps_loss(scenarios, skyvf, home, student, teacher):
    """Some episodes fail, so the two ranks get mini-batches of odd sizes."""
    arguments = [
        *small(student, "env.args.fault=sometimes", f"env.data_dir={home / 'data'}", "--config-name", "original"),
        *(f"{T}model={teacher}", REWARDED, f"{A}policy_loss_type=rollout_is", "trainer.max_training_steps=1"),
        *("trainer.policy_mini_batch_size=2", "trainer.placement.policy_num_gpus_per_node=2", *in_float32("policy")),
        *("trainer.policy.optimizer_config.lr=1e-3", "trainer.ckpt_interval=-1"),
        "generator.sampling_params.max_generate_length=7",  # The scorer would fail on scripted replies of six.
    ]
    with quiet_variables() as variables:
        run = CpuRun(variables, "train", *arguments, "run_dir=gpu", gpus=3)
        with run.paused_once(home / "gpu/metrics.jsonl") as processes:
            addresses = {address for _, address, _ in listeners.listeners(processes)}
        assert "on 3 GPUs" in run.wait().stderr
    assert addresses <= {"127.0.0.1", "::1"}
    assert skyvf("train", *arguments, "backend=local", "run_dir=local").returncode == 0

    (first, ours), (their_first, theirs) = metrics(home / "local"), metrics(home / "gpu")
    assert ours["rollout/num_failed"] > 0
    assert first[HELD_OUT_KL] == pytest.approx(their_first[HELD_OUT_KL], rel=1e-4)
    for key in ("policy/policy_loss", "policy/grad_norm", "opd/reverse_kl", "opd/adv_rl_abs_mean"):
        assert 0 != ours[key] == pytest.approx(theirs[key], rel=1e-3), key
