"""Findings at a line, from simulated runs. A cost is held against the run without the fault."""

import dataclasses
from pathlib import Path

import pytest

from gpumond.client.record.marks import Sample, SourceFile
from gpumond.logs.disk.source_files import digest_of
from gpumond.model.locations import Location
from gpumond.model.probes import Compile, Loader, Optimizer, Resources, Setup, Stack
from gpumond.report.views.sections import report_document
from tests.report.simulation import running, watch

FP32 = Setup(parameters={"float32": 10**8}, autocast="off", tf32=False, capability=9)
NEXT = {"library": "torch.utils.data.dataloader.__next__", "call": "poll"}


@pytest.fixture
def train(tmp_path, report):
    """Runs `step(rank, number)`, and gives the report."""
    directories = (tmp_path / str(number) for number in range(100))

    def train(step, *, steps=200, told=(), wait_ms=0.05, watched=True, seen=None, **options):
        with running(logdir := next(directories), **options) as rank:

            def batches():
                for number in range(steps):
                    for each in told:
                        rank.tell(each)
                    with rank.at(9, activity="data", **NEXT):
                        rank.wait(wait_ms)
                    yield number

            for number in rank.timer.steps(batches()):
                step(rank, number)
        if watched and options.get("on_gpu", True):
            watch(logdir, rank, lambda _: seen or {})
        return report(logdir)

    return train


def plain(rank, _):
    rank.sampled_step()


def read_back(rank, line=20, call="item", **beneath):
    with rank.at(line, call=call, **beneath):
        rank.item()


def python_after_a_sync(ms, *lines):
    def step(rank, _):
        rank.sampled_step()
        read_back(rank)
        for line in lines or [30]:
            with rank.at(line, 25):
                rank.wait(ms / len(lines or [30]))

    return step


def saved_ms(found, mended):
    return pytest.approx(found.job.steps.mean_ms - mended.job.steps.mean_ms, rel=0.2)


def resources(**fields):
    usual = Resources(1.0, 1.5, 16, 0, None, 0, 0.0, None, None)
    return dataclasses.replace(usual, **fields)


def test_a_healthy_run_says_what_bounds_it_and_what_was_not_examined(train):
    found = train(plain)
    assert found.findings == []
    assert found.verdict.startswith("Healthy")
    assert "bound by the GPU" in found.verdict
    assert "--capture" in found.verdict


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("budget", [None, 0.0001])
def test_host_work_is_named_by_its_line_with_no_rule_for_it(train, watched, budget):
    found = train(python_after_a_sync(15), watched=watched, budget=budget)
    (finding,) = found.findings
    assert (finding.location, finding.cause) == (Location("train.py", 30, "train"), None)
    assert finding.cost.ms_per_step == saved_ms(found, train(python_after_a_sync(0)))
    assert found.verdict.startswith("The GPU waits for the code at train.py:30. Cost: 1")
    assert "item() at train.py:20" in finding.advice


def test_a_sample_that_arrives_after_the_end_of_its_step_still_counts_in_it(train):
    dumps = Stack("outside", "step", "other", True, (Location("train.py", 30, "train"),))

    def step(rank, number):
        if number:
            rank.tell(Sample(rank.now - 0.002, 30, dumps, may_be_in_step=True))
        rank.sampled_step()
        read_back(rank)
        rank.wait(30)

    (finding,) = train(step).findings
    assert (finding.location.line, finding.cost.ms_per_step) == (30, pytest.approx(30, rel=0.2))


def test_work_that_is_spread_over_a_function_counts_together(train):
    (finding,) = train(python_after_a_sync(15, *range(100, 200, 10))).findings
    assert finding.cost.ms_per_step == pytest.approx(15, rel=0.2)
    assert "train.py:25" in " ".join(finding.evidence)


def test_lines_that_are_findings_by_themselves_have_their_own_costs(train):
    found = train(python_after_a_sync(24, 100, 101, 200)).findings
    assert sorted(finding.location.line for finding in found) == [100, 101, 200]
    assert [f.cost.ms_per_step for f in found] == pytest.approx([8, 8, 8], rel=0.2)


