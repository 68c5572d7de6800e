"""A program computes, compiles, pickles and warns with the hooks as it does without them."""

import json
import sys

import pytest
import torch

import gpumond
from gpumond.model.points import Ending, OutOfMemory
from tests.client.support import calls, logged, only_run, run_program, runs, totals

COMPILING = """
    import json, os, sys, warnings
    import torch
    if os.environ["WHEN"] == "late":
        import torch._dynamo
        from gpumond.client import instrument
        instrument()
    from torch import nn
    from torch._dynamo.utils import guard_failures

    def graphs_of(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    def compiled(function, **options):
        return torch.compile(function, backend=graphs_of, **options)

    def whole_step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def update():
        optimizer.step()

    results = {}
    for shape in ["model", "loss", "optimizer", "update", "step"]:
        torch.manual_seed(0)
        torch._dynamo.reset()
        guard_failures.clear()
        graphs, losses = [], []
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        forward, step = (lambda x: model(x)), optimizer.step
        if shape == "model":
            forward = compiled(model, fullgraph=True)
        if shape == "loss":
            forward = compiled(forward, fullgraph=True)
        if shape in ("optimizer", "update"):
            step = compiled(step if shape == "optimizer" else update)
        whole = compiled(whole_step)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "Guards may run slower")  # of each, on Python 3.13.0
            for size in [3, 3, 3, 5, 5, 3]:
                x = torch.randn(size, 4)
                if shape == "step":
                    loss = whole(x)
                else:
                    loss = forward(x).square().mean()
                    loss.backward()
                    step()
                    optimizer.zero_grad()
                losses.append(loss.item().hex())
        recompiles = sum(map(len, guard_failures.values()))
        said = [(str(w.message), w.filename, w.lineno) for w in caught]
        results[shape] = [losses, graphs, recompiles, said, type(forward).__name__]
    graphs = []
    twice = compiled(compiled(lambda x: x + 1))
    disabled = torch.compiler.disable(compiled(lambda x: x * 2))
    results["twice"] = [twice(x).shape, disabled(x).shape, graphs]
    print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def compiled_bare(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("bare"))
        return json.loads(run_program(COMPILING, WHEN="never")[0])


@pytest.mark.parametrize("when", ["at start-up", "late"])
def test_compiled_models_optimizers_and_steps(compiled_bare, when, tmp_path):
    out, err = run_program(COMPILING, hooked=when != "late", WHEN=when)
    assert json.loads(out) == compiled_bare
    assert "Cannot" not in err
    found = totals(only_run(tmp_path / "runs"))
    assert (found["step"].calls, found["backward"].calls) == (30, 30)
    # On Python 3.13 an update that is being compiled runs its hooks too, and so is seen twice.
    updates = (30, 32) if sys.version_info >= (3, 13) else (30,)
    assert found["optimizer"].calls in updates or torch.__version__ < "2.3"  # it removes all hooks
    assert 30 <= found["forward"].calls <= 34  # any compiled function's first call may be one
    assert found["compile"].calls >= 5
    assert found["step"].host_ms.total < found["compile"].host_ms.total


LOOKING = """
    import copy, inspect, io, pickle, sys, threading, warnings
    import torch
    from torch import nn
    from torch.utils.data import DataLoader

    class Net(nn.Linear):
        def forward(self, x):
            if not torch.jit.is_scripting():
                self.warn()
            return nn.functional.linear(x, self.weight, self.bias)

        @torch.jit.unused
        def warn(self):
            warnings.warn("from the caller of the model", stacklevel=5)

    torch.manual_seed(0)
    model, loader = Net(2, 2), DataLoader(torch.ones(8, 2), batch_size=2, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (batches := iter(loader)):
            model(x).sum().backward()
            optimizer.step()
    print([(str(w.message), w.filename, w.lineno) for w in caught])
    warnings.simplefilter("ignore")
    print(type(batches), sorted(vars(model)), sorted(vars(optimizer)), sorted(vars(loader)))
    print(len(pickle.dumps([model, optimizer, loader, torch.save, torch.autograd.backward])) // 64)
    print(inspect.signature(torch.save), inspect.signature(torch.optim.Optimizer))
    print(list(nn.utils.spectral_norm(nn.Linear(2, 2))._forward_pre_hooks))

    @torch.jit.script
    def scripted(x):
        torch.autograd.backward(x.sum())
        torch.save(x, "x.pt")

    print(scripted.code)
    print(type(torch.__loader__), vars(torch.__loader__).keys())
    print(torch.jit.script(model)(x), copy.deepcopy(model)(x), torch.rand(1))
    print(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))).code)
    print(torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), x).code, torch.cuda.is_initialized())
"""


def test_types_pickles_warnings_and_results_stay(tmp_path):
    bare = run_program(LOOKING)[0]
    assert "train.py" in bare
    assert not runs(tmp_path / "runs")
    assert run_program(LOOKING, hooked=True)[0] == bare
    assert calls(only_run(tmp_path / "runs"))["step"] == 4


LOOP = """
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for x in torch.utils.data.DataLoader(torch.ones(10, 2), batch_size=2):
        model(x).sum().backward()
        optimizer.step()
    print("done")
"""


def test_a_hook_whose_place_has_moved_says_so_and_leaves_the_others(tmp_path):
    moved = """
    import torch
    original = torch.nn.Module.__call__
    torch.nn.Module.__call__ = lambda *args: original(*args)
    from gpumond.client import instrument
    instrument(), instrument()
    """
    out, err = run_program(moved + LOOP)
    assert (out, err.count("Cannot")) == ("done\n", 1)
    assert "Cannot see the model's calls" in err
    assert calls(only_run(tmp_path / "runs")) == {
        "data": 5,
        "backward": 5,
        "optimizer": 5,
        "step": 5,
    }


def test_a_fault_of_ours_is_said_once_and_stops_only_the_timing():
    broken = """
    import torch
    from gpumond.client.auto.finder import StepFinder
    StepFinder.backward_ends = None
    """
    out, err = run_program(broken + LOOP, hooked=True)
    assert (out, err.count("Cannot find the training steps")) == ("done\n", 1)


def test_an_error_in_a_forward_pass_is_logged_with_its_place(tmp_path):
    failing = """
    def fail(x):
        raise RuntimeError("CUDA out of memory.")
    model.forward = fail
    model(x)
    """
    run_program("\n    import torch" + LOOP + failing, hooked=True, status=1)
    run = only_run(tmp_path / "runs")
    assert [(each.regions, each.step) for each in logged(run, OutOfMemory)] == [
        (["step", "forward"], 5)
    ]
    assert logged(run, Ending) == [Ending("RuntimeError")]
    pressure, crash = gpumond.diagnose(tmp_path / "runs").findings
    assert (pressure.kind, crash.kind) == ("memory_pressure", "crash")
    assert pressure.location == crash.location is not None
