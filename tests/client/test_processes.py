"""How programs start, multiply and end."""

import re
import signal
import sys
import time

import pytest

from gpumond.client.aggregate import points
from gpumond.client.process import identity, launchers
from gpumond.client.system import SYSTEM
from gpumond.model.points import Ending, OutOfMemory
from tests.client.support import (
    calls,
    header_of,
    logged,
    only_run,
    run_program,
    runs,
    start_program,
    torchrun,
)
from tests.support.waiting import wait_until

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork or signals")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def jobs(logdir):
    return sorted(path.name for path in (logdir / "jobs").iterdir())


def test_a_script_that_just_ends_loses_nothing_and_is_a_new_job_each_time(logdir):
    for _ in range(2):
        run_program("""
            import atexit, random, signal
            from gpumond.client import timer
            from tests.standins.cuda import Cuda

            atexit.register(timer("goodbye")(int))
            cuda, state = Cuda().install(setattr), random.getstate()
            for _ in range(50):
                timer.step()
                with timer("forward"):
                    cuda.launch(4)
            assert random.getstate() == state
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        """)
    assert len(jobs(logdir)) == 2
    for job in jobs(logdir):
        assert re.fullmatch(r"\d{8}-\d{6}-train-\d+", job)
        assert calls(logdir / "jobs" / job / "rank0-gpu_0") == {
            "step": 50,
            "forward": 50,
            "goodbye": 1,
        }


def test_out_of_memory_outside_any_region_is_logged_at_exit(logdir):
    run_program(
        """
        from gpumond.client import timer
        for step in timer.steps(range(5)):
            if step == 3:
                raise RuntimeError("CUDA out of memory.")
        """,
        status=1,
    )
    (failure,) = logged(only_run(logdir), OutOfMemory)
    assert (failure.regions, failure.step) == (["step"], 3)
    assert logged(only_run(logdir), Ending) == [Ending("RuntimeError")]


def test_exit_gives_up_on_a_hung_kernel_and_a_hung_disk():
    out, err = run_program("""
        import atexit, threading, time
        atexit.register(lambda: print(time.monotonic() - ended))
        from gpumond.client import timer
        from gpumond.logs import writer
        from tests.standins.cuda import Cuda

        writer._write_all = lambda *_: threading.Event().wait()
        Cuda().install(setattr).hang()
        with timer("forward"):
            pass
        ended = time.monotonic()
    """)
    assert float(out) < 5 + 5  # the deadline, and as much again for a loaded machine
    assert "never reached" in err


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_killed_program_has_logged_even_its_unfinished_step(logdir, name):
    source = """
        import time
        from gpumond.client import timer
        for step in timer.steps(range(4)):
            with timer("forward"):
                pass
            time.sleep(200 * (step == 3))
    """
    with start_program(source) as process:
        try:
            wait_until(lambda: runs(logdir) and calls(only_run(logdir)).get("forward") == 4)
        finally:
            process.send_signal(getattr(signal, name))
    assert process.returncode == -getattr(signal, name)
    assert calls(only_run(logdir))["step"] == 3
    assert logged(only_run(logdir), Ending) == []


def test_the_limits_add_up_to_under_five_seconds():
    assert 2 * points.LATE_SPACING_S < points.MAX_HELD_S < 5 - 2 * SYSTEM.poll_s
    assert SYSTEM.gpu_deadline_s < SYSTEM.thread_deadline_s < SYSTEM.disk_deadline_s < 5


@posix
def test_a_fork_logs_only_its_own_regions_and_leaves_the_gpu_alone(logdir):
    run_program("""
        import os
        from gpumond.client import timer
        from tests.standins.cuda import Cuda

        cuda = Cuda().install(setattr)
        with timer("parent"):
            child = os.fork()
            if not child:
                cuda.contexts.clear()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        else:
            with timer("child"):
                pass
            timer.close()
            assert not cuda.contexts
    """)
    found = {name: calls(run) for name, run in runs(logdir).items()}
    assert found == {"rank0-gpu_0": {"parent": 1}, "rank0-cpu": {"child": 1}}
    assert len(jobs(logdir)) == 1


@pytest.mark.parametrize("method", [pytest.param("fork", marks=posix), "spawn"])
def test_loader_workers_log_to_the_same_job(tmp_path, method):
    source = f"""
        import torch
        from gpumond.client import timer

        class Data(torch.utils.data.Dataset):
            def __len__(self): return 6
            @timer("decode")
            def __getitem__(self, index): return index

        if __name__ == "__main__":
            timer.configure(logdir="elsewhere", rank=3)
            torch.multiprocessing.set_start_method("{method}")
            loader = torch.utils.data.DataLoader(Data(), num_workers=2)
            assert sum(timer.steps(loader)) == 15
    """
    _, err = run_program(source, **NO_GPU)
    assert {name: calls(run) for name, run in runs(tmp_path).items()} == {
        "rank3-cpu": {"step": 6, "data": 6},
        "rank3-worker0-cpu": {"decode": 3},
        "rank3-worker1-cpu": {"decode": 3},
    }
    assert len(jobs(tmp_path / "elsewhere")) == 1
    assert err.count("Logging to") == 1


