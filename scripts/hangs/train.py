"""A DDP loop that knows nothing of gpumond. FAULT names what goes wrong in rank 2, at step 20."""

import ctypes
import os
import signal
import threading
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

FAULT = os.environ.get("FAULT", "")
IS_AT_FAULT = os.environ["RANK"] == os.environ.get("FAULTY_RANK", "2")
DEVICE = os.environ.get("DEVICE", "cpu")
STEP, BATCH = 20, 4


def strikes(fault):
    return IS_AT_FAULT and fault == FAULT


class Shards(Dataset):
    def __len__(self):
        return 60 * BATCH

    def __getitem__(self, index):
        if index == STEP * BATCH:
            self.load_shard()
        return torch.ones(8)

    def load_shard(self):
        if strikes("sleep"):
            time.sleep(3600)  # sleep
        if strikes("deadlock"):
            with (lock := threading.Lock()):
                lock.acquire()  # deadlock
        if strikes("worker-exception"):
            raise KeyError("shard 42")  # worker-exception


def go_wrong():
    if strikes("barrier"):
        dist.barrier()  # barrier
    if strikes("exception"):
        raise ValueError("the loss is not a number")  # exception
    if strikes("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if strikes("stop"):
        os.kill(os.getpid(), signal.SIGSTOP)
    if strikes("gil"):
        ctypes.PyDLL(None).sleep(3600)


def evaluate(model, seconds):
    model.eval()
    with torch.no_grad():
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            model(torch.ones(BATCH, 8, device=DEVICE))
            time.sleep(0.05)
    model.train()


def main():
    if strikes("start"):
        time.sleep(3600)  # start
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(
        Shards(), BATCH, num_workers=2 * (FAULT in ("deadlock", "worker-exception"))
    )
    for step, batch in enumerate(loader):
        if step == STEP:
            print(f"at the fault {time.time()}", flush=True)  # in one write, among four ranks
            if strikes("leave") or strikes("exit"):
                break
            if strikes("long-eval"):
                evaluate(model.module, float(os.environ["PAUSE_S"]))
            go_wrong()
        optimizer.zero_grad()
        model(batch.to(DEVICE)).mean().backward()
        optimizer.step()
        time.sleep(float(os.environ.get("STEP_S", 0.05)))
    if FAULT != "exit":
        dist.barrier()  # leave
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
