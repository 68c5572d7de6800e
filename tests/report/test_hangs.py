"""Hangs and crashes, from logs that are written here as ranks would have written them."""

import io
import os
from pathlib import PurePath

import pytest

from gpumond.client.process.facts import read_facts
from gpumond.logs.entries import Entry, Header, Record, Run
from gpumond.logs.records import job_records
from gpumond.logs.writer import RunWriter
from gpumond.model.health.heartbeats import (
    Collective,
    Exits,
    Failure,
    HangEnded,
    Heartbeat,
    Stacks,
    Stand,
)
from gpumond.model.locations import Location
from gpumond.model.points import Ending, Launch, Point, Steps
from gpumond.model.region_stats import Measure, RegionStats, Site
from gpumond.model.samples import Incident
from gpumond.report.views import terminal
from gpumond.report.views.sections import report_document
from tests.report.simulation import EPOCH, log_gpu
from tests.standins.cuda import uuid_of

SHARD = Location("/code/data.py", 88, "load_shard")
BACKWARD = Location("/code/train.py", 41, "main")
STEP = Site("step", "step", step="step")
DATA = Site("data", "data", "step", "step", role="data")


def in_collective(name="all_reduce", number=1204, elements=72, **fields):
    fields = {"in_loop": True, "collective": Collective(name, number, "0", elements), **fields}
    return Stand(BACKWARD, wait="collective", **fields)


IN_LOADER = Stand(SHARD, wait="loader", in_loop=True, worker=1)
IN_CODE = Stand(SHARD, in_loop=True)
RAISED = Failure("ValueError", "shard 42 is corrupt", 100, "data", SHARD)
VICTIM = Failure("RuntimeError", "Connection closed by peer", 100, reason="peer")


def stands(stand, seconds=360, step=100):
    """From second 20 on."""
    return [(20 + s, Heartbeat(step, "data", s, 120.0, stand=stand)) for s in (60, 120, seconds)]


def moves(step=100):
    return [(second, Heartbeat(step, "eval", 0.0, 120.0)) for second in range(25, 385, 5)]


def fails(failure, second=21):
    return [(second, failure), (second, Ending(failure.error))]


def steps(data_ms):
    def stats(ms):
        return RegionStats(100, host_ms=Measure(100, 100, 100 * ms, ms, {400: 100}))

    ran = Steps(0, 99, 100, EPOCH + 10, EPOCH + 20, 0, 100.0)
    return Point(ran.began, ran.ended, {STEP: stats(100.0), DATA: stats(data_ms)}, ran)


@pytest.fixture
def job(logdir):
    """Logs `usual` for each rank that `odd` does not name: values, each with its second."""

    def write(path, header, values, standing=()):
        writer = RunWriter(logdir)
        for second, value in values:
            now = EPOCH + second
            note = value if isinstance(value, Record) else job_records.encode(value, now)
            writer.write(Run(PurePath(path), header), Entry(0, now, {}, [note], standing))
        writer.close()

    def job(size, usual, odd=None, *, exits=None, trained=True, data_ms=lambda rank: 2.0):
        launch = [job_records.encode(Launch("launch", 1, EPOCH, "train"), EPOCH)]
        for rank in range(size):
            if (values := (odd or {}).get(rank, usual)) is not None:
                place = {"gpu_index": rank % 8, "gpu_uuid": uuid_of(rank), "pid": 1000 + rank}
                header = Header(
                    "job", f"node{rank // 8}", job="j", rank=rank, world_size=size, **place
                )
                start = [(20, steps(data_ms(rank))), (20, Heartbeat(100, "step", 0.0, 120.0))]
                write(f"jobs/j/rank{rank}", header, start * trained + values, launch)
        if exits:
            write("launcher", Header("launcher", "node0"), [(25, exits)])

    return job


def named(report):
    first = report().findings[0]
    return first.kind, first.cause, first.rank