def test_ranks_under_torchrun_with_ddp_profiling_and_a_barrier(logdir):
    source = """
        import time, torch, torch.distributed as dist
        from gpumond.client import benchmark, profile_modules, timer
        from tests.client.models import Awkward, identical, outcome

        dist.init_process_group("gloo")
        for _ in timer.steps(range(dist.get_rank() + 1)):
            pass
        model = torch.nn.parallel.DistributedDataParallel(Awkward())
        plain = outcome(model)
        with profile_modules(model) as profile:
            assert identical(outcome(model), plain)
        assert profile.summary()["backward/shared"].count == 4
        nap_s = 0.002 * dist.get_rank()
        repeats = benchmark(time.sleep, (nap_s,), barrier=True, budget_s=0.05).repeats
        both = [0, 0]
        dist.all_gather_object(both, repeats)
        assert both[0] == both[1]
        dist.barrier()  # gloo aborts if one of its threads still holds a tensor as Python ends
        dist.destroy_process_group()
    """
    run_program(source, launcher=torchrun(2), **NO_GPU)
    assert_two_ranks(logdir)
    assert header_of(runs(logdir)["rank1-cpu"]).world_size == 2


def test_ranks_under_mp_spawn(logdir):
    source = """
        import torch.multiprocessing as mp
        from gpumond.client import timer

        def train(rank):
            list(timer.steps(range(rank + 1)))

        if __name__ == "__main__":
            mp.spawn(train, nprocs=2)
    """
    run_program(source, **NO_GPU)
    assert_two_ranks(logdir)


def assert_two_ranks(logdir):
    steps = {name: calls(run)["step"] for name, run in runs(logdir).items()}
    assert steps == {"rank0-cpu": 1, "rank1-cpu": 2}
    assert len(jobs(logdir)) == 1


SRUN = {"SLURM_JOB_ID": "42", "SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "8"}
NODES = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "n1", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("environ", "name"),
    [
        ({**SRUN, "SLURM_JOB_START_TIME": "86461"}, r"19700102-000101-train-slurm42\.1"),
        (SRUN, r"\d{8}-train-slurm42\.1"),
        ({"SLURM_JOB_ID": "42"}, r"\d{8}-\d{6}-train-slurm42-\d+"),
        ({**NODES, "TORCHELASTIC_RUN_ID": "exp7"}, r"\d{8}-train-exp7"),
        ({**NODES, "TORCHELASTIC_RUN_ID": "none"}, r"\d{8}-train-n1-29500"),
    ],
)
def test_job_names_hold_nothing_that_differs_between_hosts(environ, name, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["src/train.py"])
    assert re.fullmatch(name, launchers.launch_name(environ))
    assert launchers.launch_name(environ)[:8] <= time.strftime("%Y%m%d", time.gmtime())


@pytest.mark.parametrize(
    ("environ", "rank"),
    [
        ({"RANK": "5", "SLURM_PROCID": "1"}, 5),
        ({"RANK": "", "SLURM_PROCID": "1"}, 1),
        ({"RANK": "-1"}, 0),
    ],
)
def test_rank_from_the_environment(environ, rank):
    assert identity.launched_rank(environ)[0] == rank


def test_generators_that_are_collected_as_python_ends_do_no_harm(logdir):
    _, err = run_program("""
        from gpumond.client import timer

        def reader():
            with timer("reading"):
                yield

        held = [reader(), iter(timer.steps(range(3)))]
        for generator in held:
            next(generator)
    """)
    assert err.count("\n") == 1
    assert calls(only_run(logdir)) == {"reading/data": 1, "reading/step": 1}


def test_each_out_of_memory_error_counts_though_it_takes_an_earlier_one_s_place(logdir):
    run_program(
        """
        from gpumond.client import timer
        def allocate():
            raise RuntimeError("CUDA out of memory.")
        for step in timer.steps(range(9)):
            try:
                with timer("forward"):
                    if step in (2, 3):
                        allocate()
            except RuntimeError:
                pass
            if step == 7:
                allocate()
        """,
        status=1,
    )
    assert [each.step for each in logged(only_run(logdir), OutOfMemory)] == [2, 3, 7]


SETTINGS_IN_CHILDREN = """
    import multiprocessing, os
    from gpumond.client import timer
    context = multiprocessing.get_context(os.environ["METHOD"])
    timer.configure(exact_peaks=False)  # a spawned child does this again

    def work(rank):
        timer.configure(rank=rank)
        if rank == 1:
            (grandchild := context.Process(target=work, args=[2])).start()
            grandchild.join()
        with timer("work") as region:
            pass
        print(region.result().rss_delta_mib)

    if __name__ == "__main__":
        child = context.Process(target=work, args=[1])
        timer.configure(logdir="own", run="mine", memory="off", enabled=os.environ["ON"] == "1")
        child.start()
        child.join()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("is_on", [False, True])
def test_children_inherit_every_setting_and_add_their_own(tmp_path, method, is_on):
    variables = {"METHOD": method, "ON": str(int(is_on)), "GPUMOND_ENABLED": str(int(not is_on))}
    assert run_program(SETTINGS_IN_CHILDREN, **variables)[0] == "None\nNone\n"
    made = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/jobs/*/*"))
    assert made == ["own/jobs/mine/rank1-cpu", "own/jobs/mine/rank2-cpu"] * is_on