@pytest.mark.parametrize("call", ["sum", "tensor", "tolist"])
def test_python_that_outlasts_the_gpus_queue_is_no_sync(train, call):
    def step(rank, _):
        rank.sampled_step()
        with rank.at(30, call=call):
            rank.wait(60 if call == "sum" else 200)

    (finding,) = train(step, steps=80).findings
    assert (finding.location.line, finding.cause) == (30, None)


def test_work_that_the_gpus_queue_hides_and_a_harmless_sync_are_no_findings(train):
    def step(rank, _):
        rank.sampled_step()
        with rank.at(30):
            rank.wait(20)
        read_back(rank)

    assert train(step).findings == []


@pytest.mark.parametrize(
    ("beneath", "cause"),
    [
        ({"call": "item"}, "sync"),
        ({"call": "bool"}, "sync"),
        ({"call": "cpu"}, "blocking_copy"),
        ({"call": "to"}, "pageable_copy"),
        ({"call": "", "innermost": "torch.cuda.memory.empty_cache"}, "empty_cache"),
    ],
)
def test_a_call_that_blocks_is_charged_with_the_idling_after_it(train, beneath, cause):
    def step(rank, _, *, blocks=True):
        for gpu_ms, host_ms in ((40, 5), (4, 20)):  # the second part needs the first one's lead
            rank.sampled_step(gpu_ms, host_ms)
            if blocks and gpu_ms == 40:
                read_back(rank, **beneath)

    found = train(step)
    (finding,) = found.findings
    assert (finding.kind, finding.cause, finding.location.line) == ("host_sync", cause, 20)
    assert finding.cost.ms_per_step == saved_ms(found, train(lambda r, n: step(r, n, blocks=False)))


@pytest.mark.parametrize(
    ("call", "innermost", "setting"),
    [
        ("bool", "transformers.trainer._run_epoch", "logging_nan_inf_filter=False"),
        ("bool", "transformers.trainer._run_epoch", "accelerator_config has non_blocking=True"),
        ("to", "accelerate.utils.operations.send_to_device", "DataLoaderConfiguration"),
    ],
)
def test_a_sync_within_a_framework_is_mended_by_its_settings(train, call, innermost, setting):
    def step(rank, _):
        rank.sampled_step(40, 5)
        read_back(rank, call=call, innermost=innermost)
        rank.sampled_step(4, 20)

    assert setting in train(step).findings[0].advice


@pytest.mark.parametrize(
    ("activity", "innermost", "advice"),
    [
        ("forward", "transformers.masking_utils.packed", "The sync is inside transformers."),
        ("forward", "torch_geometric.utils.num_nodes", "The sync is inside torch_geometric."),
        ("forward", "torch._tensor.__format__", "Keep the value on the GPU"),
        ("forward", "", "Keep the value on the GPU"),
        ("other", "wandb.util.json_friendly", "Keep the value on the GPU"),
    ],
)
def test_a_value_that_a_librarys_model_reads_back_is_not_the_users_to_keep(
    train, activity, innermost, advice
):
    def step(rank, _):
        rank.sampled_step(40, 5)
        read_back(rank, activity=activity, innermost=innermost)
        rank.sampled_step(4, 20)

    assert train(step).findings[0].advice.startswith(advice)


def test_a_sync_comes_before_the_wait_for_data_that_it_exposes(train):
    found = train(python_after_a_sync(0), wait_ms=12)
    assert [(f.kind, f.location.line) for f in found.findings] == [
        ("host_sync", 20),
        ("input_bound", 9),
    ]
    assert found.findings[0].cost.ms_per_step == saved_ms(found, train(plain, wait_ms=12))


