import threading
from pathlib import PurePath

import pytest

from gpumond.logs.entries import Entry, Header, Record, Run
from gpumond.logs.reader import read_run
from gpumond.logs.spool import Spool
from gpumond.logs.writer import RunWriter
from tests.support.waiting import wait_until

A, B = (Run(PurePath(name), Header("gpu", "node")) for name in "ab")


@pytest.fixture
def said():
    return []


@pytest.fixture
def spool(tmp_path, said):
    spool = Spool(tmp_path, capacity=5, say=said.append, retry_s=0.01, stall_s=0.0)
    yield spool
    spool.close(10)


def steps(directory):
    return [entry.step for entry in read_run(directory)]


def test_a_failing_run_holds_its_newest_and_counts_the_rest(tmp_path, said):
    spool = Spool(tmp_path, capacity=5, say=said.append, retry_s=0.01)
    (tmp_path / "a").touch()
    for step in range(8):
        spool.put(A, Entry(step, 1.0, {"x": 1}))
        spool.put(B, Entry(step, 1.0, {"x": 1}))
        assert not spool.flush(60)
    assert steps(tmp_path / "b") == list(range(8))
    (tmp_path / "a").unlink()
    wait_until(lambda: len(said) == 2)
    assert steps(tmp_path / "a") == [3, 4, 5, 6, 7]
    assert next(read_run(tmp_path / "a")).records("dropped") == [{"entries": 3}]
    assert said[0].startswith("Cannot write")
    assert "again; 3 entries dropped" in said[1]


def test_a_stalled_disk_holds_up_nobody(spool, said, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(RunWriter, "write", lambda *_: (entered.set(), release.wait()))
    spool.put(A, Entry(0, 1.0))
    entered.wait()
    for step in range(1, 10):
        spool.put(A, Entry(step, 1.0))
    spool.close(0.01)
    assert spool.dropped == 10
    assert "does not answer" in said[0]
    assert "10 entries never reached" in said[1]
    release.set()


def test_an_entry_that_cannot_be_encoded_is_dropped_alone(spool, tmp_path):
    spool.put(A, Entry(0, 1.0, notes=[Record("bad", {"x": object()})]))
    spool.put(A, Entry(1, 1.0, {"x": 1}))
    assert spool.flush(60)
    assert steps(tmp_path / "a") == [1]
    assert spool.dropped == 1
