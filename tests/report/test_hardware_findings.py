import pytest

from gpumond.model.samples import Incident, Owner, Process
from gpumond.report.analyse.hardware import SampleSums
from gpumond.report.build import Request, build_report
from tests.report.simulation import EPOCH, log_gpu, own_process, running, watch

BOB = Owner("bob", "python", slurm_job="41")


@pytest.fixture
def rank(logdir):
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(400)):
            rank.cnn_step()
    return rank


def test_a_busy_card_at_its_power_limit_is_healthy(logdir, rank, report):
    watch(logdir, rank, lambda _: {"throttled/power_percent": 100, "clocks/sm_mhz": 1450})
    assert report().findings == []
    assert report().gpus[0].throttled_percent["power"] == 100


@pytest.mark.parametrize(("cause", "word"), [("thermal", "heat"), ("hardware", "brake")])
def test_throttling_costs_what_the_clock_lost(logdir, rank, report, cause, word):
    slowed = {f"throttled/{cause}_percent": 100, "clocks/sm_mhz": 1485}
    watch(logdir, rank, lambda second: slowed if second > 1 else {})
    (finding,) = report().findings
    assert (finding.kind, finding.gpu) == ("throttled", "GPU 0")
    assert word in finding.title
    assert finding.cost.share == pytest.approx(0.25, rel=0.02)


def test_a_card_that_was_never_seen_at_full_speed_has_no_cost_invented(logdir, rank, report):
    watch(logdir, rank, lambda _: {"throttled/thermal_percent": 100, "clocks/sm_mhz": 900})
    assert report().findings[0].cost.share is None


@pytest.mark.parametrize(
    ("other", "share"),
    [
        (Process(7, 500, 48, owner=BOB), 0.48),
        (Process(7, 500, None, owner=BOB), None),  # through nvidia-smi
        (Process(7, 30_000, 0, owner=BOB), None),
    ],
)
def test_another_process_on_the_card(logdir, rank, report, other, share):
    watch(logdir, rank, lambda _: {"processes": [own_process(rank), other]})
    (finding,) = report().findings
    assert finding.kind == "shared_gpu"
    assert "PID 7, python (bob, Slurm job 41)" in finding.evidence[0]
    assert finding.cost.share == (share and pytest.approx(share))


@pytest.mark.parametrize("other", [Process(7, 500, 0), Process(7, 500, 20, compute=False)])
def test_a_small_idle_process_or_a_display_is_no_finding(logdir, rank, report, other):
    watch(logdir, rank, lambda _: {"processes": [own_process(rank), other]})
    assert report().findings == []


@pytest.mark.parametrize(("count", "found"), [(1, []), (2, ["shared_gpu"])])
def test_in_a_container_processes_are_counted(logdir, rank, report, count, found):
    processes = [Process(70 + number, 9000, 50) for number in range(count)]
    watch(logdir, rank, lambda _: {"processes": processes}, host="the node itself")
    assert [finding.kind for finding in report().findings] == found
    assert report().gpus[0].ranks == [0]


def xid(second, code=79, count=1):
    return {"incidents": [Incident("xid", 0, EPOCH + second, f"Xid {code}.", code, count)]}


def test_a_fault_comes_first_and_is_counted(logdir, rank, report):
    hot = {"throttled/thermal_percent": 100}
    watch(logdir, rank, lambda second: hot | (xid(second, 48, 2) if second in (5, 9) else {}))
    fault, _ = report().findings
    assert (fault.kind, fault.title) == ("gpu_fault", "GPU 0 had a fault: Xid 48")
    assert [(each.code, each.count) for each in report().gpus[0].incidents] == [(48, 4)]


@pytest.mark.parametrize("code", [13, 31, 43, 45, 68, 109])
def test_an_applications_error_is_listed_and_is_no_fault_of_the_gpu(logdir, report, code):
    log_gpu(logdir, 9, lambda n: {"utilization": 99} | (xid(n, code) if n == 5 else {}))
    assert report().findings == []
    assert [incident.code for incident in report().gpus[0].incidents] == [code]