def test_the_odd_one_out_is_named_with_its_line(job, report):
    job(8, stands(in_collective()), {5: stands(IN_LOADER)})
    (finding,) = (found := report()).findings
    assert found.verdict.startswith(
        "Rank 5 has been in load_shard (data.py:88) for 6 min; "
        "the other 7 wait for it in all_reduce 1,204."
    )
    assert (finding.location, finding.region, finding.figures["step"]) == (SHARD, "data", 100)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (stands(IN_LOADER), "stuck_loader"),
        (stands(IN_CODE), "stuck_code"),
        (stands(Stand(SHARD, wait="gpu", in_loop=True, gpu_drained=False)), "stuck_gpu"),
        (stands(in_collective("barrier", is_unusual=True)), "collective_mismatch"),
        (stands(in_collective(elements=5, is_unusual=True)), "collective_mismatch"),
        (stands(in_collective("barrier", in_loop=False)), "left_loop"),
        (stands(Stand(SHARD, is_idle=True)), "left_loop"),
        (stands(in_collective("barrier", in_loop=False, handling=RAISED)), "exception"),
        (stands(Stand(BACKWARD, "recv", "collective", True), step=99), "collective_mismatch"),
        ([(21, Ending())], "ended_rank"),
        ([], "silent_rank"),
        (None, "missing_rank"),
    ],
)
def test_causes_are_told_apart(job, report, size, odd, cause):
    job(size, stands(in_collective()), {1: odd})
    assert named(report) == ("hang", cause, 1)


def test_a_rank_that_raised_and_cannot_exit_is_named_with_the_line_that_raised(job, report):
    job(4, stands(Stand(handling=VICTIM)), {3: stands(Stand(handling=RAISED))})
    assert report().findings[0].location == SHARD
    assert report().verdict.startswith(
        "Rank 3 raised ValueError in load_shard (data.py:88) at step 100, and has been unable to"
    )


def test_a_rank_with_a_batch_too_many_is_the_odd_one(job, report):
    job(4, stands(in_collective("barrier", in_loop=False)), {3: stands(in_collective())})
    assert named(report) == ("hang", "collective_mismatch", 3)


def test_no_rank_is_blamed_where_all_stand_alike(job, report):
    job(4, stands(in_collective(gpu_drained=False)))
    assert named(report) == ("hang", "stuck_collective", None)
    assert "Its GPU's queue does not drain." in report().findings[0].evidence


def test_a_process_group_that_is_stuck_is_no_mismatch_with_those_that_wait_for_it(job, report):
    def in_group(name):
        return stands(in_collective(collective=Collective("all_reduce", 7, name, ranks=2)))

    job(4, in_group("data"), {1: in_group("tensor0"), 3: in_group("tensor1")})
    assert named(report) == ("hang", "stuck_collective", None)
    assert report().verdict.startswith("Ranks 0 and 2 have been in all_reduce 7")


def test_the_ranks_of_an_all_to_all_may_send_different_amounts(job, report):
    odd = stands(in_collective("all_to_all", elements=5))
    job(4, stands(in_collective("all_to_all")), {1: odd})
    assert named(report) == ("hang", "stuck_collective", None)


def test_a_hang_before_the_first_step(job, report):
    waits = Stand(BACKWARD, "init_process_group", "rendezvous")
    odd = {2: stands(Stand(SHARD, is_idle=True), step=None)}
    job(4, stands(waits, step=None), odd, trained=False)
    assert named(report) == ("hang", "before_first_step", 2)


@pytest.mark.parametrize(("state", "words"), [("stopped", "SIGSTOP"), ("alive", "keeps the GIL")])
def test_another_rank_of_its_host_tells_why_one_is_silent(job, report, state, words):
    job(2, [*stands(in_collective()), (380, Stacks(siblings=((1001, state),)))], {1: []})
    assert words in report().verdict


