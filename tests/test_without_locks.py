"""On a file system that cannot lock, work goes on and nothing that another process may use is deleted."""

import errno
import fcntl
from types import SimpleNamespace

import pytest

from skyrl_verifiers.environments import copies
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.runs.folder import RunFolder


@pytest.fixture(autouse=True)
def no_locks(monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)


def test_a_build_that_no_record_names_is_kept(tmp_path, monkeypatch):
    store = Store(tmp_path)
    with store.new_build() as build:
        store.delete_unused_builds()
        assert build.exists()
    monkeypatch.undo()
    store.delete_unused_builds()
    assert not build.exists()


def test_another_runs_unfinished_copy_is_kept(tmp_path):
    theirs = tmp_path / "copies" / "abc" / "half"
    theirs.mkdir(parents=True)
    environment = SimpleNamespace(id="env", build=tmp_path.parent / "elsewhere")
    with pytest.raises(UserError, match="cannot be built from its lock"):
        copies.build_copy(
            Store(tmp_path), copies.PackedEnvironment(environment, "abc", "not a requirement ===", {}, {})
        )
    assert list((tmp_path / "copies").iterdir()) == [theirs.parent]
    assert theirs.exists()


def test_a_refused_run_deletes_nothing_from_a_folder_that_another_may_share(tmp_path):
    def refused():
        with RunFolder(tmp_path).created():
            (tmp_path / "config.yaml").write_text("the other run's")
            raise UserError("refused")

    with pytest.raises(UserError, match="refused"):
        refused()
    assert (tmp_path / "config.yaml").exists()


def test_a_run_that_may_be_going_is_not_resumed(tmp_path):
    run = RunFolder(tmp_path)
    run.write_summary({"status": "running"})
    with pytest.raises(UserError, match="may still be going"), run.held():
        pass
    run.write_summary({"status": "interrupted"})
    with run.held() as alone:
        assert not alone
