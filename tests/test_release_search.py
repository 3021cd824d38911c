"""Which releases `install` tries, and what it tries again with. The trials themselves are scripted here."""

from datetime import date

import pytest

from skyrl_verifiers.environments import fitting, virtualenv
from skyrl_verifiers.environments.confinement.view import View, cache_variables
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.process import WorkerError
from skyrl_verifiers.environments.releases import CLASSIC, candidates, release_for_judge
from skyrl_verifiers.environments.virtualenv import Package, UvError
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.worker.tasks import content_of
from skyrl_verifiers.worker.trial import TESTS_FOR_DICTS
from skyrl_verifiers.worker.wire import TrialResult

PLAIN_TASK = TrialResult("ValueError: Serialized task payloads must be JSON objects.")
DICTS = TrialResult(TESTS_FOR_DICTS, tolerable=True, worked_around=True)
OLD_NAME = WorkerError("quiz", "HfUriError: Repository id must be 'namespace/name', got 'sums'.")


@pytest.fixture
def search(monkeypatch, tmp_path):
    """It returns each release that was installed, with the libraries that were held back."""
    (tmp_path / "requirements.lock").touch()
    (source := tmp_path / "quiz.py").write_text("def load_environment(): ...")

    def run(*trials, requires=()):
        installed, waiting = [], list(trials)

        def complete(build, package, release):
            installed.append(" ".join([release.removeprefix("verifiers=="), *package.held_back]))

        def play(environment, modules, args):
            if isinstance(trial := waiting.pop(0), Exception):
                raise trial
            return environment, trial

        monkeypatch.setattr(virtualenv, "complete", complete)
        monkeypatch.setattr(fitting, "_try", play)
        environment = Environment("quiz", "wheel", "quiz", "1", "quiz", "classic", "", "", tmp_path, "")
        package = Package("quiz", "1", "", "quiz", ["quiz"], [], [source])
        fitting.fit(environment, package, candidates(list(requires), CLASSIC), {}, Reporter())
        return installed

    return run


def test_releases_that_share_the_change_at_fault_are_skipped(search):
    assert search(PLAIN_TASK, TrialResult()) == ["0.3.1", "0.1.11"]
    assert search(DICTS, TrialResult()) == ["0.3.1", "0.1.9.post3"]
    assert search(DICTS, requires=["verifiers>=0.1.11"]) == ["0.3.1"]
    assert search(TrialResult("KeyError: 'x'"), TrialResult()) == ["0.3.1", "0.1.14"]


def test_a_library_that_broke_it_is_held_back_once(search):
    held = " huggingface-hub<1.16"
    assert search(OLD_NAME, PLAIN_TASK, TrialResult()) == ["0.3.1", f"0.3.1{held}", f"0.1.11{held}"]
    with pytest.raises(WorkerError, match="namespace/name"):
        search(OLD_NAME, OLD_NAME, requires=["verifiers==0.3.1"])


def test_each_version_of_datasets_has_its_own_cache_unless_one_is_in_the_usual_place(tmp_path):
    (tmp_path / "venv/lib/python3.12/site-packages/datasets-4.6.1.dist-info").mkdir(parents=True)
    view = View([], [], tmp_path, False, [])
    assert cache_variables(view, tmp_path)["HF_DATASETS_CACHE"] == str(tmp_path / "huggingface/datasets-4.6.1")
    (tmp_path / "huggingface/datasets").mkdir(parents=True)
    assert "HF_DATASETS_CACHE" not in cache_variables(view, tmp_path)


def test_an_image_that_is_kept_as_json_text_is_read_as_an_image():
    parts = content_of(['{"type": "text", "text": "Look."}', '{"type": "image_url", "image_url": "data:,"}'])
    assert parts == [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": "data:,"}}]


def test_a_git_dependency_that_cannot_be_fetched_ends_the_search(search):
    said = "Failed to download and build `rules @ git+https://host.invalid/rules.git`\ncause: Git operation failed"
    with pytest.raises(UserError, match=r"a package from https://host\.invalid/rules\.git: check that git"):
        search(UvError(said))


@pytest.mark.parametrize(
    ("code", "pin", "published", "first"),
    [
        ("vf.JudgeRubric()", ">=0.1.3", None, "0.1.9.post3"),
        ("vf.JudgeRubric()", "", date(2025, 10, 1), "0.1.5.post0"),
        ("vf.JudgeRubric()", ">=0.1.3", date(2026, 6, 1), "0.3.1"),
        ("vf.JudgeRubric()", ">=0.1.11", None, "0.3.1"),
        ("vf.JudgeRubric()", "", None, "0.3.1"),
        ("vf.JudgeRubric(); getattr(message, 'role', '')", ">=0.1.3", None, "0.3.1"),
        ("vf.Rubric()", ">=0.1.3", None, "0.3.1"),
    ],
)
def test_an_early_judged_environment_first_gets_a_release_that_shows_the_question(
    tmp_path, code, pin, published, first
):
    (source := tmp_path / "quiz.py").write_text(code)
    requires = [f"verifiers{pin}"]
    preferred = release_for_judge([source], requires, published)
    assert candidates(requires, CLASSIC, preferred, published)[0] == f"verifiers=={first}"
