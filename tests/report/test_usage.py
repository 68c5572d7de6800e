import pytest

from gpumond.model.samples import Owner, Process
from gpumond.report.period import Period
from gpumond.report.views.sections import report_document
from tests.report.simulation import EPOCH, log_gpu, own_process, running

ADA, BOB = Owner("ada", "python", slurm_job="7"), Owner("bob", "serve")
HOUR = {"count": 720, "interval_s": 5}


def accounts(report):
    return {
        each.name: pytest.approx((each.busy_gpu_hours, each.idle_gpu_hours, each.kwh), abs=1e-6)
        for each in report.usage.accounts
    }


def test_daemon_data_alone_gives_each_gpus_hours_and_energy(logdir, report):
    log_gpu(logdir, sample=lambda _: {"utilization": 75, "power/watts": 400}, **HOUR)
    log_gpu(logdir, sample=lambda _: {"memory_used": 0}, gpu=1, **HOUR)
    found = report()
    assert accounts(found) == {"GPU 0": (0.75, 0.25, 0.4), "GPU 1": (0, 1, 0.1)}
    assert (found.job, found.findings, found.usage.total.kwh) == (None, [], pytest.approx(0.5))
    assert found.verdict.startswith("Healthy")


def test_a_shared_gpu_is_split_by_work_and_its_idle_time_by_memory(logdir, report):
    both = [Process(1, 1000, 45, owner=ADA), Process(2, 3000, 15, owner=BOB)]
    log_gpu(
        logdir, sample=lambda _: {"utilization": 60, "power/watts": 500, "processes": both}, **HOUR
    )
    assert accounts(report(by="user")) == {"ada": (0.45, 0.1, 0.275), "bob": (0.15, 0.3, 0.225)}
    assert list(accounts(report(by="job"))) == ["Slurm job 7", "serve (bob)"]


