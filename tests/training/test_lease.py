import time

import pytest

from seesay.errors import SeesayError
from seesay.training import lease
from seesay.training.lease import Lease


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.02)


def test_a_second_run_is_refused_and_leaves_the_first_alone(tmp_path):
    with (first := Lease(str(tmp_path))).held():
        with pytest.raises(SeesayError, match=r"another run .*process \d+ on"):
            Lease(str(tmp_path)).held().__enter__()
        first.check()
    assert list(tmp_path.iterdir()) == []


def test_a_silent_run_is_taken_for_dead_and_can_write_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "DEAD_AFTER_S", 0.2)
    frozen, second = Lease(str(tmp_path)), Lease(str(tmp_path))
    monkeypatch.setattr(frozen, "_renew", lambda done: None)
    with frozen.held():
        with second.held():
            time.sleep(0.1)
            second.check()
        with pytest.raises(SeesayError, match="taken over by another run"):
            frozen.check()


def test_an_output_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SeesayError, match=r"cannot write to .*file/run"):
        Lease(f"{tmp_path}/file/run").held().__enter__()
