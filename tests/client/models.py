"""Small models and data sets, with all that breaks naive profilers."""

import copy
import io
import pickle
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class SlowData(torch.utils.data.Dataset):
    """Four times one item, each taking 10 ms to load."""

    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.01)
        return self.item


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.relu = nn.Linear(width, width), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.linear(x)) + x


class Awkward(nn.Module):
    """In-place ReLU, a module used twice, dropout, a dict output and optional checkpointing."""

    def __init__(self, width=16, reentrant=None):
        super().__init__()
        self.stem, self.block = nn.Linear(width, width), Block(width)
        self.shared, self.dropout = nn.Linear(width, width), nn.Dropout(0.1)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        if self.reentrant is None:
            x = self.block(x)
        else:
            x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        x = self.shared(self.dropout(self.shared(input=x).tanh()))
        return {"loss": x.square().mean(), "extras": [x]}


def outcome(model, device="cpu", steps=2):
    """The outputs and gradients of some seeded steps."""
    torch.manual_seed(0)
    model.zero_grad()
    results = []
    for _ in range(steps):
        output = model(torch.randn(8, 16, device=device))
        output["loss"].backward()
        results += [output["extras"][0].detach(), *(p.grad.clone() for p in model.parameters())]
    return results


def identical(ours, theirs):
    return all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def _saved_and_loaded(model, x):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _compiled(model, x):
    torch._dynamo.reset()
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    compiled(x)
    assert len(graphs) == 1
    return compiled


USES = {
    "save": _saved_and_loaded,
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, x: copy.deepcopy(model),
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": _compiled,
}


def assert_fit(model, use):
    """What `use` makes of the model computes the same."""
    if ("export" in use or use == "compile") and torch.__version__ < "2.5":
        pytest.skip("a region breaks the graph before torch 2.5")
    x = torch.ones(1, 2)
    torch.testing.assert_close(USES[use](model, x)(x), model(x))


class Costly(torch.autograd.Function):
    """Spends 1 ms on the way forward, and 10 on the way back."""

    @staticmethod
    def forward(context, x, spend):
        context.spend = spend
        spend(1)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.spend(10)
        return gradient, None