def test_what_is_not_known_is_split_equally_or_left_to_nobody(logdir, report):
    def sample(number):
        processes = [[Process(1, owner=ADA), Process(2)], [], None][number // 240]
        return {"utilization": 100 * (number < 240), "power/watts": 300, "processes": processes}

    log_gpu(logdir, sample=sample, **HOUR)
    assert accounts(report(by="user")) == {
        "ada": (1 / 6, 0, 0.05),
        "(unknown)": (1 / 6, 1 / 3, 0.15),
        "(no process)": (0, 1 / 3, 0.1),
    }


def test_samples_between_listings_and_a_process_that_exits_are_charged(logdir, report):
    def sample(number):
        listing = {4: {"processes": [Process(1, 9, 100, owner=ADA)]}}
        listing[9] = {"processes": [], "exited": [Process(1, None, 60, last_seen=EPOCH + 8)]}
        return {"utilization": 100 * (number < 8), "power/watts": 360} | listing.get(number, {})

    log_gpu(logdir, 10, sample)
    assert accounts(report(by="user")) == {
        "ada": (8 / 3600, 0, 0.0008),
        "(no process)": (0, 2 / 3600, 0.0002),
    }


def test_a_timed_job_is_charged_under_its_name(logdir, report):
    with running(logdir, job="resnet") as rank, rank.timer("all"):
        rank.wait(20_000)
    log_gpu(logdir, 20, lambda _: {"processes": [own_process(rank)]})
    assert list(accounts(report(by="job"))) == ["resnet"]


def test_a_period_cuts_samples_and_still_knows_the_owners(logdir, report):
    work = {"utilization": 100, "power/watts": 1000, "processes": [Process(1, 9, 99, owner=ADA)]}
    log_gpu(logdir, sample=lambda _: work, **HOUR)
    found = report(by="user", period=Period(EPOCH + 1002, EPOCH + 1902))
    assert accounts(found) == {"ada": (0.25, 0, 0.25)}


def test_time_that_two_daemons_cover_counts_once(logdir, report):
    work = {"utilization": 100, "power/watts": 1000}
    log_gpu(logdir, sample=lambda _: work, **HOUR)
    log_gpu(logdir / "jobs/own", 900, lambda _: work, began=EPOCH + 3150)
    assert accounts(report()) == {"GPU 0": (1.125, 0, 1.125)}


def test_a_gap_is_neither_busy_nor_idle(logdir, report):
    for began in (EPOCH, EPOCH + 7200):
        log_gpu(logdir, sample=lambda _: {"utilization": 50}, began=began, **HOUR)
    assert accounts(report()) == {"GPU 0": (1, 1, 0.2)}
    assert "GPU 0 was watched for only 2.00 h of 3.00 h" in " ".join(report().not_measured)


def test_two_cards_that_were_each_gpu_0_are_kept_apart(logdir, report):
    for name in "ab":
        log_gpu(logdir / name, 5, lambda _: {}, uuid=f"GPU-{name * 8}-1")
    assert list(accounts(report())) == ["GPU 0 (GPU-aaaaaaaa)", "GPU 0 (GPU-bbbbbbbb)"]


def forgotten(report):
    return {
        each.name: pytest.approx((each.forgotten_gpu_hours, each.forgotten_gib_hours), abs=1e-6)
        for each in [*report.usage.accounts, report.usage.total]
    }


def alone(is_working, owner, pid=1):
    def sample(number):
        busy = 100 * is_working(number)
        return {"utilization": busy, "processes": [Process(pid, 10_240, busy, owner=owner)]}

    return sample


def test_a_forgotten_process_is_told_from_a_job_with_as_much_time_in_gaps(logdir, report):
    log_gpu(logdir, sample=alone(lambda n: n % 240 < 60, ADA), **HOUR)
    log_gpu(logdir, sample=alone(lambda n: n < 180, BOB, pid=2), gpu=1, **HOUR)
    found = report(by="user")
    assert accounts(found) == {"ada": (0.25, 0.75, 0.1), "bob": (0.25, 0.75, 0.1)}
    assert forgotten(found) == {"ada": (0, 0), "bob": (0.75, 7.5), "total": (0.75, 7.5)}
    assert forgotten(report(by="gpu"))["GPU 1"] == (0.75, 7.5)
    table = report_document(found).sections["Usage"][0]
    (bob,) = (dict(zip(table.heading, row, strict=True)) for row in table.rows if row[0] == "bob")
    assert (bob["of them forgotten"], bob["forgotten GiB-hours"]) == ("0.750", "7.50")
    assert bob["busy"] == "25%"


def test_memory_that_is_forgotten_beside_a_busy_neighbour_counts(logdir, report):
    both = [Process(1, 1024, 100, owner=ADA), Process(2, 20_480, 0, owner=BOB)]
    log_gpu(logdir, sample=lambda _: {"utilization": 100, "processes": both}, **HOUR)
    assert forgotten(report(by="user")) == {"ada": (0, 0), "bob": (0, 20), "total": (0, 20)}


def test_memory_that_is_forgotten_beside_a_desktop_counts(logdir, report):
    both = [Process(1, 300, 2, compute=False, owner=ADA), Process(2, 20_480, 0, owner=BOB)]
    log_gpu(logdir, sample=lambda _: {"utilization": 2, "processes": both}, **HOUR)
    assert forgotten(report(by="user"))["bob"] == (0.98, 20)


@pytest.mark.parametrize("own_utilization", [None, 0])
def test_a_process_that_may_be_doing_the_work_is_not_forgotten(logdir, report, own_utilization):
    light = {"utilization": 1, "processes": [Process(1, 9000, own_utilization, owner=ADA)]}
    log_gpu(logdir, sample=lambda _: light, **HOUR)
    assert forgotten(report(by="user"))["ada"] == (0, 0)


def test_pauses_of_different_processes_or_around_unwatched_time_do_not_add_up(logdir, report):
    log_gpu(logdir, sample=lambda n: alone(lambda _: 0, ADA, pid=n // 240)(n), **HOUR)
    for began in (EPOCH, EPOCH + 7200):
        log_gpu(logdir, 240, alone(lambda _: 0, BOB), gpu=1, began=began, interval_s=5)
    assert forgotten(report(by="user"))["total"] == (0, 0)


def test_each_account_has_its_busy_share_of_the_time_that_was_measured(logdir, report):
    for gpu, busy in enumerate([80, 20, None]):
        log_gpu(logdir, 10, lambda _, busy=busy: {"utilization": busy}, gpu=gpu)
    usage = report().usage
    shares = [each.busy_percent for each in [*usage.accounts, usage.total]]
    assert shares == pytest.approx([80, 20, None, 50])
    assert usage.accounts[2].forgotten_gpu_hours is None
