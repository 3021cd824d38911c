"""Config as people write and save it gives what a clean one gives, or a message with the cause and the line."""

import pytest
import yaml
from support.packages import assert_refused

from skyrl_verifiers.config.export import parse_env_args
from skyrl_verifiers.config.keys import flatten
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError

pytestmark = pytest.mark.usefixtures("empty_store", "home")

CLEAN = """\
algo: topr
trainer:
  seed: 10
  max_training_steps: null
  eval_before_train: false
  policy:
    optimizer_config:
      lr: 0.000001
"""
MEANT = {
    "algo.name": "topr",
    "trainer.seed": 10,
    "trainer.max_training_steps": None,
    "trainer.eval_before_train": False,
    "trainer.policy.optimizer_config.lr": 1e-6,
}


@pytest.fixture
def chosen(home):
    def read(saved="", *overrides):
        (home / "my config.yaml").write_bytes(saved.encode() if isinstance(saved, str) else saved)
        settings = compose_settings(None, None, "~/my config.yaml", [], list(overrides))
        return {key: settings.values[key] for key in settings.chosen}

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("0.000001", "1e-6").replace("false", "False").replace("null", "None"),
        CLEAN.replace("0.000001", "'1e-6'").replace("false", '"false"').replace("10", '"10"'),
        CLEAN.replace("topr", "TOPR").replace("10", "010").replace("null", "~"),
        "---\n" + CLEAN.replace("10", "10.0").replace("\n", "  # why\n"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(chosen, saved):
    assert chosen(saved) == MEANT


def test_so_do_overrides(chosen):
    overrides = "algo=TOPR trainer.seed=010 trainer.max_training_steps=None trainer.eval_before_train=False"
    # A script with Windows line ends leaves a carriage return on a line's last word.
    words = [f"{word}\r" for word in (*overrides.split(), "trainer.policy.optimizer_config.lr='1e-6'")]
    assert chosen("", *words) == MEANT


@pytest.mark.parametrize("name", ["1.10", "2026-01-02", "2026_01_02", "1e-6", "007", "12:30"])
def test_a_name_that_looks_like_a_number_stays_as_written(chosen, name):
    assert chosen(f"trainer: {{run_name: {name}}}") == {"trainer.run_name": name}
    assert chosen("", f"run_dir={name}") == {"run_dir": name}


def test_an_override_in_curly_quotes_is_refused(chosen):
    with pytest.raises(UserError, match=r'env\.args\.prompt cannot be read: curly quotes.*Write "Go"'):
        chosen("", "env.args.prompt=\u201cGo\u201d")


def test_an_argument_of_the_environment_is_a_number_only_if_it_looks_like_one(chosen):
    text = "env.args: {rate: 1e-6, size: 010, at: 12:30, day: 2026-01-02, id: '010', base: &b {a: 1}, own: {<<: *b}}"
    meant = {"rate": 1e-6, "size": 10, "at": "12:30", "day": "2026-01-02", "id": "010"}
    assert chosen(text) == {"env.args": meant | {"base": {"a": 1}, "own": {"a": 1}}}


def test_text_keeps_its_hashes_and_tabs(chosen):
    assert chosen("", "generator.sampling_params.stop=####", "env.args.prompt=Give the # of cats") == {
        "generator.sampling_params.stop": ["####"],
        "env.args": {"prompt": "Give the # of cats"},
    }
    assert chosen("env.args.prompt: |\n  if x:\n  \treturn\n") == {"env.args": {"prompt": "if x:\n\treturn\n"}}


def test_paths_may_hold_a_tilde_and_spaces(skyvf, home):
    (home / "a b.yaml").write_text("env:\n  data_dir: ~/my data\n")
    result = skyvf("train", "reverse-words", "--dry-run", "--config=~/a b.yaml", "run_dir=~/my run #2")
    config = flatten(yaml.safe_load(result.stdout))
    assert (config["run_dir"], config["data.train_data"]) == (f"{home}/my run #2", [f"{home}/my data/train.parquet"])


@pytest.mark.parametrize(
    ("saved", "line", "cause"),
    [
        (CLEAN.replace("seed", "sead"), 3, "Did you mean 'trainer.seed'"),
        (CLEAN.replace("0.000001", "0,000001"), 8, "lr cannot be '0,000001'"),
        (CLEAN.replace("10", "${nowhere}"), 3, "cannot be worked out"),
        (CLEAN.replace("topr", "topper"), 1, "There is no algo 'topper'"),
        (CLEAN.replace("seed: 10", "seed: [10"), 3, "expected ',' or ']'"),
        (CLEAN.replace("seed: 10", "seed: '10"), 3, "quoted scalar"),
        (CLEAN.replace("false", "false\n  seed: 11"), 6, "duplicate key seed"),
        (CLEAN.replace("train: false", "train:false"), 5, "space after the colon"),
        (CLEAN.replace("train: false", "train=false"), 5, "`key: value`"),
        (CLEAN.replace("train: false", "train:\xa0false"), 5, "no-break space"),
        (CLEAN.encode("utf-16"), 1, "Save the file as UTF-8"),
        (b"\xef\xbb\xbf\r\n\r\n\xe9", 3, "not UTF-8"),
        (CLEAN.replace("  ", "\t"), 3, "indented with a tab"),
        (CLEAN.replace("  eval", "\teval"), 5, "indented with a tab"),
        (CLEAN.replace("  seed", "\tseed"), 3, "indented with a tab"),
        ("env:\n  args:\n    size: 3\n\tid: sokoban\n", 4, "indented with a tab"),
        (CLEAN.replace("seed: ", "seed:\t"), 3, "'\\t'"),
        (CLEAN.replace("10", "10\0"), 3, "Delete that character"),
        (CLEAN.replace("10", "é").encode("latin-1"), 3, "not UTF-8"),
        ("# Mine\ntrainer.seed=1\n", 2, "`key: value`"),
        ("# Mine\ngenerator.sampling_params.stop: [\u201c</answer>\u201d]\n", 2, 'Write "</answer>"'),
        ("# Mine\ngenerator:\n  num_inference_engines: two\n", 3, "num_engines cannot be 'two'"),
        ("defaults:\n  - _self_\n  - reverse_word\n", 3, "Did you mean 'reverse_words'"),
        ("defaults:\n  - reverse_words\n  - backend: tpu\n", 3, "There is no backend"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_line(chosen, saved, line, cause):
    with pytest.raises(UserError, match=rf"my config\.yaml, line {line}: ") as refusal:
        chosen(saved)
    assert cause in str(refusal.value)


def test_a_file_is_not_blamed_for_what_overrides_it(chosen):
    assert chosen("trainer.seed: ???", "trainer.seed=1") == {"trainer.seed": 1}
    with pytest.raises(UserError, match=r"^trainer\.seed cannot be 'many'"):
        chosen(CLEAN, "trainer.seed=many")


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{\r\n\t"rate": 0.000001,\r\n\t"on": true,\r\n\t"say": ["True, ]", null]\r\n}\r\n',
        '{"rate": 1E-06, "on": true, "say": ["True, ]", null]}',
    ],
)
def test_env_args_as_people_write_them(text):
    assert parse_env_args(text) == {"rate": 1e-6, "on": True, "say": ["True, ]", None]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n{\u201ca\u201d: 1}", "found '\u201c' (line 2, column 2)"),
        ('{"a": ["b" "c"]}', "Expecting ',' delimiter"),
        ("{'a': 1}", "enclosed in double quotes"),
        ('{"on": True}', "found 'T' (line 1, column 8)"),
        ('{"a": [1,]}', "found ']' (line 1, column 10)"),
        ('{"a": "\\alpha"}', "Invalid \\escape (line 1, column 8)"),
    ],
)
def test_other_env_args_are_refused_with_the_place(skyvf, text, cause):
    assert_refused(skyvf("prepare", "reverse-words", "--env-args", text), cause)


@pytest.mark.slow
def test_quoted_numbers_and_a_tilde_in_env_args_export_the_same_tasks(skyvf, home):
    import pyarrow.parquet as pq

    (home / "my levels.xsb").write_text("#####\n#@$.#\n#####\n")
    clean = f'{{"levels": "{home}/my levels.xsb", "max_turns": 3, "enable_think": false}}'
    typed = '{"levels": "~/my levels.xsb", "max_turns": "3", "enable_think": "False"}'
    for folder, text in (("clean", clean), ("~/as typed", typed)):
        result = skyvf("prepare", "sokoban", "--env-args", text, "--output-dir", folder, "--num-eval", 0)
        assert result.returncode == 0, result.stderr
    first, second = (pq.read_table(home / name / "train.parquet")["prompt"] for name in ("clean", "as typed"))
    assert first.to_pylist() == second.to_pylist()
    assert "<think>" not in str(first.to_pylist())
