import math

import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, START, chain, code_chain, gaussian_chain, undirected

families = pytest.mark.parametrize("factor", ["gaussian", "neural", "flow"])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@families
@dtypes
def test_constant_columns_have_no_edge_and_are_repeated(factor, dtype):
    x = torch.cat([gaussian_chain(300, 2, dtype=dtype), torch.tensor([[3.7, -1e9, 0]]).expand(300, 3)], 1)
    model = td.fit(x, factor=factor, training=BRIEF)
    assert undirected(model.structure) == {(0, 1)}
    assert model().log_prob(torch.cat([x, x + 1])).isfinite().all()
    assert torch.equal(model().sample((300,))[:, 2:4], x[:, 2:4])


def test_unseen_levels_and_pairs_score_finitely():
    x = torch.tensor([[0, 0, 0], [0, 1, 1]]).repeat(500, 1)
    model = td.fit(x)
    assert undirected(model.structure) == {(1, 2)}
    assert model().log_prob(torch.tensor([1, 0, 1])).isfinite()
    assert td.fit(x, smoothing=0)().log_prob(torch.tensor([0, 0, 1])) == -math.inf


@families
@dtypes
@pytest.mark.parametrize("decimals", [1, 12])
def test_exact_relations_are_kept(factor, dtype, decimals):
    base = gaussian_chain(1000, 2).exp().round(decimals=decimals).to(dtype)
    x = torch.cat([base, 2 * base[:, :1], base[:, 1:]], 1)
    model = td.fit(x[:500], factor=factor, training=BRIEF)
    assert undirected(model.structure) >= {(0, 2), (1, 3)}
    assert model().log_prob(x[500:]).median() > 20
    assert model().log_prob(x[500:]).isfinite().all()
    draws = model().sample((500,))
    assert_close(draws[:, 2:], draws[:, :2] * torch.tensor([2, 1]), atol=1e-4, rtol=1e-4)


@families
def test_units_change_only_the_jacobian(factor):
    x = gaussian_chain(500, 4)
    x[:, 3] = x[:, 3].exp()
    scale, shift = x.new_tensor([1e-8, 1e8, 1, 1e8]), x.new_tensor([0, 0, 1e9, 0])
    plain, moved = (td.fit(rows, factor=factor, training=BRIEF) for rows in (x, x * scale + shift))
    assert moved.structure == plain.structure
    assert_close(moved().log_prob(x * scale + shift) + scale.log().sum(), plain().log_prob(x), atol=1e-3, rtol=0)


@families
@pytest.mark.parametrize("shape", [(50, 1), (1, 3), (2, 3), (3, 40), (25, 60)])
@pytest.mark.parametrize("codes", [0, 1])
def test_tiny_and_wide_data_give_valid_models(factor, shape, codes):
    x = torch.randn(shape)
    x[:, :codes] = x[:, :codes] > 0
    f = td.fit(x, factor=factor, discrete=range(codes), training=BRIEF)()
    assert f.log_prob(torch.cat([x, x.flip(0).abs(), f.sample((20,))])).isfinite().all()


@families
def test_far_values_score_low_with_finite_gradients(factor):
    x = gaussian_chain(1000, 3, dtype=torch.float32)
    x[:, 2] = x[:, 2] ** 2
    model = td.fit(x, factor=factor, training=td.Training(max_steps=100))
    far = (torch.cat([torch.eye(3), -torch.eye(3)]) * 50 * x.std(0)).requires_grad_()
    scores = model().log_prob(far)
    scores.sum().backward()
    assert scores.isfinite().all()
    assert scores.max() < -15
    assert all(tensor.grad.isfinite().all() for tensor in [far, *model.parameters()])


def test_many_levels_and_oversized_tables():
    x = code_chain(3000, [1000, 600, 2, 2])
    x = torch.cat([x, x[:, :1] + torch.randn(3000, 1)], 1)
    edges = [(0, 1), (0, 2), (1, 2), (2, 3), (0, 4)]
    f = td.fit(x, factor="gaussian", discrete=range(4), structure=edges, training=START)()
    draws = f.sample((500,))
    assert f.log_prob(draws).isfinite().all()
    assert (draws[:, 4] - draws[:, 0]).abs().median() < 1.1


def with_cell(value):
    x = torch.zeros(20, 3)
    x[17, 1] = value
    return x


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (with_cell(math.inf), {}, "column 1 of x holds inf in row 17"),
        (torch.tensor([[0, math.nan]] * 3), {}, "column 1 of x is all missing"),
        (with_cell(math.inf), {"weights": torch.arange(20)}, "row 17"),
        (with_cell(-2).long(), {"discrete": [1]}, "column 1 of x holds -2 in row 17"),
        (with_cell(0.5), {"discrete": [1]}, "column 1 of x holds 0.5"),
        (with_cell(4), {"discrete": {1: 4}}, "column 1 of x holds 4.0"),
        (with_cell(1e12).long(), {"discrete": [1]}, "column 1 would have .* levels, and the limit is 1,024"),
        (with_cell(0), {"discrete": [3]}, "column 3"),
        (with_cell(0), {"discrete": [True, False, True]}, "column index"),
        (torch.zeros(0, 3), {}, "no rows"),
        (torch.zeros(5), {}, "2-d"),
        (torch.zeros(5, 2, 2), {}, "2-d"),
        (torch.zeros(1, 50_000), {}, "limit is 40,000"),
        (torch.randn(3, 10_001).fill_diagonal_(math.nan), {}, "with missing cells the limit"),
        (torch.full((2, 100), 1000), {}, "limit for counting"),
        ([["a", "b"]], {}, "real numbers"),
        (with_cell(0), {"weights": -torch.ones(20)}, "not negative"),
        (with_cell(0), {"weights": torch.zeros(20)}, "all zero"),
        (with_cell(0), {"weights": torch.ones(3)}, "weights must have shape"),
        (with_cell(0), {"structure": [*chain(3), (2, 0)]}, "cycle"),
        (with_cell(0), {"structure": chain(4)}, "node 3 is out of range"),
        (with_cell(0), {"validation": torch.zeros(4, 2)}, "3 columns, but in validation it has 2"),
        (with_cell(0), {"context": torch.zeros(4, 2)}, "context has 4 rows"),
        (with_cell(0), {"context": with_cell(math.nan)}, "context holds nan"),
        (with_cell(0), {"factor": "spline"}, "factor must be"),
        (with_cell(0), {"penalty": "mdl"}, "penalty must be"),
        (with_cell(0), {"smoothing": -1}, "smoothing must be"),
    ],
)
def test_bad_input_names_the_cause(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        td.fit(x, **options)
