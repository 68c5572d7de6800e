"""DDP under torchrun on a real GPU. NCCL wants a card for each rank, so two ranks use gloo."""

import json

import pytest

from tests.client.support import header_of, run_program, runs, torchrun, totals
from tests.support.daemons import run

pytestmark = pytest.mark.gpu

STEPS = 60
LATE_MS = 40
TRAINING = f"""
    import os, time, torch, torch.distributed as dist
    from gpumond.client import timer

    dist.init_process_group(os.environ["BACKEND"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).cuda())

    def loader():
        for _ in range({STEPS}):
            time.sleep({LATE_MS / 1000} * dist.get_rank())
            yield torch.ones(64, 256, device="cuda")

    for batch in timer.steps(loader()):
        with timer("forward"):
            loss = model(batch).mean()
        with timer("backward"):
            loss.backward()
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_each_rank_is_timed_on_the_card_and_a_late_one_is_named(logdir, backend, ranks):
    run_program(TRAINING, launcher=torchrun(ranks), BACKEND=backend)
    found = runs(logdir).values()
    assert sorted(header_of(each).rank for each in found) == list(range(ranks))
    assert len({header_of(each).gpu_uuid for each in found} - {None}) == 1
    for each in found:
        assert totals(each)["backward"].gpu_ms.measured == STEPS

    findings = json.loads(run("report", logdir, "--json").stdout)["findings"]
    late = [(each["rank"], each["region"]) for each in findings if each["kind"] == "straggler"]
    assert late == [(1, "data")] * (ranks - 1)
    if late:
        print(f"cost: {findings[0]['cost']['ms_per_step']:.1f} ms a step, of {LATE_MS} planted")
        assert findings[0]["cost"]["ms_per_step"] == pytest.approx(LATE_MS, rel=0.2)
