import dataclasses
import os
from pathlib import PurePath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumond.logs import layout, reader
from gpumond.logs.entries import Entry, Header, Record, Run
from gpumond.logs.framing import frame
from gpumond.logs.records.samples import next_step
from gpumond.logs.writer import RunWriter

RUN = Run(PurePath("gpu_0"), Header("gpu", "node", 0, "GPU-a"))
STEPS = 12
repeatable = settings(deadline=None, derandomize=True, database=None, max_examples=300)


def write(logdir, steps, run=RUN, notes=()):
    log = RunWriter(logdir)
    for step in steps:
        log.write(run, Entry(step, 1000.0 + 5 * step, {"x": step}, notes))
    return layout.event_files(logdir / run.path)[-1]


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """A file's path and bytes, and where each entry begins and ends."""
    logdir = tmp_path_factory.mktemp("log")
    log, ends = RunWriter(logdir), []
    for step in range(STEPS + 1):
        log.write(RUN, Entry(step, 1000.0, {"x": step}, [Record("r", {"n": step})]))
        (path,) = layout.event_files(logdir / RUN.path)
        ends.append(path.stat().st_size)
    return (
        path,
        path.read_bytes(),
        {step: ends[step - 1 : step + 1] for step in range(1, STEPS + 1)},
    )


def read_back(path, data):
    path.write_bytes(data)
    skips = []
    entries = list(reader.read_file(path, lambda _, skipped: skips.append(skipped)))
    assert all(e.scalars == {"x": e.step} and e.records("r") == [{"n": e.step}] for e in entries)
    return [entry.step for entry in entries if entry.step], skips


@repeatable
@given(st.data())
def test_a_file_cut_anywhere_gives_every_whole_entry(intact, data):
    path, content, extents = intact
    cut = data.draw(st.integers(0, len(content)))
    steps, skips = read_back(path, content[:cut])
    assert steps == [step for step, (_, end) in extents.items() if end <= cut]
    for start, end in extents.values():
        if start < cut < end:
            assert [(skip.offset, skip.size) for skip in skips] == [(start, cut - start)]


@repeatable
@given(st.data())
def test_a_file_damaged_anywhere_gives_every_intact_entry(intact, data):
    path, content, extents = intact
    at = data.draw(st.integers(0, len(content) - 1))
    junk = data.draw(st.binary(min_size=1, max_size=200) | st.integers(1, 200).map(bytes))
    damaged = (content[:at] + junk + content[at + len(junk) :])[: len(content)]
    steps, skips = read_back(path, damaged)
    assert steps == [step for step, (a, b) in extents.items() if damaged[a:b] == content[a:b]]
    changed = [i for i in range(len(content)) if damaged[i] != content[i]]
    assert all(any(s.offset <= i < s.offset + s.size for s in skips) for i in changed)


def test_reading_goes_on_past_megabytes_of_zeros_and_a_foreign_record(intact):
    path, content, extents = intact
    at = extents[5][0]
    steps, skips = read_back(path, content[:at] + frame(b"\xff") + bytes(3 << 20) + content[at:])
    assert steps == list(extents)
    assert [skip.reason for skip in skips] == ["not an Event", "damaged"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    path = write(tmp_path, [0], Run(RUN.path, dataclasses.replace(RUN.header, format=2)))
    with pytest.raises(reader.NewerFormatError, match=r"format 2\. Upgrade"):
        reader.read_file(path)


def test_the_last_entry_is_found_behind_a_long_damaged_tail(tmp_path):
    path = write(tmp_path, range(3000))
    with path.open("ab") as file:
        file.write(bytes(300_000))
    assert reader.last_entry(path.parent).step == 2999


@pytest.mark.parametrize(("now", "step"), [(1050, 11), (1150, 30), (0, 11)])
def test_steps_go_on_by_the_time_that_has_passed(tmp_path, now, step):
    assert next_step(tmp_path, now, 5.0) == 0
    write(tmp_path, range(4))
    write(tmp_path, range(11), Run(PurePath("gpu_3"), RUN.header))
    assert next_step(tmp_path, now, 5.0) == step


def test_a_card_has_the_number_that_it_had_last(tmp_path):
    write(tmp_path, [0], Run(PurePath("gpu_2"), RUN.header))
    write(tmp_path, [5], Run(PurePath("gpu_1"), RUN.header))
    write(tmp_path, [6], Run(PurePath("gpu_1"), Header("gpu", "node", 1)))  # it was down
    assert reader.gpu_numbers(tmp_path) == {"GPU-a": 1}
    assert reader.find_runs(tmp_path) == [tmp_path / "gpu_1", tmp_path / "gpu_2"]


def test_a_name_that_was_not_utf_8_comes_back(tmp_path):
    """The timer logs its script's name as Python has it: with a lone surrogate for such a byte."""
    name = os.fsdecode(b"caf\xe9")
    run = Run(RUN.path, Header("job", "node", job=name))
    path = write(tmp_path, [0], run, [Record("launch", {"program": name})])
    assert reader.read_header(path).job == name
    assert next(reader.read_file(path)).records("launch") == [{"program": name}]
