from gpumond.daemon.processes import ProcessTracker, process_values
from gpumond.model.metrics.catalogue import METRICS
from gpumond.model.samples import Owner, Process
from gpumond.sources.source import GpuReading, ProcessListing


def idle_times(*intervals):
    """Each interval is the GPU's utilization and each process's, or None if none were listed."""
    tracker = ProcessTracker(lambda pid: Owner())
    for gpu, shares in intervals:
        if shares:
            listed = tuple(Process(pid, 1, share) for pid, share in enumerate(shares))
            tracker.note(ProcessListing(0, 5.0, listed), 0.0)
        values = {"memory_used": 1} if gpu is None else {"utilization": gpu}
        present, _, _ = tracker.take(GpuReading(0, 0, 5.0, values))
    return [process.idle_s for process in present]


def test_idle_time_adds_up_until_the_process_works():
    busy, idle = (50, [50, 50]), (50, [0, 50])
    assert idle_times(busy, idle, (50, None), idle) == [15, 0]
    assert idle_times(busy, idle, busy) == [0, 0]


def test_on_an_idle_gpu_all_are_idle_though_the_source_cannot_tell_them_apart():
    assert idle_times((50, [None, None]), (0, [None, None])) == [5, 5]


def test_work_that_cannot_be_attributed_leaves_idleness_unknown():
    assert idle_times((50, None), (0, [None, None])) == [None, None]
    assert idle_times((None, [None])) == [None]
    assert idle_times((0.5, [0, 0])) == [None, None]


def test_idle_time_outlasts_a_gap_unless_the_work_in_it_may_be_its_own():
    busy, idle = (50, [50, 50]), (50, [0, 50])
    unread, light, unattributed = (None, [None, None]), (0.5, [0, 0]), (50, [None, None])
    assert idle_times(busy, idle, unread, light, idle) == [10, 0]
    assert idle_times(busy, idle, unread, unattributed, idle) == [5, 0]
    assert idle_times(busy, idle, unread, busy, idle) == [5, 0]


def test_a_lone_process_is_credited_with_the_gpus_work():
    assert idle_times((0.5, [0])) == idle_times((50, [None])) == [0]


def test_tags_stay_bounded_and_a_process_keeps_its_slot():
    tracker, tags, slots = ProcessTracker(lambda pid: Owner()), set(), {}
    for first in range(1000):
        listed = tuple(Process(pid, 1, 1) for pid in range(first, first + 12))
        tracker.note(ProcessListing(0, 1.0, listed), 0.0)
        present, started, exited = tracker.take(GpuReading(0, 0, 1.0, {"utilization": 1}))
        assert (len(started), len(exited)) == ((1, 1) if first else (12, 0))
        assert all(slots.setdefault(p.pid, p.slot) == p.slot for p in present)
        tags |= process_values(present).keys()
    assert len(tags) == 17
    assert tags <= METRICS.keys()


def test_within_a_long_interval_utilization_is_averaged_and_a_short_job_is_seen():
    tracker = ProcessTracker(lambda pid: Owner(user=str(pid)))
    for second, shares in enumerate([{1: 100}, {1: 0, 2: 80}, {1: 0, 2: 80}, {1: 0}]):
        listed = tuple(Process(pid, 1, share) for pid, share in shares.items())
        tracker.note(ProcessListing(0, 5.0, listed), 5.0 * second)
    (present,), started, (exited,) = tracker.take(GpuReading(0, 0, 20.0, {"utilization": 65}))
    assert (present.utilization, [process.pid for process in started]) == (25, [1, 2])
    assert (exited.owner.user, exited.first_seen, exited.last_seen) == ("2", 5, 10)
    assert exited.utilization == 40
    tracker.note(ProcessListing(0, 5.0, ()), 20.0)
    _, _, (exited,) = tracker.take(GpuReading(0, 1, 5.0, {"utilization": 65}))
    assert exited.utilization is None  # it was in no listing of this interval