def test_each_xid_keeps_its_time_and_kind_and_only_a_fault_is_named(logdir, rank):
    codes = {3: 31, 5: 48, 9: 31}
    watch(logdir, rank, lambda second: xid(second, codes[second]) if second in codes else {})
    found, account = build_report(Request([logdir]))
    assert [finding.title for finding in found.findings] == ["GPU 0 had a fault: Xid 48"]
    xids = [(x.code, x.wall_time - EPOCH, x.is_application_error) for x in account.gpus[0].xids]
    assert xids == [(31, 3, True), (48, 5, False), (31, 9, True)]


@pytest.mark.parametrize(
    ("second", "code", "error", "kinds"),
    [
        (95, 31, "status 1", ["crash"]),
        (95, 31, None, []),
        (5, 31, "status 1", []),
        (95, 45, "status 1", []),
    ],
)
def test_an_applications_error_is_tied_to_a_failed_command(
    logdir, report, second, code, error, kinds
):
    log_gpu(logdir, 100, lambda n: {"utilization": 99} | (xid(n, code) if n == second else {}))
    findings = report(command_error=error).findings
    assert [finding.kind for finding in findings] == kinds
    assert all("application's error on GPU 0: Xid 31" in finding.title for finding in findings)


def test_an_xid_that_programs_outlive_casts_no_doubt_on_results(logdir, report):
    log_gpu(logdir, 9, lambda n: {"utilization": 99} | (xid(n, 63) if n == 5 else {}))
    assert report().findings[0].cost.text.startswith("none so far")


def test_the_mps_servers_work_is_its_clients(logdir, report):
    server = Process(5, 30, 90, owner=Owner("root", "nvidia-cuda-mps"))
    processes = [server, Process(7, 9000, None, owner=BOB)]
    log_gpu(logdir, 36, lambda _: {"utilization": 90, "processes": processes})
    (row,) = report(by="user").usage.accounts
    assert (row.name, row.busy_gpu_hours) == ("bob", pytest.approx(0.009))


def test_many_processes_are_all_followed_and_those_that_left_are_bounded():
    sums, lasting = SampleSums(), [Process(pid) for pid in range(500)]
    for number in range(100):
        sums.add_listing([*lasting, *(Process(1000 + 50 * number + n) for n in range(50))], 1.0)
    assert {sums.processes[process.pid].present_s for process in lasting} == {100}
    assert len(sums.processes) < 2000


def test_a_fault_of_another_gpu_or_of_another_time_is_not_the_jobs(logdir, rank, report):
    log_gpu(logdir, 30, xid, gpu=1)
    log_gpu(logdir, 200, lambda n: xid(n - 100) if n in (50, 150) else {}, began=EPOCH - 100)
    assert [finding.kind for finding in report().findings if finding.kind == "gpu_fault"] == []


def test_a_fault_that_is_logged_after_the_crash_is_the_jobs(logdir, report):
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(200)):
            rank.cnn_step()
        rank.fall_silent()
    log_gpu(logdir, 40, lambda n: {"utilization": 99} | (xid(n) if n == 25 else {}))
    assert report().verdict.startswith("The run was killed, or hangs. GPU 0 had a fault: Xid 79.")


def test_a_gpu_that_is_lost_has_no_figures_invented(logdir, report):
    silent = dict.fromkeys(("utilization", "power/watts", "memory_used")) | {"health/up": 0}
    log_gpu(logdir, 60, lambda _: silent)
    found = report()
    assert (found.findings[0].kind, found.gpus[0].down_s) == ("gpu_fault", 60)
    assert found.gpus[0].utilization is found.gpus[0].energy_joules is None
    assert found.usage.total.busy_gpu_hours is found.usage.total.kwh is None


def test_an_alert_is_not_a_second_fault(logdir, report):
    alert = Incident("alert_firing", 0, EPOCH + 1, "Alert", 79, alert="xid")
    log_gpu(logdir, 3, lambda _: {"incidents": [alert], "utilization": 99})
    assert report().findings == []


def test_memory_held_with_no_work(logdir, report):
    holder = {"processes": [Process(7, 10_000, 0, owner=BOB)]}
    log_gpu(
        logdir, 2000, lambda n: holder | {"utilization": 90 * (not 100 <= n < 460)}, interval_s=5
    )
    (finding,) = report().findings
    assert (finding.kind, finding.figures["idle_s"]) == ("idle_allocation", 1800)
    assert finding.cost.text == "30.0 min of the GPU, and 50.0 Wh"
    assert "bob" in finding.evidence[1]


