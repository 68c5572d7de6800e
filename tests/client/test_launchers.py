"""Each launcher is stood in for by the variables that it was seen to set."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpumond.client.process import identity, launchers
from gpumond.report.build import Request, build_report
from gpumond.report.read.index import LogIndex
from gpumond.report.read.jobs import find_jobs
from tests.client.support import start_program
from tests.support.daemons import run
from tests.support.waiting import wait_until


def master(launch):
    return {"MASTER_ADDR": "n1", "MASTER_PORT": 29500 + launch, "WORLD_SIZE": 4}


def deepspeed(launch, node, local):
    ranks = {"RANK": 2 * node + local, "LOCAL_RANK": local, "CROSS_RANK": node}
    return master(launch) | ranks | {"LOCAL_SIZE": 2, "CROSS_SIZE": 2}


def open_mpi(launch, node, local):
    world = {"RANK": 2 * node + local, "LOCAL_RANK": local, "SIZE": 4, "LOCAL_SIZE": 2}
    variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in world.items()}
    return variables | {"PMIX_NAMESPACE": f"prterun-n1-{7000 + launch}@1"}


def open_mpi_in_slurm(launch, node, local):
    """mpirun starts the first node's ranks itself, and a daemon on the others through srun."""
    step = {"SLURM_STEP_ID": launch, "SLURM_STEP_NUM_TASKS": 2} if node else {}
    return open_mpi(launch, node, local) | step | {"SLURM_JOB_ID": 42, "SLURM_PROCID": 0}


def mpich(launch, node, local):
    ranks = {"PMI_RANK": 2 * node + local, "MPI_LOCALRANKID": local}
    return ranks | {"PMI_SIZE": 4, "MPI_LOCALNRANKS": 2}


def lightning(launch, node, local):
    return master(launch) | {"NODE_RANK": node, "LOCAL_RANK": local}


def ray_train(launch, node, local):
    ranks = {"RANK": 2 * node + local, "LOCAL_RANK": local, "NODE_RANK": node}
    return master(launch) | ranks | {"LOCAL_WORLD_SIZE": 2, "RAY_RAYLET_PID": 100 + node}


def ray_train_on_one_host(launch, node, local):
    return ray_train(launch, 0, 2 * node + local) | {"LOCAL_WORLD_SIZE": 4}


def as_text(variables):
    return {name: str(value) for name, value in variables.items()}


@pytest.mark.parametrize(
    "launcher",
    [deepspeed, open_mpi, open_mpi_in_slurm, mpich, lightning, ray_train, ray_train_on_one_host],
)
def test_all_ranks_of_a_launch_arrive_at_one_name_and_no_other_launch_does(launcher, monkeypatch):
    def seen_by(launch, node, local):
        environ = as_text(launcher(launch, node, local))
        parent = SimpleNamespace(  # each host has its own, which both launches may share
            pid=100 + node,
            create_time=lambda: 86_400 + 5 * node,
            environ=lambda: environ if launcher is lightning else {},
            cmdline=lambda: ["hydra_pmi_proxy", "--control-port", f"n1:{40_000 + launch}"],
        )
        monkeypatch.setattr(launchers, "_launcher", lambda: parent)
        if launcher is not lightning:  # whose ranks only torch.distributed knows
            assert identity.launched_rank(environ) == (2 * node + local, 4)
        return launchers.launch_name(environ), launchers.rendezvous_of(environ)

    (first,), (second,) = (
        {seen_by(launch, node, local) for node in (0, 1) for local in (0, 1)} for launch in (0, 1)
    )
    assert first[0] != second[0]
    assert first[1] != second[1]


def test_lightnings_ranks_in_a_batch_script_are_told_apart():
    environ = as_text(lightning(0, 0, 1) | {"SLURM_PROCID": 0})
    assert identity.launched_rank(environ)[0] == 1


UNTIL_TOLD = """
    import os, time
    from gpumond.client import timer
    with timer("forward"):
        pass
    timer.flush()
    while not os.path.exists("enough"):
        time.sleep(0.02)
"""


def test_two_launches_from_one_parent_under_one_name_keep_their_own_ranks(logdir):
    started = [{}, {}]
    with contextlib.ExitStack() as stack:
        for count, (launch, rank) in enumerate([(0, 0), (1, 0), (0, 1), (1, 1)], 1):
            variables = as_text(deepspeed(launch, 0, rank) | {"WORLD_SIZE": 2})
            process = start_program(UNTIL_TOLD, GPUMOND_RUN="sweep", **variables)
            started[launch][rank] = stack.enter_context(process).pid
            stack.callback(Path("enough").touch)
            wait_until(lambda count=count: len(list(logdir.rglob("*tfevents*"))) == count)
    jobs = find_jobs(LogIndex([logdir]))
    assert [{n: rank.pid for n, rank in job.ranks.items()} for job in jobs] == started


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_worker_that_ray_kills_after_its_loop_has_finished(logdir):
    Path("default_worker.py").write_text(
        "import os\nfrom gpumond.client import timer\n"
        "list(timer.steps(range(5)))\nos.kill(os.getpid(), 9)"
    )
    run("default_worker.py", command=[sys.executable], env=as_text(ray_train(0, 0, 0)))
    job = build_report(Request([logdir]))[0].job
    assert (job.state, job.ranks[0].steps) == ("finished", 5)
    assert job.name.endswith("-ray_train-n1-29500")
