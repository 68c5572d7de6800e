"""The sampler on real stacks. A loop runs until it has been sampled, not for some time."""

import collections
import dataclasses
import gc
import itertools
import json
import os
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from gpumond.client import Timer
from gpumond.client.aggregate.probed import ProbeSums
from gpumond.client.probes import frames
from gpumond.client.probes.bytecode import called_at
from gpumond.client.probes.health.start_up import StartUp
from gpumond.client.probes.sampling import core_wait
from gpumond.client.probes.sampling.compiles import CompileWatch
from gpumond.client.probes.sampling.resources import ResourceMeter
from gpumond.client.probes.sampling.setup import SetupWatch
from gpumond.client.probes.stacks import Folder
from gpumond.client.process.limits import Cgroups
from gpumond.client.process.threads import stack_of
from gpumond.logs.entries import Entry, Record
from gpumond.logs.records import job_records
from gpumond.model.errors import SettingError
from gpumond.model.locations import Location
from gpumond.model.probes import Loader, Resources, Stack, StackTime, folded
from gpumond.report.analyse.probe_log import busiest_line, ms_of
from gpumond.report.build import Request, build_report
from tests.client.support import run_program, timer_on
from tests.standins import cuda as standin
from tests.support.daemons import run
from tests.support.waiting import wait_until


def sampled(timer, iterable, is_enough):
    """Steps, until `is_enough(stacks)` holds of those that the log has."""
    deadline = time.monotonic() + 60
    for number, batch in enumerate(timer.steps(iterable)):
        yield batch
        if number % 16 == 15:
            timer.flush()
            if is_enough(rank_of(timer)):
                return
            assert time.monotonic() < deadline


def rank_of(timer):
    return build_report(Request([Path("runs")]))[1].lead


def stack_here():
    return Folder().fold(stack_of(threading.get_ident())[3:])


class Spy:
    """Each of its calls gives the name that the caller's bytecode has for it."""

    def item(self, *args, **kwargs):
        frame = sys._getframe(1)
        Spy.name = called_at(frame.f_code, frame.f_lasti)
        return True

    to = __bool__ = __getitem__ = item


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("x.item()", "item"),
        ("[x][0].to('a', b=len([1]))", "to"),
        ("x.to(*[1], **{'a': 2})", "to"),
        ("x.to('a' if flag else 'b')", "to"),
        ("y = 1 + x.item(\n3)", "item"),
        ("plain(1, 2)", "plain"),
        ("x[3]", "__getitem__"),
        ("if x: pass", "bool"),
    ],
)
def test_a_call_that_has_no_frame_is_named_from_the_bytecode(code, name):
    exec(code, {"x": Spy(), "flag": True, "plain": Spy().item})
    assert Spy.name == name


def test_a_stack_folds_to_the_users_lines_and_knows_what_torch_is_doing():
    seen = {}

    class Net(nn.Linear):
        def forward(self, x):
            seen.setdefault("forward", stack_here())
            return super().forward(x)

    def collate(_):
        Net(1, 1)(torch.ones(1))  # as a transform
        seen["data"] = seen.pop("forward")
        return torch.ones(1)

    model = Net(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: seen.update(optimizer=stack_here()))
    model.weight.register_hook(lambda _: seen.update(backward=stack_here()))
    for x in DataLoader([0], collate_fn=collate):
        model(x).sum().backward()
        optimizer.step(lambda: None)
    assert {name: stack.activity for name, stack in seen.items()} == {name: name for name in seen}
    assert len(seen) == 4
    assert {line.file for stack in seen.values() for line in stack.own[:2]} == {__file__}


def test_an_installed_package_is_the_users_only_if_it_holds_the_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_own_packages", set())
    code = "def call(then):\n    return then()"
    calls = {}
    for name in ("mine", "einops", "lightning"):
        exec(compile(code, f"{tmp_path}/site-packages/{name}/a.py", "exec"), space := {})
        calls[name] = space["call"]
    calls["lightning"](lambda: calls["mine"](lambda: frames.note_loop(sys._getframe())))
    is_own = {name: call(lambda: frames.is_own(sys._getframe(1))) for name, call in calls.items()}
    assert is_own == {"mine": True, "einops": False, "lightning": False}