@pytest.mark.parametrize(
    "sample",
    [
        lambda n: {"memory_used": 4, "processes": []},
        lambda n: {"processes": [Process(7, 2000, compute=False)]},
        lambda n: {"utilization": 50 * (n % 100 == 0)},
        lambda n: {"utilization": None},  # MIG
    ],
)
def test_what_is_not_idle_memory(logdir, report, sample):
    log_gpu(logdir, 1000, sample)
    assert report().findings == []


def test_compiling_before_the_first_step_is_not_idle_memory(logdir, report):
    with running(logdir) as rank:
        for number in rank.timer.steps(rank.loader(100)):
            rank.wait(400_000 * (number == 0))
            rank.cnn_step()
    watch(logdir, rank)
    assert report().findings == []


def test_a_job_that_timed_no_gpu_is_joined_by_its_pid(logdir, report):
    with running(logdir, on_gpu=False) as rank:
        for _ in rank.timer.steps(rank.loader(200)):
            rank.cnn_step()
    log_gpu(logdir, 9, lambda _: {"utilization": 90})
    log_gpu(logdir, 9, lambda _: {"utilization": 90, "processes": [own_process(rank)]}, gpu=1)
    assert [gpu.index for gpu in report().gpus] == [1]


def test_a_job_that_hangs_lasts_for_as_long_as_it_holds_its_gpu(logdir, report):
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(200)):
            rank.cnn_step()
        rank.fall_silent()
    rank.now = 2000
    watch(logdir, rank, lambda second: {"processes": [], "memory_used": 0} if second >= 900 else {})
    found = report()
    assert found.verdict.startswith("The run stayed on its GPU for 14.8 min after its last region.")
    assert [finding.kind for finding in found.findings] == ["idle_allocation"]
    assert found.job.wall.total_s == found.gpus[0].watched_s == 900


@pytest.mark.parametrize(("save_s", "found"), [(25, []), (400, ["idle_allocation"])])
def test_idling_in_a_phase_counts_only_when_long_and_names_it(logdir, report, save_s, found):
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(200)):
            rank.cnn_step()
        with rank.timer.phase("save"):
            rank.wait(save_s * 1e3)
    watch(logdir, rank)
    assert [finding.kind for finding in report().findings] == ["outside_steps", *found]
    assert all("'save'" in finding.evidence[-1] for finding in report().findings)


def test_a_neighbour_that_left_during_the_start_up_is_none(logdir, report):
    with running(logdir) as rank:
        rank.wait(30e3)
        for _ in rank.timer.steps(rank.loader(12)):
            rank.cnn_step()
    other = Process(1, memory_mib=9000, utilization=90, owner=Owner("bob", "python"))
    watch(logdir, rank, lambda second: {"processes": [other]} if second < 25 else {})
    assert report().gpus[0].during == "all"
    assert report().findings == []


def test_a_pause_before_the_steps_is_not_in_their_utilization(logdir, report):
    """The driver's figure trails the GPU, so it still shows the pause when the steps have begun."""
    with running(logdir) as rank:
        for _ in rank.timer.steps(range(20)):
            rank.work(50, 50)
        with rank.timer.phase("save"):
            rank.wait((29.95 - rank.now) * 1e3)
        for _ in rank.timer.steps(range(60)):
            rank.work(50, 50)
    watch(logdir, rank, lambda second: {"utilization": 90} if second == 30 else {})
    (gpu,) = report().gpus
    assert (gpu.during, gpu.utilization) == ("training", pytest.approx(100, abs=0.5))


def test_it_says_why_a_list_of_processes_from_the_start_up_is_not_enough(logdir, rank, report):
    watch(logdir, rank, lambda second: {"processes": None} if second else {})
    (note,) = (note for note in report().not_measured if "processes on GPU 0" in note)
    assert "start-up" in note


def test_a_gpu_that_the_job_uses_without_timing_it_is_the_jobs_too(logdir, rank, report):
    watch(logdir, rank)
    working, context = own_process(rank), own_process(rank, memory_mib=500, utilization=0)
    log_gpu(logdir, 25, lambda _: {"utilization": 50, "processes": [working]}, gpu=1)
    log_gpu(logdir, 25, lambda _: {"processes": [context]}, gpu=2)
    assert [gpu.index for gpu in report().gpus] == [0, 1]
