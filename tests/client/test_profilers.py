import copy
import time

import pytest

from gpumond.client import profile_modules, profile_ops
from gpumond.model.errors import SettingError
from tests.client.support import counts

torch = pytest.importorskip("torch")
from tests.client.models import Awkward, identical, outcome  # noqa: E402

CALLS = {"": 2, "/stem": 2, "/block": 2, "/block.linear": 2, "/block.relu": 2, "/dropout": 2}
CALLS["/shared"] = 4


def hooks_on(model):
    tables = [v for m in model.modules() for k, v in vars(m).items() if "hook" in k]
    return [t for t in (*tables, *(p._backward_hooks for p in model.parameters())) if t]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_modules_are_timed_both_ways_and_no_bit_changes(reentrant):
    model = Awkward(reentrant=reentrant)
    plain = outcome(model)
    with profile_modules(model) as profile:
        assert identical(outcome(model), plain)
    expected = {way + name: n for way in ("forward", "backward") for name, n in CALLS.items()}
    if reentrant is not None:
        expected |= {f"recompute{name}": 2 for name in CALLS if "block" in name}
    assert counts(profile) == expected
    assert hooks_on(model) == []


class Slow(torch.nn.Module):
    """Takes GPU time on the stand-in, one way or the other."""

    def __init__(self, cuda, forward_ms, backward_ms):
        super().__init__()

        class Work(torch.autograd.Function):
            forward = staticmethod(lambda _, x: cuda.launch(forward_ms) or x.clone())
            backward = staticmethod(lambda _, gradient: cuda.launch(backward_ms) or gradient)

        self.forward = Work.apply


def test_time_goes_to_the_module_that_spent_it(cuda, monkeypatch, capsys):
    inner = torch.nn.Sequential(Slow(cuda, 3, 30), Slow(cuda, 5, 50))
    model = torch.nn.Sequential(Slow(cuda, 1, 10), inner)
    cuda.launch(1e6)  # a profiler that waited would never return
    with profile_modules(model) as profile:
        Slow(cuda, 7, 70)(
            model(Slow(cuda, 9, 90)(torch.ones(2, requires_grad=True)))
        ).sum().backward()
        monkeypatch.setattr("tests.standins.cuda.Event.query", lambda event: True)
    ms = {path: round(region.gpu_ms.total) for path, region in profile.summary().items()}
    forward = {"": 9, "/0": 1, "/1": 8, "/1.0": 3, "/1.1": 5}
    assert ms == {f"forward{k}": v for k, v in forward.items()} | {
        f"backward{k}": 10 * v for k, v in forward.items()
    }
    assert profile.summary()["backward/1"].gpu_ms.self_total == pytest.approx(0, abs=1e-3)
    profile.print_report()
    assert "\n    1.1 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"depth": 0}, {"": 6}),
        ({"depth": 1, "every": 3}, {"": 2, "/stem": 2, "/block": 2, "/shared": 4, "/dropout": 2}),
        ({"by": "type"}, {"": 6, "/Linear": 24, "/Block": 6, "/ReLU": 6, "/Dropout": 6}),
    ],
)
def test_depth_type_and_one_step_in_n(options, expected):
    model = Awkward()
    with profile_modules(model, **options) as profile:
        outcome(model, steps=6)
    assert counts(profile) == {
        w + k: n for w in ("forward", "backward") for k, n in expected.items()
    }


def test_errors_pass_through_and_leave_nothing_behind():
    model = Awkward()
    with pytest.raises(RuntimeError, match="shapes"), profile_modules(model) as profile:  # noqa: PT012
        twin = copy.deepcopy(model)
        late = model(torch.ones(1, 16))["loss"]
        model(torch.ones(1, 3))
    before = counts(profile)
    late.backward()
    outcome(twin)
    assert counts(profile) == before
    assert before["forward/stem"] == 2
    assert hooks_on(model) == []


def test_a_backward_that_raised_is_counted_without_a_time():
    model = Awkward()
    with profile_modules(model) as profile:
        output = model(torch.ones(1, 16))
        output["extras"][0].register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            output["loss"].backward()
        time.sleep(0.01)
        outcome(model, steps=1)
    backward = profile.summary()["backward"]
    assert (backward.count, backward.host_ms.measured) == (2, 1)


@pytest.mark.parametrize("options", [{"by": "class"}, {"depth": -1}, {"every": 0}])
def test_bad_options(options):
    with pytest.raises(SettingError), profile_modules(Awkward(), **options):
        pass


def test_operators_need_no_model_and_are_told_apart_by_direction(capsys):
    weight = torch.ones(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with profile_ops() as profile:
        torch.nn.functional.gelu(weight @ weight).sum().backward()
        optimizer.step()
    weight @ weight
    expected = {"forward/mm": 1, "forward/gelu": 1, "backward/mm": 2, "backward/gelu_backward": 1}
    assert counts(profile).items() >= {**expected, "optimizer/add_": 1}.items()
    profile.print_report()
    assert "backward/mm" in capsys.readouterr().out


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_profiling_operators_changes_no_bit(reentrant):
    model = Awkward(reentrant=reentrant)
    plain = outcome(model)
    with profile_ops():
        assert identical(outcome(model), plain)
