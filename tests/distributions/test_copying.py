import copy
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, chain, shaken


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
@pytest.mark.parametrize(
    "options", [{"factor": "gaussian"}, {"components": 2}, {"discrete": range(3), "components": 2}]
)
def test_a_used_distribution_copies_with_gradients_on(options, duplicate):
    model = shaken(td.TreeDensity(chain(3), context_size=1, **options))
    f = model(2 * torch.ones(1, dtype=torch.float64, requires_grad=True))
    given = f.condition([math.nan, 1, 0])
    for original in f, given, given.marginal(0), f.component(0):
        mean, x = original.mean, original.sample((3,))
        new = duplicate(original)
        assert_close((new.mean, new.log_prob(x)), (mean, original.log_prob(x)), equal_nan=True)
        new.log_prob(x).sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_mixture_on_collinear_columns_answers():
    a, b = torch.randn(2, 500)
    x = torch.stack([a, b, a + b, a, 1 - 3 * a], 1)
    tree = td.fit(x, components=3, training=BRIEF)()
    assert copy.deepcopy(tree).condition([math.nan, 1, 3, math.nan, math.nan]).mean.isfinite().all()
    network = td.fit(x, structure=[(0, 2), (1, 2), (0, 3), (0, 4)], training=BRIEF)().with_tolerance(0.1)
    mean = network.condition([math.nan, 1, 3, math.nan, math.nan]).mean
    assert_close(mean, torch.tensor([2.0, 1, 3, 2, -5]), atol=1e-3, rtol=0)
