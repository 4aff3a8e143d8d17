import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torch.utils.data import DataLoader

import tree_density as td
from tests.helpers import START

SOURCES = {
    "int64": lambda x: x,
    "int32": lambda x: x.int(),
    "array": lambda x: x.numpy().astype(np.uint64),
    "stream": lambda x: DataLoader(x, batch_size=300),
}


def walk(spread):
    return (spread * torch.randn(1000, 3).cumsum(1)).long()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("offset", "spread"), [(1_700_000_000, 20), (16_000_000, 2)])
def test_an_offset_of_integers_only_shifts_the_density(source, offset, spread):
    x = walk(spread)
    centred = td.fit(x.double(), discrete=[], factor="gaussian")()
    shifted = td.fit(SOURCES[source](x + offset), discrete=[], factor="gaussian")()
    assert_close(shifted.log_prob(x + offset), centred.log_prob(x), atol=1e-5, rtol=0)
    assert_close(shifted.sample((20_000,)).std(0), x.double().std(0), atol=0, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_an_offset_of_the_context_changes_nothing(dtype):
    context, x = walk(20).to(dtype).tensor_split([1], 1)
    first, second = (
        td.fit(x.float(), factor="gaussian", context=given)(given).log_prob(x).double()
        for given in (context, context + 1_700_000_000)
    )
    assert_close(first, second, atol=1e-4, rtol=0)


def test_codes_and_moderate_integers_keep_the_default_dtype():
    assert td.fit(torch.randint(1000, 1002, (50, 1)))().sample().dtype == torch.float32
    assert td.fit(walk(20) + 2000, discrete=[], training=START)().sample().dtype == torch.float32


def test_integers_too_close_for_float64_are_refused():
    x = walk(20)
    x[:, 1] += 1_700_000_000_000_000_000
    with pytest.raises(ValueError, match=r"column 1 .* subtract an offset"):
        td.fit(x, discrete=[], factor="gaussian")


def test_a_gaussian_scale_follows_a_one_hot_context():
    label = torch.randint(3, (6000,))
    x = torch.randn(6000, 1) * torch.tensor([0.01, 0.3, 30])[label, None]
    spread = td.fit(x, factor="gaussian", context=one_hot(label))(torch.eye(3)).variance[:, 0].sqrt()
    assert_close(spread, torch.stack([x[label == level].std() for level in range(3)]), atol=0, rtol=0.02)
