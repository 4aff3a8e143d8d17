"""Each "auto" against the fixed choices, on rows drawn from planted models."""

import pytest
import torch

import tree_density as td
from tests.helpers import mean_score, with_gaps

ROWS = 1000


def planted_mixture(kind, rows):
    """Four clusters, within each of which the columns are independent."""
    pattern = (torch.arange(12) % 4 == torch.randint(4, (rows, 1))).double()
    if kind == "codes":
        return torch.bernoulli(0.05 + 0.9 * pattern)
    return 3 * pattern[:, :8] + 0.4 * torch.randn(rows, 8)


def planted_network(kind, rows):
    """Nodes 3 and 4 have two and three parents."""
    x = torch.randn(rows, 5).double()
    if kind == "codes":
        x[:, :3] = x[:, :3].sign()
    x[:, 3] = x[:, 0] + x[:, 1] + 0.4 * x[:, 3] - float(kind == "codes")
    x[:, 4] = x[:, 0] - x[:, 1] + x[:, 2] + 0.4 * x[:, 4]
    return (x > 0).double() if kind == "codes" else x


def presented(x, how):
    """The rows and their weights."""
    if how == "whole weights" and not x.frac().any():  # for discrete rows these are counts, so they must be true ones
        return x.unique(dim=0, return_counts=True)
    if how == "missing":
        return with_gaps(x, 0.3), None
    if how == "repeats":
        return x.repeat(3, 1), None
    return x, torch.rand(len(x)) + 0.2 if how == "relative weights" else torch.randint(500, 5000, (len(x),))


@pytest.mark.parametrize("how", ["missing", "relative weights", "whole weights", "repeats"])
@pytest.mark.parametrize("kind", ["codes", "values"])
@pytest.mark.parametrize(
    ("option", "planted", "choices"),
    [("components", planted_mixture, (1, 4, 8)), ("max_parents", planted_network, (1, 3, 4))],
    ids=["components", "max_parents"],
)
def test_auto_is_as_good_as_the_best_fixed_choice(option, planted, choices, kind, how):
    (x, weights), test = presented(planted(kind, ROWS), how), planted(kind, 4000)
    options = {"factor": "gaussian", "weights": weights, "training": td.Training(max_steps=10)}
    auto, simplest, *others = (
        mean_score(td.fit(x, **options, **{option: choice}), test) for choice in ("auto", *choices)
    )
    assert max(others) > simplest + 0.15  # so the choice matters
    assert auto > max(others) - 0.1


def test_trade_off_scores_the_observed_cells():
    train, held_out = with_gaps(planted_network("values", 3000), 0.3).chunk(2)
    for point in td.trade_off(train, [0, 1, 3], factor="gaussian", validation=held_out):
        model = td.fit(train, structure=point.structure, factor="gaussian")
        assert point.held_out == pytest.approx(mean_score(model, held_out), abs=0.005)
