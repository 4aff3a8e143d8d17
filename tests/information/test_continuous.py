import math

import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.helpers import gaussian_chain, undirected


def test_gaussian_estimator_is_the_closed_form():
    x = gaussian_chain(3000, 300)
    expected = -0.5 * (1 - x.T.corrcoef().fill_diagonal_(0) ** 2).log()
    assert_close(td.mutual_information(x, estimator="gaussian"), expected)


@pytest.mark.parametrize("estimator", ["binned", "gaussian"])
def test_mixed_pair_against_quadrature(estimator):
    kind = torch.randint(2, (20_000,)).double()
    grid = torch.linspace(-10, 10, 4001).double()
    density = (torch.exp(-(grid**2) / 2) + torch.exp(-((grid - 1) ** 2) / 2)) / (2 * math.sqrt(2 * math.pi))
    truth = -torch.trapezoid(density * density.log(), grid) - 0.5 * math.log(2 * math.pi * math.e)
    x = torch.stack([kind + torch.randn_like(kind), kind], 1)
    assert td.mutual_information(x, estimator=estimator)[0, 1].item() == pytest.approx(truth.item(), abs=0.01)


@pytest.mark.parametrize("correlation", [0.3, 0.9, 0.999, 0.99999])
@pytest.mark.parametrize("transform", [torch.clone, torch.exp])
def test_default_estimator_does_not_saturate(correlation, transform):
    x = gaussian_chain(10_000, 2, correlation)
    information = td.mutual_information(transform(x))[0, 1].item()
    assert information == pytest.approx(-0.5 * math.log(1 - x.T.corrcoef()[0, 1] ** 2), rel=0.03)


def test_independent_columns_are_near_zero():
    x = torch.cat([torch.randn(2000, 8), torch.rand(2000, 8).log(), torch.randint(5, (2000, 4))], 1)
    information = td.mutual_information(x)
    assert 0 <= information.min() <= information.max() < 0.012


def test_shared_zeros_are_not_infinitely_informative():
    x = torch.rand(5000, 2) * (torch.rand(5000, 1) < 0.5)
    assert td.mutual_information(x)[0, 1].item() == pytest.approx(math.log(2), abs=0.2)


def test_planted_nonlinear_tree_is_found():
    links = [lambda p, e: p**2 + 0.7 * e, lambda p, e: (3 * p).sin() + 0.5 * e, lambda p, e: (0.2 + p.abs()) * e]
    x, edges = torch.randn(5000, 25), set()
    for child in range(1, 25):
        parent = int(torch.randint(child, ()))
        value = links[child % 3](x[:, parent].clamp(-4, 4), x[:, child])
        x[:, child] = (value - value.mean()) / value.std()
        edges.add((parent, child))
    assert len(undirected(td.learn_structure(x)) & edges) >= 23
