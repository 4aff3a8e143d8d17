"""A row's answer is the one that it gets alone."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, chain, shaken, with_gaps
from tree_density.queries import elimination

NAN = math.nan
NETWORK = [(0, 1), (0, 2), (1, 2), (2, 3)]
QUERIES = [
    lambda f, x: f.log_prob(x),
    lambda f, x: f.component_probabilities(x),
    lambda f, x: f.condition(x).mean,
    lambda f, x: f.condition(x).variance,
    lambda f, x: f.condition(x).mode,
    lambda f, x: f.condition(x).marginal(0).probs,
]


@pytest.mark.parametrize("components", [1, 3])
@pytest.mark.parametrize("edges", [NETWORK, chain(4)])
@torch.no_grad()
def test_exact_rows_stay_exact_beside_rows_that_are_not(edges, components):
    model = shaken(td.TreeDensity(edges, discrete={0: 3, 3: 2}, components=components))
    x = model().sample((4,))
    x[0, 1] = x[1, 0] = x[3, 0] = x[3, 3] = NAN
    f = model().with_tolerance(0.3)
    for query in [*QUERIES, lambda f, x: f.condition(x).marginal(1).mean]:
        assert_close(query(f, x)[1:], torch.stack([query(model(), row) for row in x[1:]]), atol=1e-6, rtol=0)
    draws = f.condition(x).sample((3,))
    assert ((draws == x) | x.isnan()).all() and draws.isfinite().all()


def test_a_batch_needs_no_tolerance_if_none_of_its_rows_does():
    model = shaken(td.TreeDensity(NETWORK, discrete=[0], context_size=1))
    context = torch.randn(3, 1, 1).double()
    x = model(context).sample((2,)).squeeze(2).transpose(0, 1).clone()
    x[:, 0, 3] = x[:, 1, 0] = NAN
    alone = torch.stack([model(context[i, 0]).log_prob(x[i, j]) for i in range(3) for j in range(2)])
    assert_close(model(context).log_prob(x).flatten(), alone)


def test_rows_are_eliminated_apart_when_their_union_is_past_the_budget(monkeypatch):
    edges = [(a, b) for b in range(12) for a in range(max(0, b - 4), b)]
    f = shaken(td.TreeDensity(edges, discrete=dict.fromkeys(range(12), 3)), 1)()
    x = with_gaps(f.sample((30,)), 0.2)
    expected = [query(f, x) for query in QUERIES]
    monkeypatch.setattr(elimination, "BUDGET", 3000)
    with pytest.raises(ValueError, match="with_tolerance"):
        f.log_prob(torch.tensor([NAN] * 11 + [0]))
    assert_close([query(f, x) for query in QUERIES], expected)


@pytest.mark.filterwarnings("ignore::tree_density.table.model.TableNote")
def test_a_table_scores_and_fills_an_exact_row_as_it_would_alone():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 4)).cumsum(1), columns=list("abcd"))
    data["a"] = np.where(data.a > 0, "high", "low")
    table = td.fit_table(data, structure=[("abcd"[a], "abcd"[b]) for a, b in NETWORK], training=BRIEF)
    rows = data[:9].copy()
    rows.loc[0, "b"], rows.loc[1:, "a"] = NAN, None
    assert table.score(rows)[1:] == pytest.approx(table.score(rows[1:]), abs=1e-4)
    assert table.impute(rows)[1:].equals(table.impute(rows[1:]))
    errors = []
    for copies in 1, 300:  # a row that needs draws gets as many in a large table as alone
        table.score(rows.iloc[[0] * copies])
        errors.append(table.error)
    assert errors[1] == pytest.approx(errors[0], rel=0.7)
