"""`surprise` against Gaussians' closed form, and against enumeration."""

import math

import pytest
import torch
from torch.special import log_ndtr
from torch.testing import assert_close

import tree_density as td
from tests.factors.test_rules import CASES, every_row, untrained
from tests.helpers import all_rows, shaken, with_gaps
from tests.queries.test_importance import twins
from tests.queries.test_quadrature import DIAMOND


def two_sided(f, x):
    alone = f.condition(x[:, None].masked_fill(torch.eye(x.shape[1], dtype=torch.bool), math.nan))
    z = (x - alone.mean.diagonal(0, 1, 2)) / alone.stddev.diagonal(0, 1, 2)
    return -(math.log(2) + log_ndtr(-z.abs()))


def enumerated(f, rows, x):
    masses, expected = f.log_prob(rows).exp(), torch.full_like(x, math.nan)
    for row, node in (~x.isnan()).nonzero().tolist():
        agrees = ((rows == x[row]) | x[row].isnan()).index_fill(1, torch.tensor(node), True).all(1)
        chances = rows[:, node].long().bincount(masses * agrees)
        expected[row, node] = -(chances[chances <= chances[int(x[row, node])] * 1.00001].sum() / chances.sum()).log()
    return expected


@pytest.mark.parametrize("noise", [1, 0.02])
def test_a_gaussian_cell_has_its_two_sided_tail(noise):
    f = twins(DIAMOND, noise)[0]
    x = with_gaps(f.sample((60,)), 0.15)
    x[:30, 1] += 5 * noise
    assert_close(f.surprise(x), two_sided(f, x), atol=0.1, rtol=0.02, equal_nan=True)


def test_missing_cells_in_a_network_are_sampled():
    exact, f = twins(DIAMOND, 0.7)
    x = with_gaps(exact.sample((20,)), 0.2)
    assert (f.with_tolerance(0.05).surprise(x) - two_sided(exact, x)).abs().nanmean() < 0.1


@pytest.mark.parametrize("components", [1, 2])
def test_levels_match_enumeration(components):
    levels = [3, 2, 4, 3]
    f = shaken(td.TreeDensity(DIAMOND, discrete=dict(enumerate(levels)), components=components), 1)()
    x = with_gaps(f.sample((12,)), 0.2)
    expected = enumerated(f, all_rows(levels).double(), x)
    assert_close(f.surprise(x.view(3, 4, 4)), expected.view(3, 4, 4), equal_nan=True)
    assert f.surprise(x[:0]).shape == (0, 4)


@pytest.mark.parametrize("case", ["chain", "a bounded sum", "atoms"])
def test_grids_atoms_and_rules_match_enumeration(case):
    rules, domains = CASES[case]
    f = untrained(rules, domains)()
    x = f.sample((12,))
    assert_close(f.surprise(x), enumerated(f, every_row(len(domains)), x), atol=0.02, rtol=0)
