"""What only a real GPU can show of the hooks."""

import pytest

from tests.client.support import calls, only_run, run_program, runs, totals

pytestmark = pytest.mark.gpu

SET_UP = """
    import os, torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).cuda()
    x = torch.randn(4096, 2048, device="cuda")
"""

PROGRAMS = {
    "whole graph": """
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    def step():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    for _ in range(197):
        graph.replay()
    """,
    "graphed callable": """
    model = torch.cuda.make_graphed_callables(model, (x,))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(200):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
    """,
    "reduce-overhead": """
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model = torch.compile(model, mode="reduce-overhead")
    for _ in range(200):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
    """,
    "scaler": """
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler(init_scale=2.0**50)
    for _ in range(200):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**45
    """,
    **{
        name: f"""
    import torch.distributed.fsdp as fsdp
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    model = {wrapper}(model)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(200):
        optimizer.zero_grad()
        for _ in range(2):
            (loss := model(x).square().mean()).backward()
        optimizer.step()
    torch.distributed.destroy_process_group()
    """
        for name, wrapper in {
            "ddp": "nn.parallel.DistributedDataParallel",
            "fsdp": "fsdp.FullyShardedDataParallel",
            "fsdp2": "fsdp.fully_shard",
        }.items()
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_loss_stays_to_the_bit_and_each_step_is_found(name, tmp_path):
    source = SET_UP + PROGRAMS[name] + "\n    print(loss.item().hex())"
    bare = run_program(source, NCCL_SOCKET_IFNAME="lo")[0]
    out, err = run_program(source, hooked=True, NCCL_SOCKET_IFNAME="lo")
    assert (out, "gpumond: Cannot" in err) == (bare, False)
    found = totals(only_run(tmp_path / "runs"))
    assert found["step"].calls == 200
    assert found["step"].gpu_ms.measured > 8
    assert found["graph" if name == "whole graph" else "optimizer"].calls >= 197
    assert ("compile" in found) == (name == "reduce-overhead")


def test_training_on_the_cpu_opens_no_context(tmp_path):
    source = """
    import torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(9):
        model(torch.ones(2, 2)).sum().backward()
        optimizer.step()
    print(torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_program(source, hooked=True)[0] == run_program(source)[0]
    assert calls(runs(tmp_path / "runs")["rank0-cpu"])["step"] == 9
