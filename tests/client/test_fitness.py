"""A timed or profiled model can still be saved, copied, scripted, exported and compiled."""

import copy
import pickle
import traceback

import pytest

from gpumond.client import profile_modules, profile_ops
from gpumond.client import timer as shared_timer
from gpumond.model.errors import GpumondError
from tests.client.support import counts

torch = pytest.importorskip("torch")
from tests.client.models import USES, assert_fit  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _close_the_shared_timer():
    yield
    shared_timer.close()
    shared_timer.reset()


@shared_timer
def label(x: torch.Tensor, times: int = 2) -> torch.Tensor:
    return torch.relu(x) * times


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x).relu()


class Decorated(Plain):
    @shared_timer("outer")
    @shared_timer("block")
    def forward(self, x):
        return label(self.inner(x))

    @shared_timer
    def inner(self, x):
        return torch.nn.functional.gelu(self.layer(x))


class Guarded(Plain):
    def forward(self, x):
        if not torch.jit.is_scripting():
            with shared_timer("block"):
                return self.layer(x)
        return self.layer(x)


class Keeping(Plain):
    def __init__(self):
        super().__init__()
        self.region = shared_timer("block")

    def forward(self, x):
        with self.region:
            return self.layer(x)


def with_a_timed_method():
    model = Plain()
    model.forward = shared_timer("block")(model.forward)
    return model


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("new_model", [Decorated, with_a_timed_method])
def test_a_decorated_model(new_model, use):
    model = new_model()
    assert_fit(model, use)
    assert any(path.endswith("block") for path in counts(shared_timer))


@pytest.mark.parametrize(
    "use", ["save", "pickle", "deepcopy", "compile", "export", "strict export", "trace"]
)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_that_keeps_a_region(use, has_run):
    model = Keeping()
    if has_run:
        model(torch.ones(2))
    assert_fit(model, use)
    assert "block" in counts(shared_timer)


def test_a_kept_region_on_a_stream_can_be_copied_while_it_is_open(cuda, timer):
    with timer("block", stream=cuda.Stream(0)) as region:
        copied, unpickled = copy.deepcopy(region), pickle.loads(pickle.dumps(region))
    with copied:
        pass
    assert counts(timer) == {"block": 2}
    with pytest.raises(GpumondError, match="has not ended"):
        unpickled.result()


def test_a_kept_region_is_itself_after_a_graph_break():
    torch._dynamo.reset()
    model = Keeping()
    model(torch.ones(2))

    @torch.compile(backend="eager")
    def step(x):
        region = model.region
        with region:
            x = x.sin()
            torch._dynamo.graph_break()
            x = x.cos()
        return x + 1, region.done(), region

    y, is_done, region = step(torch.zeros(1))
    assert (y, is_done, region) == (2, True, model.region)


def test_a_with_block_is_scripted_behind_a_guard():
    assert_fit(Guarded(), "script")
    assert "block" in counts(shared_timer)


def test_a_script_finds_the_names_in_a_closure(timer):
    from torch import sigmoid as region

    @timer
    def function(x):
        return region(x)

    assert torch.jit.script(function)(torch.zeros(1)) == 0.5
    assert (function(torch.zeros(1)), counts(timer)) == (0.5, {"function": 1})


def test_a_traceback_shows_the_wrappers_call(timer):
    with pytest.raises(ZeroDivisionError) as caught:
        timer(lambda: 1 / 0)()
    assert traceback.extract_tb(caught.tb)[1].line == "return function(*args, **kwargs)"


def test_the_copy_of_a_timed_method_belongs_to_the_copy():
    model = with_a_timed_method()
    twin = copy.deepcopy(model)
    torch.nn.init.constant_(twin.layer.bias, 100)
    assert twin(torch.ones(2)).min() > 50 > model(torch.ones(2)).max()
    assert counts(shared_timer) == {"block": 2}


def test_a_timed_builtin_is_pickled_with_its_timing():
    timed = pickle.loads(pickle.dumps(shared_timer("act")(torch.relu)))
    assert (timed(torch.tensor(-1)), counts(shared_timer)) == (0, {"act": 1})


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("profiler", [profile_modules, lambda _: profile_ops()], ids=["mod", "ops"])
def test_a_model_inside_a_profiler(profiler, use):
    model, call = Plain(), torch.nn.Module.__call__
    with profiler(model) as profile:
        assert_fit(model, use)
    assert counts(profile).keys() & {"forward/layer", "forward/addmm"}
    assert torch.nn.Module.__call__ is call


def test_many_blocks_compile_each_on_its_own_inside_the_profiler():
    torch._dynamo.reset()
    names = ["sin", "cos", "tan", "exp", "abs", "neg", "tanh", "relu", "erf", "ceil"]
    kinds = [
        type(name, (torch.nn.Module,), {"forward": eval(f"lambda _, x: x.{name}()")})
        for name in names
    ]
    graphs, model, x = [], torch.nn.Sequential(*(kind() for kind in kinds)), torch.ones(2)
    with profile_modules(model):
        blocks = [
            torch.compile(block, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
            for block in model
        ]
        assert all(block(x).equal(getattr(x, n)()) for block, n in zip(blocks, names, strict=True))
    assert blocks[0](x).equal(x.sin())
    assert len(graphs) == len(names)


def test_a_replica_is_profiled_and_a_copy_is_not():
    model = Plain()
    with profile_modules(model) as profile:
        model._replicate_for_data_parallel()(torch.ones(2))
        copy.deepcopy(model)(torch.ones(2))
    assert counts(profile) == {"forward": 1, "forward/layer": 1}