def test_a_launch_bound_loop_is_not_blamed_on_the_models_call_or_its_sync(train):
    def step(rank, _):
        rank.sampled_step(gpu_ms=8)
        read_back(rank)

    told = [Setup(loader=Loader(0, False, False, None, 4))]
    (finding,) = train(step, steps=400, told=told).findings
    assert finding.title == "The GPU waits for the host to launch its kernels"
    assert finding.cost.ms_per_step == pytest.approx(14, rel=0.2)
    assert "batch than 4" in finding.advice
    assert "fused" not in finding.advice


@pytest.mark.parametrize(("update", "causes"), [("loop", ["unfused_optimizer"]), ("fused", [None])])
def test_only_an_optimizer_that_is_not_fused_is_told_to_be(train, update, causes):
    def step(rank, _):
        rank.sampled_step(gpu_ms=24)
        with rank.at(12, activity="optimizer", library="torch.optim.x", innermost="torch.optim.x"):
            rank.work(30, 1)

    found = train(step, told=[Setup(optimizer=Optimizer("AdamW", 900, update, True))]).findings
    assert [finding.cause for finding in found] == causes


@pytest.mark.parametrize("switch", ["anomaly_detection", "launch_blocking"])
def test_a_debug_switch_takes_the_idling_that_is_spread_over_the_model(train, switch):
    found = train(lambda rank, _: rank.sampled_step(host_ms=120), told=[Setup(**{switch: True})])
    (finding,) = found.findings
    assert finding.cause == switch
    assert finding.cost.ms_per_step == saved_ms(found, train(plain))


@pytest.mark.parametrize(
    ("facts", "seen", "is_found"),
    [
        ({}, {"utilization/tensor": 3}, True),
        ({}, {}, True),
        ({}, {"utilization/tensor": 30}, False),
        ({"convolution_share": 0.9}, {}, False),
        ({"autocast": "bfloat16"}, {"utilization/tensor": 3}, False),
        ({"autocast": None}, {}, False),
        ({"autocast": None}, {"utilization/tensor": 3}, True),
        ({"tf32": True}, {}, False),
        ({"capability": 6}, {}, False),
        ({"parameters": {"bfloat16": 100, "float32": 1}}, {}, False),
    ],
)
def test_fp32_is_found_only_where_tensor_cores_stand_unused(train, facts, seen, is_found):
    found = train(plain, steps=100, told=[dataclasses.replace(FP32, **facts)], seen=seen).findings
    assert [(f.kind, f.cause, f.location.line) for f in found] == [
        ("slow_kernels", "fp32", 10)
    ] * is_found
    assert all("estimated" in finding.cost.text for finding in found)


@pytest.mark.parametrize(
    ("loader", "use", "cause", "words"),
    [
        (Loader(0, False, False), {}, "few_workers", "num_workers is 0. Raise it to 4"),
        (Loader(0, False, False, is_iterable=True), {}, "few_workers", "get_worker_info()"),
        (Loader(2, True, True), {"cores": 3}, "few_workers", "num_workers is 2. Raise it to 10"),
        (Loader(2, True, True), {"cores": 3, "cpus": 6}, "few_workers", "Raise it to 6"),
        (Loader(8, True, True), {"cores": 3.9, "cpus": 4}, "cpu_limit", "4 cores"),
        (Loader(8, True, True), {"cores": 2, "cpu_quota": 2.0}, "cpu_limit", "container"),
    ],
)
def test_the_advice_on_a_slow_loader_fits_its_settings(train, loader, use, cause, words):
    told = [Setup(loader=loader), resources(**use)]
    if loader.num_workers:
        decoding = Stack("worker", "", "data", None, (Location("data.py", 88, "__getitem__"),))
        told.append(Sample(0.0, 50.0, decoding, may_be_in_step=False))
    (finding,) = train(plain, steps=60, wait_ms=190, told=told).findings
    assert (finding.kind, finding.cause) == ("input_bound", cause)
    assert words in finding.advice
    assert str(finding.location) == ("data.py:88" if loader.num_workers else "train.py:9")


