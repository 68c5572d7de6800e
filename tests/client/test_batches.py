import dataclasses
import types

import pytest

torch = pytest.importorskip("torch")
from torch import ones  # noqa: E402
from torch.utils.data import BatchSampler, DataLoader  # noqa: E402

from gpumond.client.integrations.batches import batch_size_of, samples_in  # noqa: E402


@dataclasses.dataclass
class Fields:
    name: str
    x: object


@pytest.mark.parametrize(
    ("batch", "full", "samples"),
    [
        (ones(5, 8), 8, 5),
        (ones(5, 8).numpy(), None, 5),
        ([ones(1, 3), ones(1)], 2, 1),
        ({"scale": torch.tensor(1), "x": ones(5)}, None, 5),
        (Fields("a", ones(5)), None, 5),
        ([[ones(3, 9, 9)] * 8, [{"boxes": ones(2, 4)}] * 8], 8, 8),
        (ones(100, 8, 3), 8, 8),
        ({"input_ids": ones(1, 99), "position_ids": ones(1, 99)}, 8, 8),
        ({"input_ids": ones(1, 9), "position_ids": ones(1, 9), "attention_mask": ones(1, 9)}, 8, 1),
        (types.SimpleNamespace(num_graphs=5), 8, 5),
        (["a", "b", "c"], 8, 3),
        ({"prompt": ["a", "b", "c"]}, None, 3),
        (object(), 8, 8),
        (object(), None, None),
    ],
)
def test_samples(batch, full, samples):
    assert samples_in(batch, full) == samples


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"batch_size": 4}, 4),
        ({"batch_sampler": BatchSampler(range(9), 4, drop_last=False)}, 4),
        ({"batch_sampler": [[0, 1]]}, None),
        ({"batch_size": None}, None),
        ({}, None),
    ],
)
def test_a_loaders_batch_size(options, size):
    assert batch_size_of(DataLoader(range(9), **options)) == size