@pytest.mark.parametrize("waits", [in_collective(), IN_CODE])
@pytest.mark.parametrize("goes_on", [[], [(385, HangEnded(365)), (385, Heartbeat(101))]])
def test_waiting_for_a_rank_that_is_getting_on_is_no_hang(job, report, waits, goes_on):
    job(4, stands(waits) + goes_on, {0: moves()})
    assert report().findings == []


def test_a_rank_that_the_others_do_not_need_can_hang_alone(job, report):
    job(4, moves(step=900), {2: stands(IN_CODE)})
    assert named(report) == ("hang", "stuck_code", 2)


@pytest.mark.parametrize("usual", [[], stands(Stand(SHARD, is_idle=True)), moves()[-1:]])
def test_ranks_that_are_all_silent_or_idle_or_were_suspended_are_no_hang(job, report, usual):
    job(4, usual)
    assert report().findings == []


@pytest.mark.parametrize(
    ("odd", "cause"), [(stands(IN_LOADER), "stuck_loader"), ([], "silent_rank")]
)
def test_a_hang_that_ended_is_told_as_such(job, report, odd, cause):
    rest = [(385, Heartbeat(101, "step", 0.0, 120.0)), (720, Ending())]
    job(4, stands(in_collective()) + rest, {2: odd + rest})
    assert named(report) == ("hang", cause, 2)
    assert report().findings[0].cost.share == pytest.approx(0.5)
    assert "Rank 2 was " in report().verdict


def test_a_timeout_that_ends_a_hang_is_no_crash(job, report):
    timeout = Failure("DistBackendError", reason="timeout", step=100)
    dies = [(381, Heartbeat(100, None, 0.0, 120.0)), *fails(timeout, 382)]
    job(4, stands(in_collective()) + dies, {2: stands(IN_LOADER)})
    assert [(f.kind, f.rank, f.figures["ended"]) for f in report().findings] == [("hang", 2, 0)]


def test_a_process_that_lives_and_is_silent_hangs(logdir, report):
    facts = read_facts()
    header = Header("job", facts.host, job="j", rank=0, pid=os.getpid())
    values = Launch("launch", 1, facts.began, "train"), Heartbeat(7, "forward", 0.0, 0.01)
    notes = [job_records.encode(value, facts.began) for value in values]
    (writer := RunWriter(logdir)).write(
        Run(PurePath("jobs/j/r"), header), Entry(0, facts.began, {}, notes)
    )
    writer.close()
    assert named(report) == ("hang", "silent_rank", 0)


def test_the_first_failure_is_named_though_its_victims_logged_sooner(job, report):
    job(4, fails(VICTIM), {3: fails(RAISED, 23)})
    (finding,) = (found := report()).findings
    assert (finding.rank, finding.location, finding.region) == (3, SHARD, "data")
    assert found.verdict.startswith("Rank 3 ended with ValueError in load_shard (data.py:88), at")
    assert found.job.error == "ValueError"


def test_a_crash_comes_before_the_hang_that_it_causes(job, report):
    job(4, stands(in_collective()), {3: fails(RAISED)})
    assert [(f.kind, f.rank) for f in report().findings] == [("crash", 3), ("hang", 3)]


@pytest.mark.parametrize(
    ("usual", "odd", "exits", "cause"),
    [
        (fails(VICTIM), [], None, "vanished"),
        (fails(VICTIM), [(20.5, Ending())], None, "left_loop"),
        ([], [], Exits(((1000, -15), (1002, -11))), "signal"),
        ([], [], Exits(((1000, -15), (1002, -9)), 3.0), "oom_killer"),
        ([], [], Exits(((1002, -9),), 3000.0), "signal"),
        (fails(Failure("RuntimeError", reason="peer", oom_kill_ago_s=0)), [], None, "oom_killer"),
        (fails(VICTIM), [(20.5, Ending())], Exits(((1000, 1), (1002, 3))), "exit_status"),
        (fails(Failure("RuntimeError", reason="timeout"), 90), moves(), None, "collective_timeout"),
        (stands(in_collective()), moves(), Exits(((1000, -6), (1002, -15))), "collective_timeout"),
        ([], [], Exits(((1000, -15), (1002, -6))), "signal"),
    ],
)
def test_a_rank_that_went_without_an_exception(job, report, usual, odd, exits, cause):
    job(4, usual, {2: odd}, exits=exits)
    assert named(report) == ("crash", cause, 2)