def test_the_queue_is_asked_without_harm_to_a_capture_or_another_gpu():
    cuda = standin.Cuda(devices=2, in_use=[1])
    cuda.thread.device = 1

    def has_both(rank):
        return {stack.is_queue_empty for stack in rank.steps.stacks} >= {True, False}

    with timer_on(find_cuda=cuda.finder())(logdir="runs") as timer:
        for _ in sampled(timer, itertools.count(), has_both):
            cuda.launch(5)
            with cuda.capture():
                time.sleep(0.01)
    assert cuda.violations == []


def test_the_sampler_keeps_no_tensor_alive_and_gives_the_switch_interval_back():
    interval, kept = sys.getswitchinterval(), []

    def step():
        tensor = torch.ones(1)
        kept.append(weakref.ref(tensor))
        sum(1 for _ in range(100_000))

    gc.disable()
    try:
        with Timer(logdir="runs") as timer:
            for _ in sampled(timer, itertools.count(), lambda rank: rank.lines):
                step()
        assert not any(each() is not None for each in kept)
    finally:
        gc.enable()
    assert sys.getswitchinterval() == interval


@pytest.mark.parametrize("how", ["option", "variable"])
def test_stacks_can_be_turned_off(monkeypatch, how):
    if how == "variable":
        monkeypatch.setenv("GPUMOND_STACKS", "0")
    with Timer(logdir="runs", **{"stacks": False} if how == "option" else {}) as timer:
        for _ in sampled(timer, itertools.count(), lambda rank: rank.probes.resources):
            time.sleep(0.01)
    assert not rank_of(timer).steps.stacks
    with pytest.raises(SettingError, match="True or False"):
        Timer(stacks="no")


def slow_sample(_):
    time.sleep(0.02)
    return 0


def test_workers_are_sampled_while_the_loop_waits_and_their_resources_are_the_jobs():
    loader = DataLoader(range(10**6), 3, num_workers=1, collate_fn=slow_sample)

    def knows_all(rank):
        return rank.probes.workers and rank.probes.loader and rank.probes.resources

    with Timer(logdir="runs") as timer:
        list(sampled(timer, loader, knows_all))
    probes = rank_of(timer).probes
    assert Location(__file__, slow_sample.__code__.co_firstlineno + 1, "slow_sample") in {
        stack.location for stack in probes.workers
    }
    assert probes.loader == Loader(1, False, False, 2, 3)
    assert probes.resources.children >= 1
    assert probes.resources.cpus == len(os.sched_getaffinity(0))


class Listed:
    """Its time goes to an operation in which Python keeps the GIL, with no call after it."""

    known = list(range(10**5))  # noqa: RUF012

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return -1 in self.known


class Streamed(IterableDataset):
    def __iter__(self):
        while True:
            yield -1 in Listed.known


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "method"),
    [
        (Listed(), "__getitem__"),
        (Subset(Listed(), range(10**6)), "__getitem__"),
        (Streamed(), "__iter__"),
    ],
    ids=["map", "subset", "iterable"],
)
def test_a_data_set_that_keeps_the_gil_is_named_and_not_the_loop(dataset, method, workers):
    def loading(rank):
        stacks = rank.probes.workers if workers else rank.steps.stacks
        return {stack: time for stack, time in stacks.items() if stack.activity == "data"}

    def is_enough(rank):
        return sum(time.samples for time in loading(rank).values()) >= 20

    with Timer(logdir="runs") as timer:
        list(sampled(timer, DataLoader(dataset, 16, num_workers=workers), is_enough))
    assert busiest_line(loading(rank_of(timer))).function == method


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_function_without_a_frame_is_not_taken_for_the_data_set(workers):
    class Repeated(Listed):
        row = torch.zeros(10**5)

        def __getitem__(self, index):
            return self.row

    def loading(rank):
        stacks = rank.probes.workers if workers else rank.steps.stacks
        return {stack: time for stack, time in stacks.items() if stack.activity == "data"}

    def is_enough(rank):
        return sum(time.samples for time in loading(rank).values()) >= 20

    loader = DataLoader(Repeated(), 64, num_workers=workers, collate_fn=torch.stack)
    with Timer(logdir="runs") as timer:
        collections.deque(sampled(timer, loader, is_enough), maxlen=0)
    line = busiest_line(loading(rank_of(timer)))
    assert line is None or line.function != "__getitem__"