def test_without_a_gpu_the_verdict_names_the_models_dearest_line_of_the_users_own(train):
    def step(rank, _):
        rank.sampled_step()
        with rank.timer("forward"), rank.at(41, 10, activity="forward", file="model.py"):
            rank.wait(22)

    found = train(step, on_gpu=False)
    assert found.findings == []
    assert "Of your own code, model.py:" in found.verdict
    assert "your own code" not in train(plain, on_gpu=False).verdict


CROWDED = {"cores": 1.0, "cpus": 1, "children_cores": 0.75, "preempted": 0.75}


def test_workers_that_take_the_loops_core_are_found_though_no_batch_is_late(train):
    told = [Setup(loader=Loader(4, True, True)), resources(**CROWDED)]
    found = train(plain, told=told, on_gpu=False)
    (finding,) = found.findings
    assert (finding.kind, finding.cause) == ("input_bound", "cpu_limit")
    assert finding.cost.share == pytest.approx(0.75, abs=0.02)


def test_a_host_that_its_workers_crowd_is_not_told_to_launch_fewer_kernels(train):
    told = [Setup(loader=Loader(4, True, True)), resources(**CROWDED)]
    found = train(lambda rank, _: rank.sampled_step(host_ms=88), told=told)
    (finding,) = found.findings
    assert (finding.kind, finding.cause) == ("input_bound", "cpu_limit")
    assert finding.cost.ms_per_step == saved_ms(found, train(plain))


@pytest.mark.parametrize(
    ("use", "on_gpu"),
    [({"preempted": 0.02}, False), ({}, True), ({"children_cores": 0.0}, True)],
    ids=["they have their own", "the GPU stays busy", "others take it from a host that is ahead"],
)
def test_a_wait_for_a_core_is_not_always_a_cost(train, use, on_gpu):
    told = [Setup(loader=Loader(4, True, True)), resources(**CROWDED | use)]
    assert train(plain, told=told, on_gpu=on_gpu).findings == []


@pytest.mark.parametrize(
    ("use", "title", "advice"),
    [
        ({"cores": 0.25, "cpus": 4}, "Other programs", "cores of its own"),
        ({"cores": 3.0, "cpus": 4}, "waits for a CPU core", "own threads or workers, in bursts"),
        ({"cores": 4.0, "cpus": 4}, "more threads", "4 cores: ask for more (--cpus-per-task"),
        ({"cores": 2.0, "cpu_quota": 2.0}, "more threads", "2 cores: ask for more (a container's"),
    ],
)
def test_a_loop_without_a_core_is_not_healthy(train, use, title, advice):
    told = [Setup(loader=Loader(4, True, True)), resources(preempted=0.75, **use)]
    (finding,) = train(plain, told=told, on_gpu=False).findings
    assert (finding.kind, finding.cause) == ("launch_bound", "cpu_limit")
    assert finding.cost.share == pytest.approx(0.75, abs=0.02)
    assert title in finding.title
    assert advice in finding.advice


@pytest.mark.parametrize("watched", [True, False])
def test_a_host_without_a_core_is_not_told_to_launch_fewer_kernels(train, watched):
    told = [resources(cores=0.25, preempted=0.75)]
    found = train(lambda rank, _: rank.sampled_step(host_ms=88), told=told, watched=watched)
    (finding,) = found.findings
    assert (finding.kind, finding.cause) == ("launch_bound", "cpu_limit")
    assert finding.cost.ms_per_step == saved_ms(found, train(plain))


def test_a_host_that_spins_in_a_sync_loses_nothing_there(train):
    found = train(python_after_a_sync(20), told=[resources(cores=0.8, preempted=0.2)])
    assert [(finding.cause, finding.location.line) for finding in found.findings] == [(None, 30)]


def test_a_slowdown_from_a_wait_for_a_core_blames_no_line(train):
    def step(rank, number):
        rank.tell(resources(preempted=0.75 * (number >= 150)))
        rank.sampled_step(host_ms=88 if number >= 150 else 22)

    (finding,) = train(step, steps=300).findings
    assert (finding.kind, finding.cause, finding.location) == ("slowdown", "cpu_limit", None)
    assert "began to use the job's cores" in finding.advice


