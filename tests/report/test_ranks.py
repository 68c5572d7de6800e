import random

import pytest

from gpumond.model.probes import Resources
from gpumond.model.samples import Owner, Process
from tests.report.simulation import EPOCH, own_process, running, watch


@pytest.fixture
def train(logdir):
    """A collective in backward makes the others wait for as long as the slow rank is late."""

    def train(ranks=4, slow=2, place=None, on_gpu=True, hardware=None, ms=40):
        for number in range(ranks):
            late = {place: ms * (number == slow)}
            with running(logdir, rank=number, on_gpu=on_gpu) as rank:
                for _ in rank.timer.steps(rank.loader(100, late.get("data", 0.05))):
                    rank.cnn_step(
                        forward_ms=late.get("forward", 0),
                        backward_ms=ms * (place is not None and number != slow),
                    )
                    rank.item()
                    rank.wait(late.get("step", 0))
            if hardware:
                watch(logdir, rank, lambda second: hardware(rank, number, second))  # noqa: B023

    return train


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("place", ["data", "forward", "step"])
def test_the_late_rank_and_its_region_are_named(train, report, ranks, place, on_gpu):
    train(ranks, slow=1, place=place, on_gpu=on_gpu, ms=100)
    (finding,) = report().findings
    assert (finding.kind, finding.rank, finding.region) == ("straggler", 1, place)
    assert finding.cost.ms_per_step == pytest.approx(100, rel=0.2)


def test_ranks_that_are_alike_are_healthy_and_their_throughput_adds_up(train, report):
    train(hardware=lambda *_: {})
    job = (found := report()).job
    assert found.findings == []
    assert [rank.gpus for rank in job.ranks] == [[f"GPU {n}"] for n in range(4)]
    samples = job.throughput["samples"]
    assert samples.total == 4 * 100 * 256
    assert samples.per_second == pytest.approx(4 * 256 / job.steps.mean_ms * 1e3, rel=0.01)
    watts = sum(gpu.watts for gpu in found.gpus)
    assert samples.joules_each == pytest.approx(watts / samples.per_second)


def test_a_hot_gpu_is_the_stragglers_evidence(train, report):
    def hardware(rank, number, second):
        is_hot = number == 2 and second > 2
        return {"throttled/thermal_percent": 100, "clocks/sm_mhz": 900} if is_hot else {}

    train(place="forward", hardware=hardware)
    straggler, throttled = report().findings
    assert (straggler.kind, straggler.gpu, throttled.kind) == ("straggler", "GPU 2", "throttled")
    assert "GPU 2 is slowed by heat" in straggler.evidence[-1]
    assert "cooling" in straggler.advice


def test_so_is_a_shared_one(train, report):
    other = Process(77, 5000, 60, owner=Owner("bob", "miner"))
    train(
        place="forward",
        hardware=lambda rank, number, _: {
            "processes": [own_process(rank), other][: 1 + (number == 2)]
        },
    )
    straggler = report().findings[0]
    assert straggler.kind == "straggler"
    assert "PID 77, miner (bob)" in straggler.evidence[-1]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("waits_in", ["forward", "backward", None])
def test_evaluating_on_rank_0_only_makes_no_straggler(logdir, report, ranks, waits_in):
    for number in range(ranks):
        with running(logdir, rank=number) as rank:
            for step in rank.timer.steps(rank.loader(200)):
                if step % 50 == 49 and number == 0:
                    with rank.timer.phase("eval"):
                        rank.work(2000, 3000)
                        rank.item()
                elif step % 50 == 49:
                    with rank.timer(waits_in):
                        rank.collective(3000)
                        rank.item()
                rank.cnn_step()
        watch(logdir, rank)
    found = report()
    assert [(f.kind, f.region) for f in found.findings] == [("outside_steps", "eval")]
    assert found.job.steps.mean_ms == pytest.approx(54, rel=0.02)
    assert found.job.throughput["samples"].per_second == pytest.approx(
        ranks * 256 / 0.054, rel=0.02
    )


def test_a_rank_whose_log_ends_after_its_slow_first_steps_is_no_straggler(logdir, report):
    for number in range(3):
        with running(logdir, rank=number, on_gpu=False) as rank:
            for step in rank.timer.steps(rank.loader(3 if number == 1 else 200)):
                rank.cnn_step(forward_ms=20 * (step < 3), backward_ms=20 * (step >= 3))
    assert "straggler" not in [finding.kind for finding in report().findings]


