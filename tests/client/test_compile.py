import pytest

from gpumond.client import Timer, profile_modules
from tests.client.support import counts

torch = pytest.importorskip("torch")

without_a_break = pytest.mark.skipif(torch.__version__ < "2.5", reason="a region breaks the graph")


@pytest.fixture
def graphs():
    """Compiles as one graph, and keeps each graph that was made."""

    class Graphs(list):
        def compile(self, function):
            return torch.compile(function, fullgraph=True, backend=lambda g, _: self.append(g) or g)

    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield Graphs()


@without_a_break
@pytest.mark.parametrize("enabled", [True, False])
def test_regions_inside_and_around_add_no_break_or_recompile(graphs, enabled):
    with Timer(logdir=None, enabled=enabled) as timer:
        double = timer("decorated")(lambda x: x * 2)

        @graphs.compile
        def model(x):
            with timer("inside"), timer("placed", device=0), timer.phase("eval"):
                timer.count(samples=1)
                return timer("on the spot")(torch.sin)(double(x))

        x = torch.ones(2)
        model(x)  # before the timer has started
        for _ in timer.steps(range(3)):
            with timer("around"):
                assert torch.equal(model(x), (x * 2).sin())
            double(x)
    assert len(graphs) == 1
    assert set(counts(timer)) == ({"step", "data", "around", "decorated"} if enabled else set())


@without_a_break
@pytest.mark.parametrize("enabled", [True, False])
def test_twelve_decorated_functions_compile_once_each(graphs, enabled):
    names = ["sin", "cos", "tan", "exp", "log", "abs", "neg", "sqrt", "tanh", "relu", "erf", "ceil"]
    with Timer(logdir=None, enabled=enabled) as timer:
        functions = [graphs.compile(timer(name)(eval(f"lambda x: x.{name}()"))) for name in names]
        x = torch.ones(2)
        for name, function in 2 * list(zip(names, functions, strict=True)):
            assert torch.equal(function(x), getattr(x, name)())
    assert len(graphs) == 12


@pytest.mark.parametrize("enabled", [True, False])
def test_any_torch_runs_a_compiled_function_with_regions(enabled):
    torch._dynamo.reset()
    with Timer(logdir=None, enabled=enabled) as timer:
        double = timer("decorated")(lambda x: x * 2)

        @torch.compile(backend="eager")
        def model(x):
            with timer("inside"), timer("placed", device="cpu"), timer.phase("eval"):
                timer.count(samples=1)
                return double(x).sin()

        x = torch.ones(2)
        for _ in timer.steps(range(3)):
            with timer("around"):
                assert torch.equal(model(x), (x * 2).sin())
    assert counts(timer).get("around") == (3 if enabled else None)


def test_a_graph_break_inside_a_region_leaves_it_paired(timer):
    @torch.compile(backend="eager")
    def model(x):
        with timer("broken"):
            x = x.cos()
            torch._dynamo.graph_break()
            return x.sin()

    for _ in range(3):
        with timer("around"):
            model(torch.ones(2))
    assert counts(timer)["around"] == 3
    assert set(counts(timer)) <= {"around", "around/broken"}


def test_profiling_modules_does_not_break_a_compiled_model(graphs):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    compiled = graphs.compile(lambda x: model(x))
    with profile_modules(model):
        for _ in range(2):
            compiled(torch.ones(2)).sum().backward()
    assert len(graphs) == 1
