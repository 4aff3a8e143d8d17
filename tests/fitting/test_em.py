"""Exact EM, one round at a time."""

import pytest
import torch

import tree_density as td
from tests.helpers import chain, code_chain, gaussian_chain, shaken, with_gaps
from tree_density.data.reading import read_rows
from tree_density.fitting.em import Estimate, em
from tree_density.fitting.spec import Spec

LEVELS = [3, 2, 4, 2]


def log_prior(model, smoothing):
    """Dirichlet, up to a constant: pseudo-counts for each table cell, and for each component's weight."""
    total = 0 if model.mixing is None else 0.5 / model.components**0.5 * model.mixing.log_softmax(0).sum()
    for term in model.factorisation().terms if smoothing else ():
        for node, table in zip(term.nodes.tolist(), term.factor.log_tables, strict=True):
            settings = (
                model.components * torch.tensor([1, *(LEVELS[at] for at in model.structure.parents[node])]).prod()
            )
            total += smoothing * table[:settings, : LEVELS[node]].sum()
    return total


@pytest.mark.parametrize("edges", [chain(4), [(0, 1), (0, 2), (1, 2), (2, 3)]], ids=["tree", "network"])
@pytest.mark.parametrize(("components", "share"), [(1, 0.4), (3, 0), (3, 0.3)], ids=["missing", "mixture", "both"])
@pytest.mark.parametrize(("kind", "smoothing"), [("codes", 0), ("codes", 2), ("values", 0)])
@torch.no_grad()
def test_no_round_lowers_the_log_likelihood_plus_the_log_prior(kind, smoothing, components, share, edges):
    discrete = dict(enumerate(LEVELS)) if kind == "codes" else {}
    x = code_chain(300, LEVELS).double() if discrete else gaussian_chain(300, 4) + 2 * torch.randint(3, (300, 1))
    x, weights = with_gaps(x, share), torch.randint(1, 4, (300,)).double()
    model = shaken(td.TreeDensity(edges, factor="gaussian", discrete=discrete, components=components), 0.5)
    spec = Spec.checked("gaussian", None, 0, structure=model.structure, components=components, smoothing=smoothing)
    rows, objectives = read_rows(x, discrete, weights)[0], []
    for _ in range(15):
        objectives.append(model().log_prob(x) @ weights + log_prior(model, smoothing))
        model = em(Estimate(spec, model), spec, rows, None, 1).fitted
    gains = torch.stack(objectives).diff()
    assert gains.min() > -1e-8
    assert gains[1:].sum() > 1  # it goes on climbing after the first round