def test_ranks_that_never_meet_have_no_straggler(logdir, report):
    for number, wait_ms in enumerate([0.05, 80]):
        with running(logdir, rank=number) as rank:
            for _ in rank.timer.steps(rank.loader(100, wait_ms)):
                rank.cnn_step()
    assert [(f.kind, f.rank) for f in report().findings] == [("input_bound", 1)]


def test_a_stall_is_placed_on_the_rank_that_pauses(logdir, report):
    for number in range(3):
        with running(logdir, rank=number, on_gpu=False) as rank:
            for step in rank.timer.steps(rank.loader(300)):
                pause_ms = 60 * (step % 30 == 29)
                if pause_ms and number == 2:
                    with rank.timer("save"):
                        rank.wait(pause_ms)
                rank.cnn_step(backward_ms=pause_ms * (number != 2))
    assert [(f.kind, f.rank, f.region) for f in report().findings] == [("stall", 2, "save")]


def test_hosts_that_each_have_a_gpu_0_give_one_report(tmp_path, report):
    for number, host in enumerate("ab"):
        began = EPOCH + number * 0.2
        with running(tmp_path / host, rank=number, gpu=0, host=host, began=began) as rank:
            for _ in rank.timer.steps(rank.loader(100)):
                rank.cnn_step()
        watch(tmp_path / host, rank, lambda _: {"power/watts": 300 + number}, host=host)  # noqa: B023
    for found in (report(tmp_path), report(tmp_path / "a", tmp_path / "b", tmp_path)):
        assert [(gpu.label, gpu.ranks, gpu.watts) for gpu in found.gpus] == [
            ("GPU 0 of a", [0], 300),
            ("GPU 0 of b", [1], 301),
        ]
        assert found.other_jobs == []


def test_loaders_that_are_late_by_turns_keep_all_waiting(logdir, report):
    chance = random.Random(0)
    waits = [[200 if chance.random() < 1 / 8 else 0.05 for _ in range(8)] for _ in range(150)]
    for number in range(8):
        with running(logdir, rank=number, on_gpu=False) as rank:
            for step in rank.timer.steps(rank.loader(150, lambda n: waits[n][number])):  # noqa: B023
                rank.cnn_step(backward_ms=max(waits[step]) - waits[step][number])
    (finding,) = report().findings
    assert finding.kind == "input_bound"
    assert finding.cost.ms_per_step == pytest.approx(report().job.steps.mean_ms - 25, rel=0.2)


def test_a_slow_card_costs_its_backward_too(logdir, report):
    for number in range(4):
        with running(logdir, rank=number) as rank:
            slowness = 1.3 if number == 2 else 1
            for _ in rank.timer.steps(rank.loader(60)):
                rank.cnn_step(180 * slowness, backward_ms=180 * (1.3 - slowness))
        hot = {"throttled/thermal_percent": 100, "clocks/sm_mhz": 1980 / 1.3}
        watch(logdir, rank, lambda _: hot if number == 2 else {})  # noqa: B023
    costs = [(finding.kind, finding.cost.ms_per_step) for finding in report().findings]
    assert costs == [(kind, pytest.approx(54, rel=0.1)) for kind in ("straggler", "throttled")]


def test_one_ranks_saving_is_one_finding(logdir, report):
    for number in range(4):
        with running(logdir, rank=number) as rank:
            for step in rank.timer.steps(rank.loader(200)):
                pause_ms = 5000 * (step % 50 == 30)
                if pause_ms and number == 0:
                    with rank.timer("save"):
                        rank.wait(pause_ms)
                rank.cnn_step(backward_ms=pause_ms * (number != 0))
        watch(logdir, rank)
    assert [(f.kind, f.rank, f.region) for f in report().findings] == [("stall", 0, "save")]


@pytest.mark.parametrize(
    ("waits", "is_told"),
    [({2: 0.5}, True), ({2: 0.16}, False), ({0: 0.5}, False), ({0: 0.5, 2: 0.5, 3: 0.5}, False)],
)
def test_a_late_rank_is_told_of_the_core_that_it_alone_lacks(logdir, report, waits, is_told):
    for number in range(4):
        use = Resources(1.0, 0.5, 16, 0, None, 0, 0.0, None, None, 0.0, waits.get(number, 0.0))
        with running(logdir, rank=number, on_gpu=False) as rank:
            for _ in rank.timer.steps(rank.loader(100, 0.05)):
                rank.tell(use)
                rank.cnn_step(forward_ms=40 * (number == 2), backward_ms=40 * (number != 2))
    (finding,) = report().findings
    assert (finding.kind, finding.rank) == ("straggler", 2)
    assert ("cores of its own" in finding.advice) == is_told
