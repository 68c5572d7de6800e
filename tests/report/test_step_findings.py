"""Each planted cause is the top finding, and costs what removing it saves."""

import itertools

import pytest

from tests.report.simulation import running, watch

STEPS = 200


@pytest.fixture
def train(tmp_path, report):
    """Runs a loop, and gives its report."""
    numbers = itertools.count()

    def train(step=None, *, wait_ms=0.05, steps=STEPS, watched=True, **options):
        logdir = tmp_path / str(next(numbers))
        with running(logdir, **options) as rank:
            for number in rank.timer.steps(rank.loader(steps, wait_ms)):
                rank.wait(2000 if number == 0 else 0)  # cuDNN's search, and the optimizer's state
                step(rank, number) if step else rank.cnn_step()
        if watched and options.get("on_gpu", True):
            watch(logdir, rank)
        return report(logdir)

    return train


def kinds(report):
    return [finding.kind for finding in report.findings]


def assert_top(planted, kind, *, fixed):
    assert kinds(planted)[0] == kind
    saved_ms = planted.job.steps.mean_ms - fixed.job.steps.mean_ms
    assert planted.findings[0].cost.ms_per_step == pytest.approx(saved_ms, rel=0.2)


def with_item(rank, _):
    rank.cnn_step()
    rank.item()


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("wait_ms", [0.05, 10, 25])
def test_a_wait_that_the_gpu_hides_is_healthy(train, wait_ms, watched):
    report = train(wait_ms=wait_ms, watched=watched)
    assert report.findings == []
    assert report.verdict.startswith("Healthy")
    assert report.job.steps.mean_ms == pytest.approx(54, rel=0.01)


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize("wait_ms", [45, 80, 400])
def test_a_loader_that_starves_the_gpu(train, wait_ms, on_gpu):
    planted = train(wait_ms=wait_ms, on_gpu=on_gpu)
    assert_top(planted, "input_bound", fixed=train(on_gpu=on_gpu))
    assert kinds(planted) == ["input_bound"]
    assert planted.findings[0].region == "data"


def test_workers_that_deliver_in_bursts_are_a_slow_loader_and_no_stall(train):
    planted = train(wait_ms=lambda number: 0.1 if number % 8 else 600)
    assert kinds(planted) == ["input_bound"]
    assert_top(planted, "input_bound", fixed=train())


def test_a_wait_at_each_epochs_start_is_a_stall_in_data(train):
    planted = train(wait_ms=lambda number: 0.1 if number % 50 else 1500, steps=400)
    assert [(f.kind, f.region) for f in planted.findings] == [("stall", "data")]
    assert "persistent_workers" in planted.findings[0].advice


@pytest.mark.parametrize("wait_ms", [4, 10, 25])
def test_an_item_that_exposes_the_wait_outranks_it(train, wait_ms):
    planted = train(with_item, wait_ms=wait_ms)
    assert_top(planted, "host_sync", fixed=train(wait_ms=wait_ms))
    assert kinds(planted)[1:] == (["input_bound"] if wait_ms > 4 else [])
    assert "the untimed part of the step, after 'optimizer'" in planted.findings[0].title


def test_the_region_of_the_item_is_named(train):
    def step(rank, _):
        rank.cnn_step()
        with rank.timer("log"), rank.timer("loss"):
            rank.item()

    assert train(step, wait_ms=10).findings[0].region == "log/loss"


def test_a_loader_that_no_lead_could_hide_outranks_the_item(train):
    planted = train(with_item, wait_ms=200)
    assert kinds(planted) == ["input_bound", "host_sync"]


@pytest.mark.parametrize("wait_ms", [0.05, 2])
def test_an_item_that_costs_under_five_percent_is_not_mentioned(train, wait_ms):
    assert train(with_item, wait_ms=wait_ms).findings == []


