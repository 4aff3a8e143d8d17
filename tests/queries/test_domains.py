"""Queries on variables with bounds, grids and atoms, against sums over their values."""

import math

import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.factors.test_recorded import Logistic
from tests.helpers import shaken

NAN = math.nan
DOMAINS = [
    td.Domain(0, step=1),
    td.Domain(-1, 1.2, step=0.5, atoms=[0, 0.3]),
    td.Domain(-0.5, step=0.05, atoms=[0]),
    td.Domain(step=0.01),
    td.Domain(0.5, 3),
    td.Domain(high=0.5, atoms=[0.5, -1]),
]


def values_of(domain, reach=12, count=1500):
    """Values, and their measures."""
    low, high = max(domain.ends[0], -reach), min(domain.ends[1], reach)
    step = domain.step or (high - low) / count
    values = torch.arange(low + (0 if domain.step else step / 2), high + step / 4, step, dtype=torch.float64)
    stray = [atom for atom in domain.atoms if (values - atom).abs().min() > 1e-9]
    measures = torch.cat([torch.full_like(values, step), values.new_ones(len(stray))])
    return torch.cat([values, values.new_tensor(stray)]), measures


@torch.no_grad()
def enumerate_rows(f, row, domains, **options):
    """Every completion of a row, and its mass."""
    (open_,) = row.isnan().nonzero(as_tuple=True)
    values, measures = zip(*(values_of(domains[node], **options) for node in open_.tolist()), strict=True)
    points = torch.cartesian_prod(*values).view(-1, len(open_))
    rows = row.double().repeat(len(points), 1).index_copy(1, open_, points)
    return rows, f.log_prob(rows).double().exp() * torch.cartesian_prod(*measures).view(len(rows), -1).prod(1)


def check(f, row, domains, atol=0.01, draws=4000, **options):
    rows, masses = enumerate_rows(f, row, domains, **options)
    given, shares = f.condition(row), masses / masses.sum()
    mean = shares @ rows
    spread = (shares @ (rows - mean).square()).sqrt()
    assert f.log_prob(row).item() == pytest.approx(masses.sum().log().item(), abs=atol)
    assert ((given.mean - mean).abs() <= 2 * atol * spread + 1e-4).all()
    assert_close(given.variance.sqrt().double(), spread, rtol=4 * atol, atol=1e-3)
    drawn = given.sample((draws,))
    assert f.log_prob(drawn).isfinite().all()
    for cut in drawn.quantile(drawn.new_tensor([0.1, 0.5, 0.8]), 0, interpolation="lower") + 1e-4:
        assert_close((drawn < cut).double().mean(0), shares @ (rows < cut).double(), atol=0.025 + atol, rtol=0)
    return rows


@pytest.mark.parametrize("factor", ["gaussian", "neural", "flow", Logistic])
@pytest.mark.parametrize("domain", DOMAINS, ids=str)
def test_a_missing_cell_is_summed_over_its_domain(factor, domain):
    f = shaken(td.TreeDensity([(0, 1), (1, 2)], factor=factor, domains={1: domain}), 0.1)()
    row = torch.tensor([0.4, NAN, 0.8])
    rows = check(f, row, {1: domain}, reach=20)
    assert f.log_prob(f.condition(row).mode) > f.log_prob(rows).max() - 1e-3


@pytest.mark.parametrize("components", [1, 2])
@pytest.mark.parametrize("pair", [(0, 2), (2, 1), (4, 0), (1, 5), (5, 4)])
def test_linked_missing_cells_are_summed_together(pair, components):
    domains = {0: DOMAINS[pair[0]], 1: DOMAINS[pair[1]], 2: DOMAINS[0]}
    model = td.TreeDensity([(0, 1), (1, 2)], factor="gaussian", domains=domains, components=components, context_size=1)
    check(shaken(model, 0.3)(torch.tensor([0.3])), torch.tensor([NAN, NAN, 1.0]), domains, count=200)