def test_a_graph_that_torch_generated_counts_as_torch():
    stacks = []

    def look(x):
        frames = stack_of(threading.get_ident())
        names = [frame.f_code.co_name for frame in frames]
        stacks.append(Folder().fold(frames[names.index("look") + 1 :]))
        return x

    graph = torch.fx.Graph()
    graph.output(graph.call_function(look, (graph.placeholder("x"),)))
    torch.fx.GraphModule(torch.nn.Module(), graph)(torch.ones(1))
    assert stacks[0].innermost == "torch.fx.graph_module.forward"


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    """Lets seconds pass, in which the loop's thread and autograd's each run and wait so long."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(core_wait, "time", clock)
    monkeypatch.setattr(core_wait, "_TASKS", tmp_path)
    names = {threading.get_native_id(): "python", 1: "pt_autograd_0", 2: "pt_data_pin"}
    sums_s = torch.full((len(names), 2), 100.0)

    def passing(seconds, loop=(0, 0), autograd=(0, 0)):
        clock.now += seconds
        sums_s.add_(torch.tensor([loop, autograd, (0, seconds)]))
        for (task, name), (ran_s, waited_s) in zip(names.items(), sums_s.tolist(), strict=True):
            (directory := tmp_path / str(task)).mkdir(exist_ok=True)
            (directory / "comm").write_text(f"{name}\n")
            (directory / "schedstat").write_text(f"{ran_s * 1e9:.0f} {waited_s * 1e9:.0f} 7\n")

    passing(0)
    return passing


def test_only_the_wait_for_a_core_within_steps_counts(kernel):
    wait, own = core_wait.CoreWait(), threading.get_ident()
    for thread, seconds, waited_s in [
        (own, 3, 0.25),
        (own, 1, 0.25),
        (None, 2, 1.5),
        (own, 1, 0.5),
    ]:
        wait.follow(thread)
        kernel(seconds, loop=(0.5, waited_s))
    assert wait.take() == (5, 1)
    assert wait.take() == (0, 0)


@pytest.mark.parametrize(
    ("loop", "autograd", "lost_s"),
    [((3, 3), (2, 2), 5), ((6, 2), (4, 0), 0), ((3, 0), (2, 1), 1), ((9, 0), (4, 1), 0)],
    ids=["a busy core", "one core to themselves", "waiting for data", "side by side"],
)
def test_autograds_thread_is_a_part_of_the_loop(kernel, loop, autograd, lost_s):
    wait = core_wait.CoreWait()
    wait.follow(threading.get_ident())
    wait.take()
    kernel(10, loop, autograd)
    assert wait.take() == (10, lost_s)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not tell")
def test_a_child_that_takes_the_threads_core_is_measured():
    meter, cpus = ResourceMeter(), os.sched_getaffinity(0)
    meter.core_wait.follow(threading.get_ident())

    def is_crowded():
        sum(range(10**6))
        found = meter.read()
        return found and found.preempted and 0 < found.children_cores <= found.cores

    os.sched_setaffinity(0, [min(cpus)])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        try:
            assert wait_until(is_crowded)
        finally:
            child.kill()
            os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize(("autocast", "frozen"), [("bfloat16", 0), ("off", 375), (None, 170_000)])
def test_the_setup_is_read_from_the_frames_objects(monkeypatch, autocast, frozen):
    monkeypatch.setattr(gc, "get_freeze_count", lambda: frozen)  # Python 3.12 starts with 375
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    watch = SetupWatch()

    def look(activity):
        watch.look(threading.get_ident(), stack_of(threading.get_ident()), activity, device=0)

    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(2, 2))
    model[1].register_forward_pre_hook(lambda *_: look("forward"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.register_step_post_hook(lambda *_: look("optimizer"))
    gc.collect()  # other tests' autocast objects
    for _ in range(4):
        with (
            torch.autocast("cpu", enabled=autocast == "bfloat16"),
            torch.autograd.set_detect_anomaly(True),
        ):
            model(torch.ones(2, 2))
    optimizer.step()
    setup = watch.setup
    assert (setup.parameters, setup.autocast, setup.tf32) == ({"float32": 12}, autocast, False)
    assert (setup.optimizer.name, setup.optimizer.update) == ("AdamW", "fused")
    assert setup.anomaly_detection


def test_a_recompile_has_a_reason_that_holds_no_values():
    watch = CompileWatch()
    list(watch.new_compiles(0))

    @torch.compile(backend="eager", dynamic=False)
    def scaled(x, secret):
        return x * len(secret)

    for size, secret in ((4, "swordfish"), (5, "swordfish"), (5, "marlin")):
        scaled(torch.ones(2, size), secret)
    compiles = list(watch.new_compiles(7))
    assert [(each.function.function, each.is_recompile) for each in compiles] == [
        ("scaled", False), ("scaled", True), ("scaled", True),
    ]  # fmt: skip
    assert compiles[1].reason == "an input has a new size in dimension 1"
    assert "swordfish" not in repr(compiles)
    assert list(watch.new_compiles(8)) == []


V2 = {
    "proc/self/cgroup": "0::/job_7/step_0",
    "sys/fs/cgroup/job_7/step_0/cpu.max": "max 100000",
    "sys/fs/cgroup/job_7/step_0/memory.max": "max",
    "sys/fs/cgroup/job_7/cpu.max": "250000 100000",
    "sys/fs/cgroup/job_7/memory.max": str(8 << 30),
    "sys/fs/cgroup/job_7/memory.stat": f"anon {2 << 30}\nfile {5 << 30}\nshmem {1 << 30}",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(8 << 30),
    "sys/fs/cgroup/memory/memory.stat": f"shmem 0\ntotal_rss {2 << 30}\ntotal_shmem {1 << 30}",
}
V1_WITHOUT_LIMITS = V1_IN_A_CONTAINER | {
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
}
LIMITED = 2.5, (8192, 3072)


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        (V2, LIMITED),
        (V1_IN_A_CONTAINER, LIMITED),
        (V1_WITHOUT_LIMITS, (None, None)),
        ({}, (None, None)),
    ],
)
def test_the_tightest_cgroup_gives_the_limits(tmp_path, files, limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    cgroups = Cgroups(tmp_path)
    assert (cgroups.cpu_quota, cgroups.memory()) == limits


def test_readings_that_share_a_point_are_weighed_by_their_spans():
    sums, idle = ProbeSums(), Resources(3.0, 1.0, 4, 0, None, 1, 0.0, None, None)
    sums.add(idle)
    sums.add(dataclasses.replace(idle, span_s=1.0, cores=3.0, children_cores=2.0, preempted=0.8))
    found = sums.take(is_last=True, has_steps=True).resources
    assert (found.span_s, found.cores, found.children_cores, found.preempted) == (4, 1.5, 0.5, 0.2)


@pytest.mark.parametrize("shares", [([0.0] * 9 + [0.7]) * 13, [0.0] * 40 + [0.3] * 80])
def test_the_mean_of_many_readings_does_not_drift(shares):
    sums, idle = ProbeSums(), Resources(2.0, 1.0, 4, 0, None, 1, 0.0, None, None)
    for share in shares:
        sums.add(dataclasses.replace(idle, preempted=share))
    found = sums.take(is_last=True, has_steps=True).resources
    assert found.preempted == pytest.approx(sum(shares) / len(shares))


def test_a_line_of_the_start_up_keeps_its_time_whatever_it_calls():
    start_up = StartUp(0.0)
    source = "def call_{0}(look, *args): look(*args)"
    for second in range(1, 41):
        library = {"__name__": "json"}
        exec(compile(source.format(second), json.__file__, "exec"), library)
        library[f"call_{second}"](start_up.look, threading.get_ident(), second)
    assert [time.ms for stack, time in start_up.stacks().items() if stack.own] == [40_000]


def test_folding_bounds_the_stacks_and_loses_no_time():
    stacks = {
        Stack("step", "step", "other", True, (Location("a.py", line, "f"),)): StackTime(1, line)
        for line in range(1, 1001)
    }
    kept = folded(stacks, 10)
    assert [stack.location and stack.location.line for stack in kept] == [
        *range(1000, 990, -1),
        None,
    ]
    assert sum(time.ms for time in kept.values()) == 500_500


def test_an_unedited_script_is_told_its_line_and_the_log_holds_none_of_its_text():
    source = """\
        import time, torch
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(60):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            time.sleep(0.03)  # swordfish
        time.sleep(0.5)
        """
    run_program(textwrap.dedent(source), hooked=True)
    report = json.loads(run("report", "--json").stdout)
    finding = report["findings"][0]
    assert finding["location"] == {
        "file": os.path.abspath("train.py"),
        "line": 7,
        "function": "<module>",
    }
    assert finding["source"] == "time.sleep(0.03)  # swordfish"
    assert "train.py:7" in report["verdict"]
    assert 8 not in [line["location"]["line"] for line in report["job"]["lines"]]
    Path("train.py").unlink()
    assert "swordfish" not in run("report", "--json").stdout


@pytest.mark.parametrize(("stacks", "lines"), [("1", {8}), ("0", set())])
def test_the_start_up_is_sampled_and_outlasts_the_steps_that_training_replaces(stacks, lines):
    source = """\
        import threading, time, torch
        from gpumond.client import timer

        def look():
            timer.session.system.clock = lambda: time.perf_counter() + 600
            timer.session.watchdog.look()

        (thread := threading.Thread(target=look)).start() or thread.join()
        model = torch.nn.Linear(4, 4)
        for _ in range(8):
            with torch.no_grad():
                model(torch.ones(4))
        timer.flush()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        """
    run_program(textwrap.dedent(source), hooked=True, GPUMOND_STACKS=stacks)
    start_up = rank_of(None).probes.start_up
    assert {stack.location.line for stack, time in start_up.items() if time.ms > 5e5} == lines


def test_our_threads_import_nothing():
    """torch.compile goes through sys.modules, and fails if that changes meanwhile."""
    source = """
        import sys, threading, time
        from gpumond.client import timer

        def note(event, arguments):
            if event == "import" and threading.current_thread().name.startswith("gpumond"):
                print(threading.current_thread().name, arguments[0])

        sys.addaudithook(note)
        timer.configure(hang_after=0.3)
        for number in timer.steps(range(40)):
            time.sleep(1 if number == 30 else 0.03)
        """
    assert run_program(source)[0] == ""


@pytest.mark.parametrize(
    "hook", ["", "sys.addaudithook(lambda *_: None)"], ids=["plain", "audited"]
)
def test_a_look_at_a_thread_never_makes_its_variables_outlive_their_function(hook):
    """However often the GIL changes hands. A generator would leave `no_grad()` late."""
    source = f"""
        import gc, sys, threading, time, weakref
        from gpumond.client.process.threads import owners_in, stack_of

        class Held:
            def work(self):
                time.sleep(0)
                return weakref.ref(self)

        def look():
            for _ in range(3000):
                stack_of(main)
                owners_in(main, {{look.__code__}})

        {hook}
        main, late, references = threading.get_ident(), 0, sys.getrefcount(Held.work.__code__)
        sys.setswitchinterval(1e-6)
        (thread := threading.Thread(target=look)).start()
        while thread.is_alive():
            late += Held().work()() is not None
        print(late, gc.isenabled(), sys.getrefcount(Held.work.__code__) - references)
        """
    assert run_program(source) == ("0 True 0\n", "")


def test_only_the_workers_that_the_loop_waits_for_are_sampled():
    resting = DataLoader(range(2), num_workers=2, persistent_workers=True)
    list(resting)
    loader = DataLoader(range(10**6), num_workers=1, collate_fn=slow_sample)
    with Timer(logdir="runs") as timer:
        list(sampled(timer, loader, lambda rank: ms_of(rank.probes.workers) > 500))
    assert rank_of(timer).probes.idle_workers_ms < 400


@pytest.mark.parametrize(
    "fields",
    [
        {"stacks": [["1", 1, 1, [], "step", "", "other", None, "", "", ""]]},
        {"stacks": [[1, float("nan"), 1, [], "step", "", "other", None, "", "", ""]]},
        {"stacks": [[1, 1, 1, [[0, 1, "f"]], "step", "", "other", None, "", "", ""]]},
        {"files": [[1, 2]]},
        {"setup": {"parameters": {"float32": "many"}}},
        {"setup": {"loader": {"num_workers": None}}},
        {"compiles": [[None, 1, "long", True, None]]},
        {"resources": [1, 1, 0, 0, None, 0, 0, None, None]},
    ],
)
def test_a_record_with_impossible_fields_is_malformed(fields):
    entry = Entry(0, 0.0, notes=[Record("point", {"span": [0, 0], "probed": fields})])
    with pytest.raises(ValueError, match=r"malformed|impossible|no CPU"):
        list(job_records.decode(entry))