def test_a_line_that_grows_is_named_though_the_loop_has_always_waited_for_a_core(train):
    def step(rank, number):
        rank.sampled_step(host_ms=50)
        with rank.at(30):
            rank.wait(60 * (number >= 150))

    told = [resources(cores=0.45, preempted=0.55)]
    found = train(step, steps=300, told=told, on_gpu=False).findings
    assert [(f.cause, f.location.line) for f in found if f.kind == "slowdown"] == [(None, 30)]


def test_the_wait_for_a_core_is_a_share_of_the_steps_and_not_of_the_run(train):
    told = [resources(cores=0.5, preempted=0.3, in_steps=0.5)]
    (finding,) = train(plain, told=told, on_gpu=False).findings
    assert finding.cost.share == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize(("steady_ms", "callers"), [(15, "25 and train.py:27"), (0.5, "27")])
def test_the_caller_that_grew_is_among_those_named(train, steady_ms, callers):
    def step(rank, number):
        rank.sampled_step()
        read_back(rank)
        for caller, ms in [(25, steady_ms), (27, 40 * (number >= 300))]:
            with rank.at(30, caller):
                rank.wait(ms)

    (slowdown,) = (f for f in train(step, steps=400).findings if f.kind == "slowdown")
    assert f"It is called from train.py:{callers}." in slowdown.evidence


def test_workers_that_mostly_wait_are_not_too_few(train):
    idle = Sample(0.0, 50.0, Stack("worker", "", "other", None), may_be_in_step=False)
    told = [Setup(loader=Loader(4, False, True)), idle]
    (finding,) = train(plain, steps=60, wait_ms=190, told=told).findings
    assert finding.cause is None
    assert "more cannot help" in finding.advice


@pytest.mark.parametrize("every", [8, 40])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_only_workers_that_restart_are_told_to_persist(logdir, report, every, persistent, restart):
    with running(logdir) as rank:

        def batches():
            for number in range(240):
                rank.tell(Setup(loader=Loader(14, True, persistent, 2), workers_restart=restart))
                with rank.at(9, activity="first_batch", **NEXT):
                    rank.wait(900 * (number % every == 0))
                yield number

        for _ in rank.timer.steps(batches()):
            rank.sampled_step()
    (finding,) = report().findings
    assert (finding.cause == "worker_restart") == restart
    assert ("Set it to True" in finding.advice) == (restart and not persistent)


def test_two_restarts_in_a_short_run_are_neither_chance_nor_a_leak(logdir, report):
    with running(logdir) as rank:

        def batches():
            for number in range(64):
                rank.tell(Setup(loader=Loader(14, True, False, 2), workers_restart=True))
                with rank.at(9, activity="loader_start", **NEXT):
                    rank.wait(450 * (number % 24 == 0))
                rank.tell(resources(children=14, children_mib=100 + 12.0 * number))
                yield number

        for _ in rank.timer.steps(batches()):
            rank.sampled_step()
    assert [(f.kind, f.cause) for f in report().findings] == [("input_bound", "worker_restart")]


def test_a_periodic_pause_names_its_line_and_lists_its_steps(train):
    def step(rank, number):
        python_after_a_sync(8)(rank, number)
        with rank.at(50, call="sleep"):
            rank.wait(600 * (number % 40 == 39))

    pause, each_step = train(step).findings
    assert (pause.kind, pause.location.line, each_step.location.line) == ("stall", 50, 30)
    assert "They were steps 39, 79, 119, 159 and 199." in pause.evidence