@pytest.mark.parametrize(
    ("others", "ago_s", "blamed"),
    [
        (fails(VICTIM), None, ("signal", 2)),
        ([], 3.0, ("oom_killer", 2)),
        (fails(RAISED), None, ("exception", 0)),
    ],
)
def test_a_rank_that_was_killed_before_it_had_a_log(job, report, others, ago_s, blamed):
    exits = Exits(((1002, -9), (1000, -15), (1003, -15)), ago_s, ranks=(2, 0, 3))
    job(4, [], {0: others, 2: None}, exits=exits)
    assert named(report) == ("crash", *blamed)


@pytest.mark.parametrize(("exits", "cause"), [(None, "signal"), (Exits((), 0.0), "oom_killer")])
def test_a_single_process_has_its_command_s_signal(job, report, exits, cause):
    job(1, [], exits=exits)
    (finding,) = report(command_error="signal 9 (Killed)").findings
    assert (finding.kind, finding.cause, finding.figures["signal"]) == ("crash", cause, 9)


@pytest.mark.parametrize(("ago_s", "cause"), [(None, "worker_died"), (1.0, "oom_killer")])
def test_a_killed_worker_is_told_without_the_message(job, report, ago_s, cause):
    job(1, fails(Failure("RuntimeError", step=100, oom_kill_ago_s=ago_s, worker_died="Killed")))
    assert named(report) == ("crash", cause, 0)
    assert report().verdict.startswith("The run lost a DataLoader worker (Killed), at step 100")


def test_an_xid_is_a_vanished_rank_s_evidence(job, logdir, report):
    job(4, fails(VICTIM), {2: []})
    xid = Incident("xid", 2, EPOCH + 20, "Xid 79: the GPU has fallen off the bus.", 79)
    log_gpu(logdir, 25, lambda n: {"incidents": [xid] if n == 20 else None}, gpu=2, host="node0")
    assert named(report) == ("crash", "xid", 2)
    assert "Xid 79" in " ".join(report().findings[0].evidence)


@pytest.mark.parametrize(
    ("usual", "exits"),
    [(fails(Failure("KeyboardInterrupt")), None), ([], Exits(((1000, -15), (1001, -15))))],
)
def test_a_job_that_was_told_to_stop_has_not_crashed(job, report, usual, exits):
    job(2, usual, exits=exits)
    assert report().findings == []


@pytest.mark.parametrize(
    "fields", [{"step": "7"}, {"quiet_s": float("nan")}, {"stand": {"location": {}}}, {"pace": []}]
)
def test_a_malformed_heartbeat_is_skipped(job, report, fields):
    job(1, [(21, Record("heartbeat", fields))])
    assert "malformed" in report().skipped[0]


def test_512_ranks_take_one_screen_and_the_tables_show_the_outliers(job, report):
    def data_ms(rank):
        return 9.0 if rank == 77 else 2.0

    job(512, stands(in_collective()), {317: stands(IN_LOADER)}, data_ms=data_ms)
    screen = io.StringIO()
    screen.isatty = lambda: True
    terminal.show(document := report_document(report()), screen, full=True)
    head = screen.getvalue().partition("Wall time")[0]
    assert "Rank 317 has been in load_shard (data.py:88) for 6 min; the other 511 wait" in head
    assert len(head.splitlines()) <= 24
    assert len(screen.getvalue().splitlines()) <= 70
    assert [row[0] for row in document.sections["Ranks"][0].rows] == ["317", "77", "0"]
