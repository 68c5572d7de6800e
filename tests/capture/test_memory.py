"""The lines that hold GPU memory: from the allocator's blocks to the findings."""

import types
from dataclasses import replace

import pytest
import torch

from gpumond.client.cuda.streams import MIB
from gpumond.client.probes.capture.allocations import Allocations, MemoryTrend
from gpumond.client.record.marks import MemoryLevels
from gpumond.model.captures import CaptureNote, LineMemory
from gpumond.model.locations import Location
from gpumond.model.points import Allocator, Point, Steps
from gpumond.report.analyse.capture.logged import RssWithoutCaptures
from tests.capture.support import report_on
from tests.report.capture.support import recorded
from tests.report.simulation import running


class Card:
    """1,000 MiB, with blocks as `torch.cuda.memory_snapshot()` gives them."""

    index, number, memory_mib = 0, 3, 1000

    def __init__(self):
        self.api = types.SimpleNamespace(torch_cuda=self)
        self.blocks, self.allocator, self.others_mib = [], Allocator(100, 200, 150, 0, 0), 0

    def allocate(self, mib, line=None, state="active_allocated"):
        frames = [
            {"filename": torch.nn.functional.__file__, "line": 1, "name": "linear"},
            {"filename": "/home/train.py", "line": line, "name": "main"},
        ]
        self.blocks.append({"size": mib * MIB, "state": state, "frames": frames if line else []})

    def memory_snapshot(self):
        return [{"device": 0, "blocks": list(self.blocks)}, {"device": 1, "blocks": self.blocks}]

    def read_allocator(self):
        return self.allocator

    def mem_get_info(self, index):
        return (1000 - self.allocator.reserved_mib - self.others_mib) * MIB, 1000 * MIB


def at(line):
    return Location("/home/train.py", line, "main")


def test_what_each_step_replaces_is_no_growth_and_activations_count_at_their_peak():
    card = Card()
    allocations = Allocations([card], set())
    card.allocate(100)
    card.allocate(50, 9, state="inactive")
    card.allocate(8, 10)
    card.allocate(400, 11)
    allocations.note_peak()
    card.blocks.pop()
    allocations.note_first_step()
    for _ in range(3):
        card.allocate(2, 12)
    assert allocations.lines(3) == (
        LineMemory(3, at(12), 0, 2),
        LineMemory(3, at(11), 400, 0),
        LineMemory(3, None, 100, 0),
        LineMemory(3, at(10), 8, 0),
    )


def test_where_a_step_begins_with_backward_its_end_is_the_peak():
    card = Card()
    allocations = Allocations([card], set())
    card.allocate(400)
    allocations.note_peak()
    card.blocks.clear()
    card.allocate(400, 11)
    allocations.note_first_step()
    assert allocations.lines(3) == (LineMemory(3, at(11), 400, 0),)


@pytest.mark.parametrize(
    ("readings", "peak_mib", "others_mib", "expected"),
    [
        ([20, 100, 100, 100], 150, 0, False),
        ([20, 98, 99, 100], 150, 0, True),
        ([20, 100, 100, 100], 900, 0, True),
        ([20, 100, 100, 100], 150, 750, True),
        ([100], 150, 0, True),
    ],
)
def test_stacks_are_kept_only_if_memory_rises_or_is_nearly_full(
    readings, peak_mib, others_mib, expected
):
    card, trend = Card(), MemoryTrend()
    for mib in readings:
        trend.add(MemoryLevels({card: replace(card.allocator, allocated_mib=mib)}))
    card.allocator, card.others_mib = replace(card.allocator, peak_mib=peak_mib), others_mib
    assert trend.is_rising_or_full(card) is expected


def test_what_the_profiler_keeps_of_the_host_memory_is_no_leak():
    def point(step, rss_mib, captured_s=None, read_after=None):
        steps = Steps(step, step, 1, 0, 0, step, 0)
        fields = {"rss_mib": rss_mib, "read_after_step": read_after or step, "at_step_end": True}
        return Point(0, 0, {}, steps, captured_s=captured_s, **fields)

    rss = RssWithoutCaptures()
    rss.corrected(point(1, 500))
    rss.corrected(point(7, 900, captured_s=1.0))
    later = [point(8, 900, read_after=6), point(20, 600), point(30, 610)]
    assert [rss.corrected(each).rss_mib for each in later] == [None, 500, 510]


def report_on_training(logdir, lines, *, weights_mib=2000, leak_mib=0):
    with running(logdir) as rank:
        rank.cuda.allocate(weights_mib)
        for _ in rank.timer.steps(rank.loader(300)):
            rank.cnn_step()
            rank.cuda.allocate(leak_mib)
        if lines:
            summary = recorded("mlp-mended-eager").captures[0]
            note = CaptureNote(
                trace="capture-11-ab.json.gz", steps=2, memory=lines, summary=summary
            )
            session = rank.timer.session
            session.points.writer.note(session.recorder.streams.first_device, note)
    return {finding.kind: finding for finding in report_on(logdir).findings}


LINES = (
    LineMemory(0, at(12), 0, 12),
    LineMemory(0, at(13), 1, 0.01),
    LineMemory(0, None, 50_000, 0),
    LineMemory(0, at(11), 20_480, 0),
)


def test_a_leak_names_the_line_that_grows(logdir):
    leak = report_on_training(logdir, LINES, leak_mib=12)["memory_leak"]
    assert leak.location == at(12)
    assert leak.evidence[-1].endswith("still held: 12.0 MiB at train.py:12.")


def test_a_full_card_names_the_line_that_holds_the_most(logdir):
    pressure = report_on_training(logdir, LINES, weights_mib=80_000)["memory_pressure"]
    assert pressure.location == at(11)
    assert "20.0 GiB at train.py:11" in pressure.evidence[-1]


def test_without_a_capture_they_name_the_flag(logdir):
    found = report_on_training(logdir, (), weights_mib=76_000, leak_mib=12)
    assert all("--capture" in found[kind].advice for kind in ("memory_leak", "memory_pressure"))
