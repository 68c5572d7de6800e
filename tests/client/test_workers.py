"""Asking DataLoader workers for their stacks."""

import gc
import multiprocessing
import os
import signal

import psutil
import pytest
from torch.utils.data import DataLoader, Dataset

from gpumond.client.probes.workers import live_workers, worker_stacks
from tests.support.daemons import suspend
from tests.support.waiting import wait_until


class Gated(Dataset):
    """Sample 1, which worker 1 gets, waits until the gate opens."""

    def __init__(self, gate):
        self.gate = gate

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 1:
            self.gate.acquire()
        return index


def gated(method="fork"):
    gate = multiprocessing.get_context(method).Semaphore(0)
    return gate, iter(DataLoader(Gated(gate), num_workers=2, multiprocessing_context=method))


def settled():
    stacks = worker_stacks(5)[-2:]
    return stacks[0].is_idle and stacks[1].own_location and stacks


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_tells_its_line_and_the_loader_goes_on(timer, method):
    gate, batches = gated(method)
    idle, stuck = wait_until(settled)
    assert (idle.worker, stuck.worker) == (0, 1)
    assert idle.own_location is None  # not the line of this test that forked it
    assert (stuck.own_location.file, stuck.own_location.function) == (__file__, "__getitem__")
    assert not stuck.is_idle
    gate.release()
    assert [int(batch) for batch in batches] == list(range(6))
    assert not {idle.pid, stuck.pid} & {worker.pid for worker in live_workers()}


def test_a_stopped_worker_has_no_stack_until_it_goes_on(timer):
    gate, batches = gated()
    _, stuck = wait_until(settled)
    try:
        suspend(psutil.Process(stuck.pid))
        assert [worker_stacks(0.001)[-1].frames for _ in range(300)] == [None] * 300
    finally:
        os.kill(stuck.pid, signal.SIGCONT)
    assert wait_until(settled)[1] == stuck
    gate.release()
    assert len(list(batches)) == 6


def test_epochs_leave_no_descriptor_and_other_processes_are_left_alone(timer):
    def descriptors_after_an_epoch():
        assert len(list(DataLoader(range(4), num_workers=2, collate_fn=list))) == 4
        gc.collect()
        return psutil.Process().num_fds()

    before = descriptors_after_an_epoch() + 2
    for _ in range(4):
        descriptors_after_an_epoch()
    wait_until(lambda: psutil.Process().num_fds() <= before)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(os.getpid) not in [worker.pid for worker in live_workers()]