def test_a_launch_bound_loop_costs_the_gpus_idle_time(train):
    def graphed(rank, _):
        rank.work(0.1, 6)

    planted = train(lambda rank, _: rank.cnn_step(gpu_ms=6))
    assert kinds(planted) == ["launch_bound"]
    assert_top(planted, "launch_bound", fixed=train(graphed))


def test_without_the_daemon_its_cost_is_only_bounded(train):
    (finding,) = train(lambda rank, _: rank.cnn_step(gpu_ms=6), watched=False).findings
    assert (finding.kind, finding.cost.ms_per_step) == ("launch_bound", None)
    assert finding.cost.text.startswith("up to")


def test_other_work_on_the_host_that_starves_the_gpu_is_named(train):
    def step(rank, _):
        with rank.timer("augment"):
            rank.wait(70)
        rank.cnn_step()

    planted = train(step)
    assert_top(planted, "launch_bound", fixed=train())
    assert planted.findings[0].region == "augment"


def test_synchronizing_in_every_region_is_not_taken_for_launches(train):
    def step(rank, _):
        for label, gpu_ms in (("forward", 20), ("backward", 40)):
            with rank.timer(label):
                rank.work(5, gpu_ms)
                rank.item()

    assert train(step).findings == []


@pytest.mark.parametrize("watched", [True, False])
def test_a_step_with_no_regions_and_an_item_is_healthy(train, watched):
    def step(rank, _):
        rank.work(10, 50)
        rank.item()

    assert train(step, watched=watched).findings == []


def test_a_kernel_of_one_thread(train):
    def step(rank, _):
        rank.cnn_step()
        with rank.timer("scan"):
            rank.work(0.1, 200, sm=0.008)

    planted = train(step, steps=60)
    assert_top(planted, "low_sm_activity", fixed=train())
    assert planted.findings[0].region == "scan"


def pausing(every, pause_ms, label):
    def step(rank, number):
        rank.cnn_step()
        if number % every == every - 1:
            with rank.timer(label):
                rank.wait(pause_ms)

    return step


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize(("every", "pause_ms"), [(10, 300), (25, 500), (100, 4000)])
@pytest.mark.parametrize("label", ["save", None])
def test_a_periodic_pause(train, every, pause_ms, label, on_gpu):
    planted = train(pausing(every, pause_ms, label), on_gpu=on_gpu)
    assert kinds(planted) == ["stall"]
    assert_top(planted, "stall", fixed=train(on_gpu=on_gpu))
    assert planted.findings[0].region == (label or "step")
    assert planted.findings[0].figures["every_steps"] == pytest.approx(every, rel=0.1)


def test_a_pause_that_the_lead_hides_is_none(train):
    assert train(pausing(10, 55, "log")).findings == []


def test_reading_the_loss_now_and_then_is_no_stall(train):
    def step(rank, number):
        rank.cnn_step()
        if number % 10 == 0:
            rank.item()

    assert train(step).findings == []


def test_a_pause_in_a_phase_is_no_stall(train):
    def step(rank, number):
        rank.cnn_step()
        if number % 50 == 49:
            with rank.timer.phase("eval"):
                for _ in rank.timer.steps(rank.loader(40, wait_ms=100)):
                    rank.work(8, 18)

    report = train(step)
    assert [(f.kind, f.region) for f in report.findings] == [("outside_steps", "eval")]
    assert report.job.steps.mean_ms == pytest.approx(54, rel=0.02)


def test_batches_of_varying_length_are_no_stall(train):
    def step(rank, _):
        rank.cnn_step(gpu_ms=100 * rank.random.lognormvariate(0, 0.35))

    assert train(step).findings == []


