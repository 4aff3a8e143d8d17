"""How much evidence a repeated row is."""

import math

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, all_rows, gaussian_chain, mean_score, mixed_rows

forms = pytest.mark.parametrize("form", ["weights", "repeats"])


def counted(x, counts, form, context=None):
    """The arguments of `fit` for `counts` copies of each row."""
    if form == "weights":
        return {"x": x, "context": context, "weights": counts}
    order = torch.arange(len(x)).repeat_interleave(counts)
    order = order[torch.randperm(len(order))]
    return {"x": x[order], "context": None if context is None else context[order]}


@pytest.mark.parametrize(("form", "low", "high"), [("repeats", 10, 11), ("repeats", 1, 8), ("weights", 500, 5000)])
def test_copies_of_continuous_rows_do_not_overfit_a_flow(form, low, high):
    x, test = gaussian_chain(200, 3), gaussian_chain(4000, 3)
    truth = Normal(0, torch.tensor([1, 0.6, 0.6])).entropy().sum().neg()
    model = td.fit(**counted(x, torch.randint(low, high, (200,)), form), training=td.Training(max_steps=200))
    assert mean_score(model, test) > truth - 0.1


@forms
@pytest.mark.parametrize("kind", ["values", "mixed", "missing"])
def test_equally_many_copies_of_each_row_change_nothing(kind, form):
    x = gaussian_chain(150, 3) if kind == "values" else mixed_rows(150)
    x = x.scatter(1, torch.randint(4, (150, 1)), math.nan) if kind == "missing" else x
    copies = {"x": x.repeat(6, 1)} if form == "repeats" else {"x": x, "weights": torch.full((150,), 6)}
    once, often = td.fit(x, training=BRIEF), td.fit(**copies, training=BRIEF)
    assert_close(often.state_dict(), once.state_dict())


@forms
def test_copies_of_continuous_rows_make_no_network_and_no_mixture(form):
    rows = counted(torch.randn(200, 20), torch.randint(20, 40, (200,)), form)
    model = td.fit(**rows, factor="gaussian", max_parents="auto", components="auto")
    assert len(model.structure.edges) <= 2  # of 190 pairs
    assert model.components == 1


@forms
def test_counts_of_discrete_rows_are_evidence(form):
    x, counts = all_rows([2, 2]), torch.tensor([11, 9, 9, 11])
    assert not td.fit(**counted(x, counts, form)).structure.edges
    model = td.fit(**counted(x, 200 * counts, form))
    assert_close(model().log_prob(x).exp(), counts / 40, atol=1e-3, rtol=0)


@forms
def test_counts_of_discrete_rows_are_split_so_that_auto_can_use_them(form):
    # Were each distinct row held out whole, the training rows would give it no mass, and independence would win.
    x = all_rows([2, 2, 2])
    counts = torch.where(x.sum(1) >= 2, x[:, 2] * 600 + 100, 700 - x[:, 2] * 650) + 300 * (x[:, 0] != x[:, 1])
    model = td.fit(**counted(x, counts, form), max_parents="auto")
    assert_close(model().log_prob(x).exp(), counts / counts.sum(), atol=1e-3, rtol=0)


@forms
@pytest.mark.parametrize("doses", [[0.0, 1.0, 2.0, 3.0], [0.13, 0.5, 1.7, 3.1]], ids=["even", "uneven"])
def test_counts_at_fixed_doses_are_evidence(doses, form):
    """Two outcomes, of which the first follows the dose and the second weakly follows the first."""
    cells = all_rows([4, 2, 2])
    context, x = torch.tensor(doses)[cells[:, :1]], cells[:, 1:]
    chance = ((2 * x[:, 0] - 1) * (context[:, 0] - 1.5)).sigmoid() * torch.where(x[:, 0] == x[:, 1], 0.6, 0.4)
    model = td.fit(**counted(x, (2000 * chance).round().long(), form, context))
    assert len(model.structure.edges) == 1
    assert chance @ (chance.log() - model(context).log_prob(x)) / 4 < 0.008  # the edge alone is worth 0.02


@forms
def test_rounded_values_that_repeat_by_chance_are_evidence(form):
    x, counts = (3 * gaussian_chain(20_000, 2, 0.05)).round().add(0.5).unique(dim=0, return_counts=True)
    assert len(td.learn_structure(**counted(x, counts, form), factor="gaussian").edges) == 1
