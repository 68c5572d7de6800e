import contextlib

import pytest

from tests.report.simulation import log_gpu, running, watch
from tests.standins.cuda import OutOfMemoryError, uuid_of


@pytest.fixture
def train(logdir, report):
    def train(after=lambda rank, number: None, steps=300, weights_mib=2000, **options):
        with running(logdir, **options) as rank, contextlib.suppress(OutOfMemoryError):
            rank.cuda.allocate(weights_mib)
            for number in rank.timer.steps(rank.loader(steps)):
                with rank.timer("forward"):
                    rank.cuda.allocate(8000)
                    rank.work(8, 18)
                with rank.timer("backward"):
                    rank.work(14, 36)
                    rank.cuda.allocate(-8000 + 4000 * (number == 0))
                after(rank, number)
        train.rank = rank
        return report()

    return train


def test_tensors_that_are_kept_give_their_rate_region_and_steps_left(train):
    def keep(rank, _):
        with rank.timer("metrics"):
            rank.cuda.allocate(12)

    (leak,) = train(keep).findings
    assert (leak.kind, leak.region, leak.gpu) == ("memory_leak", "metrics", "GPU 0")
    assert leak.figures["mib_per_step"] == pytest.approx(12)
    left_mib = 81_920 - (2000 + 4000 + 300 * 12 + 8000)
    assert leak.figures["steps_until_full"] == pytest.approx(left_mib / 12, rel=0.01)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_host_memory_that_is_kept(train, on_gpu):
    def keep(rank, _):
        rank.rss_mib += 3

    (leak,) = train(keep, on_gpu=on_gpu).findings
    assert (leak.kind, leak.region, leak.gpu) == ("memory_leak", "step", None)
    assert leak.figures["mib_per_step"] == pytest.approx(3)
    assert leak.figures["steps_until_full"] > 0


def test_a_leak_shows_through_noise(train):
    def keep(rank, number):
        rank.rss_mib = 2000 + 2 * number + rank.random.uniform(0, 100)

    (leak,) = train(keep, steps=600).findings
    assert leak.figures["mib_per_step"] == pytest.approx(2, rel=0.2)


def test_a_leak_shows_past_a_spike_that_is_higher_than_all_of_it(logdir, report):
    with running(logdir) as rank:
        for number in rank.timer.steps(range(100)):
            rank.rss_mib = 2000 + 2 * number + 5000 * (number == 40)
            rank.work(2100, 2000)
    assert [f.figures["mib_per_step"] for f in report().findings if f.kind == "memory_leak"] == [2]


@pytest.mark.parametrize(
    "rss_mib",
    [
        lambda n: 2000 + 1000 * (n > 150),  # one jump
        lambda n: 2000 + 20 * min(n, 100),  # a cache that fills
        lambda n: 2000 + 300 * n**0.3,  # ever more slowly
        lambda n: 2000 + 10 * (n % 60),  # each epoch frees it
        lambda n: 2000 + 0.05 * n,  # too little to tell
    ],
)
def test_growth_that_is_no_leak(train, rss_mib):
    assert train(lambda rank, n: setattr(rank, "rss_mib", rss_mib(n))).findings == []


def test_reading_a_mapped_data_set_is_no_leak(train):
    def read(rank, _):
        rank.rss_mib, rank.shared_mib = rank.rss_mib + 30, rank.shared_mib + 30

    assert train(read).findings == []


def test_memory_near_the_limit(train):
    (finding,) = train(weights_mib=66_000).findings
    assert finding.kind == "memory_pressure"
    assert finding.figures["share_of_memory"] == pytest.approx(78_000 / 81_920)


def test_another_process_brings_the_limit_nearer(train, logdir, report):
    assert train(weights_mib=30_000).findings == []
    watch(logdir, train.rank, lambda second: {"memory_used": 79_000})
    assert [finding.kind for finding in report().findings] == ["memory_pressure"]


def test_a_process_that_leaves_the_card_during_the_start_up_does_not(logdir, report):
    with running(logdir) as rank:
        with rank.timer("load"):
            rank.wait(8000)
        rank.cuda.allocate(9000)
        for _ in rank.timer.steps(rank.loader(600)):
            rank.cnn_step()
    watch(logdir, rank, lambda second: {"memory_used": 79_000} if second < 5 else {})
    found = report()
    assert (found.findings, found.gpus[0].peak_memory_mib) == ([], 79_000)


@pytest.mark.parametrize(("step", "found"), [(0, []), (100, ["memory_pressure"])])
def test_allocator_retries_count_after_the_first_step(train, step, found):
    def retry(rank, number):
        rank.cuda.retries += 3 * (number == step)

    assert [finding.kind for finding in train(retry).findings] == found


def crash(rank, number):
    if number == 250:
        with rank.timer("loss"), rank.timer("softmax"):
            raise OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB. GPU 0 has")


def test_running_out_of_memory_names_the_region(train):
    (finding,) = train(crash).findings
    assert (finding.kind, finding.region) == ("memory_pressure", "loss/softmax")
    assert finding.evidence[0] == "At step 250: CUDA out of memory. Tried to allocate 9.00 GiB."


def test_a_leak_outranks_the_crash_that_it_caused(train):
    report = train(lambda rank, number: (rank.cuda.allocate(250), crash(rank, number)))
    assert [finding.kind for finding in report.findings] == ["memory_leak", "memory_pressure"]


@pytest.mark.parametrize(
    "grown_mib",
    [
        lambda n: 4 + 800 * (n == 300),  # beside one jump
        lambda n: 4 * (n > 400),  # from halfway
        lambda n: 800 * (n % 200 == 199),  # at each evaluation
    ],
)
def test_leaks_that_are_no_straight_line(train, grown_mib):
    (leak,) = train(lambda rank, n: rank.cuda.allocate(grown_mib(n)), steps=1000).findings
    assert leak.figures["mib_per_step"] == pytest.approx(4, rel=0.25)


@pytest.mark.parametrize("watched", ["ab", "a", ""])
@pytest.mark.parametrize("kind", ["memory_leak", "memory_pressure"])
def test_on_several_hosts_a_findings_gpu_is_one_of_the_reports(logdir, report, kind, watched):
    for number, host in enumerate("ab"):
        with running(logdir / host, rank=number, gpu=0, host=host) as rank:
            rank.cuda.allocate(78_000 if (host, kind) == ("b", "memory_pressure") else 2000)
            for _ in rank.timer.steps(rank.loader(200)):
                rank.cnn_step()
                rank.cuda.allocate(12 * ((host, kind) == ("b", "memory_leak")))
        if host in watched:  # the stand-in gives each host's GPU 0 the same UUID
            watch(logdir / host, rank, host=host, uuid="GPU-a" if host == "a" else uuid_of(0))
    (finding,) = report().findings
    assert (finding.kind, finding.rank) == (kind, 1)
    assert "GPU 0 of b" in finding.title + finding.evidence[0]
    assert finding.gpu == ("GPU 0 of b" if "b" in watched else None)
    assert finding.gpu in [None, *(gpu.label for gpu in report().gpus)]


def test_a_findings_gpu_has_the_daemons_number(logdir, report):
    """In a container, the job's GPU 0 is the host's GPU 3."""
    with running(logdir / "job", host="pod") as rank:
        rank.cuda.allocate(78_000)
        for _ in rank.timer.steps(rank.loader(100)):
            rank.cnn_step()
    log_gpu(logdir, 9, lambda _: {"utilization": 99}, gpu=3, uuid=uuid_of(0))
    assert (
        [f.gpu for f in report().findings] == [g.label for g in report().gpus] == ["GPU 3 of node"]
    )