@pytest.mark.parametrize(("times", "causes"), [(2, []), (6, ["recompile"])])
def test_compiling_again_and_again_is_found_with_its_reason(train, times, causes):
    function = Location("model.py", 24, "forward")

    def step(rank, number):
        if number % 30 == 29 and number < 30 * times:
            with rank.at(10, activity="compile"):
                rank.wait(400)
            rank.tell(
                Compile(function, number, 400, True, "an input has a new size in dimension 1")
            )
        rank.sampled_step()

    found = train(step, steps=300).findings
    assert [finding.cause for finding in found] == causes
    assert all(f.location.line == 10 and "mark_dynamic" in f.advice for f in found)


def test_without_a_gpu_the_time_outside_the_model_is_what_counts(train):
    assert "bound by the model on the CPU" in train(plain, on_gpu=False).verdict
    (finding,) = train(python_after_a_sync(15), on_gpu=False).findings
    assert finding.location.line == 30
    assert finding.cost.ms_per_step == pytest.approx(15, rel=0.2)


def test_a_step_that_is_mostly_unexplained_is_not_healthy(train):
    def step(rank, _):
        rank.cnn_step()
        rank.wait(60)

    with_no_samples = train(step, on_gpu=False)
    assert with_no_samples.findings == []
    assert with_no_samples.verdict.startswith("Not explained")
    assert not report_document(with_no_samples).is_well


def test_a_late_rank_is_named_with_its_line(logdir, report):
    for number in range(3):
        with running(logdir, rank=number, on_gpu=False) as rank:
            for _ in rank.timer.steps(range(100)):
                with rank.at(7):
                    rank.wait(40 * (number == 1))
                rank.sampled_step()
                with rank.timer("allreduce"), rank.at(13, activity="collective"):
                    rank.wait(40 * (number != 1))
    finding = report().findings[0]
    assert (finding.kind, finding.rank, finding.location.line) == ("straggler", 1, 7)


def test_the_line_is_quoted_only_from_the_file_as_it_was(train, tmp_path, report):
    source = "# coding: latin-1\r\n" + "\r\n" * 28 + "    caf\xe9 = '<b>'\r\n"
    Path("train.py").write_bytes(source.encode("latin-1"))
    told = [SourceFile("train.py", digest_of(Path("train.py").read_bytes()))]
    assert train(python_after_a_sync(15), told=told).findings[0].source == "caf\xe9 = '<b>'"
    Path("train.py").write_text("\n" * 29 + "something_else()\n")
    assert report(tmp_path / "0").findings[0].source is None
    Path("train.py").unlink()
    assert report(tmp_path / "0").findings[0].location.line == 30


def test_a_leak_in_the_workers_counts_down_to_the_jobs_limit(train):
    def step(rank, number):
        rank.sampled_step()
        used = {"children_mib": 500 + 10.0 * number, "memory_used_mib": 2000 + 10.0 * number}
        rank.tell(resources(children=4, memory_limit_mib=8000, **used))

    (finding,) = train(step).findings
    assert (finding.kind, finding.cause) == ("memory_leak", "worker_memory")
    assert finding.figures == pytest.approx({"mib_per_step": 10, "steps_until_full": 400}, rel=0.05)


def test_the_workers_memory_counts_at_the_step_in_which_it_was_read(train):
    def step(rank, number):
        rank.sampled_step()
        if number % 23 == 0:
            rank.tell(resources(children=4, children_mib=500 + 10.0 * number, step=number))

    (finding,) = train(step).findings
    assert finding.figures["mib_per_step"] == pytest.approx(10)


def test_a_leak_in_the_workers_is_found_though_they_have_ended_at_the_last_reading(train):
    def step(rank, number):
        rank.sampled_step()
        rank.tell(resources(children=4, children_mib=(500 + 10.0 * number) * (number < 195)))

    assert [finding.cause for finding in train(step).findings] == ["worker_memory"]


@pytest.mark.parametrize(("steps", "kinds"), [(300, []), (3000, ["memory_leak"])])
def test_a_process_that_may_still_be_settling_has_no_leak_yet(train, steps, kinds):
    def step(rank, _):
        rank.cnn_step()
        rank.rss_mib += 0.3

    assert [finding.kind for finding in train(step, steps=steps).findings] == kinds