def test_accumulating_by_hand_is_no_stall(train):
    def step(rank, number):
        with rank.timer("backward"):
            rank.work(10, 60)
        if number % 8 == 7:
            with rank.timer("optimizer"):
                rank.work(10, 90)

    assert train(step).findings == []


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize(("every", "pause_ms"), [(1, 150), (30, 600)])
def test_long_garbage_collections(train, every, pause_ms, on_gpu):
    def step(rank, number):
        rank.cnn_step()
        if number % every == 0:
            rank.collect_garbage(pause_ms)

    planted = train(step, on_gpu=on_gpu)
    assert_top(planted, "stall", fixed=train(on_gpu=on_gpu))
    assert "garbage collector" in planted.findings[0].title


def test_a_slow_start_is_warm_up_however_it_is_spread(train):
    def step(rank, number):
        rank.wait({1: 3000, 2: 800, 9: 2500}.get(number, 0))  # recompiling
        rank.cnn_step()

    report = train(step)
    assert report.findings == []
    assert 10 <= report.job.steps.warm_up_count <= 32
    assert report.job.steps.max_ms < 60


def test_a_budget_changes_no_finding(train):
    planted = train(wait_ms=80, budget=0.01, steps=400)
    assert_top(planted, "input_bound", fixed=train())


@pytest.mark.parametrize("watched", [True, False])
def test_long_steps_that_keep_the_gpu_busy_are_no_stall(train, watched):
    def step(rank, number):
        rank.cnn_step()
        if number % 5 == 0:
            with rank.timer("generator"):
                rank.work(25, 120)

    assert train(step, watched=watched).findings == []
    assert kinds(train(pausing(10, 300, "save"), watched=watched)) == ["stall"]


def test_work_on_the_host_after_an_item_is_named(train):
    def step(rank, _):
        rank.cnn_step()
        with rank.timer("log"):
            rank.item()
            rank.wait(15)

    planted = train(step)
    assert_top(planted, "launch_bound", fixed=train())
    assert planted.findings[0].title.endswith("work on the host, in 'log'")
    assert ".item()" in planted.findings[0].advice
    assert any("idles in 'log'" in note for note in train(step, watched=False).not_measured)


def test_a_slight_leak_comes_after_a_slow_loader(train):
    def step(rank, _):
        rank.cnn_step()
        rank.rss_mib += 0.06

    assert kinds(train(step, wait_ms=200, steps=1000)) == ["input_bound", "memory_leak"]


TIGHT_BUDGET = 1e-4  # about one step in 32 is timed


@pytest.mark.parametrize(("on_gpu", "watched"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize(("every", "pause_ms"), [(25, 500), (100, 4000), (37, 900)])
@pytest.mark.parametrize("label", ["save", None])
def test_a_budget_hides_no_pause(train, every, pause_ms, label, on_gpu, watched):
    def unlabelled(rank, number):
        rank.cnn_step()
        rank.wait(pause_ms * (number % every == every - 1))

    options = {"on_gpu": on_gpu, "watched": watched, "budget": TIGHT_BUDGET, "steps": 600}
    planted = train(pausing(every, pause_ms, label) if label else unlabelled, **options)
    forward = next(region for region in planted.job.regions if region.path == "forward")
    assert forward.host_ms.measured < forward.count / 4
    assert [(f.kind, f.region) for f in planted.findings] == [("stall", label or "step")]
    assert_top(planted, "stall", fixed=train(**options))
    assert planted.findings[0].figures["every_steps"] == pytest.approx(every, rel=0.1)


@pytest.mark.parametrize("watched", [True, False])
def test_under_a_budget_a_host_that_waits_for_the_gpu_is_no_stall(train, watched):
    def step(rank, number):
        rank.cnn_step()
        if number % 5 == 0:
            rank.item()

    assert train(step, watched=watched, budget=TIGHT_BUDGET, steps=600).findings == []


def test_under_a_budget_accumulating_by_hand_is_no_stall(train):
    def step(rank, number):
        with rank.timer("backward"):
            rank.wait(60)
        if number % 25 == 24:
            with rank.timer("optimizer"):
                rank.wait(300)

    assert train(step, on_gpu=False, budget=TIGHT_BUDGET, steps=600).findings == []
