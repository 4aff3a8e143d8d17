"""The options of `fit`, in combination."""

import itertools
import math
import random

import pytest
import torch

import tree_density as td
from tests.helpers import all_rows, code_chain, gaussian_chain, mean_score, with_gaps

OPTIONS = {
    "factor": ["gaussian", "neural", "flow"],
    "max_parents": [0, 1, 2, "auto"],
    "components": [1, 3, "auto"],
    "discrete_factor": ["auto", "table", "logistic"],
    "penalty": ["auto", "aic", "bic", "none"],
    "smoothing": [None, 0, 2],
    "context": [None, "numbers", "classes"],
    "weights": [None, "whole", "relative"],
    "missing": [0, 0.25],
    "columns": ["codes", "values", "mixed"],
}
LEVELS = {"codes": [2, 3, 2, 2], "values": [0, 0], "mixed": [3, 0, 2]}


def pairs_of(case):
    return set(itertools.combinations(case.items(), 2))


def covering_set(options):
    """Cases among which every two values of different options meet, chosen greedily from seeded random ones."""
    stream = random.Random(0)
    pool = [{name: stream.choice(values) for name, values in options.items()} for _ in range(600)]
    pool, cases = [(case, pairs_of(case)) for case in pool], []
    left = set().union(*(pairs for _, pairs in pool))
    assert len(left) == sum(len(a) * len(b) for a, b in itertools.combinations(options.values(), 2))
    while left:
        case, pairs = max(pool, key=lambda entry: len(entry[1] & left))
        cases.append(case)
        left -= pairs
    return cases


def problem(case, rows=200):
    """Rows, and the options of `fit` for them."""
    options = dict(case)
    levels, share = torch.tensor(LEVELS[options.pop("columns")]), options.pop("missing")
    x = gaussian_chain(rows, len(levels))
    contexts = {"numbers": x[:, :1] + torch.randn(rows, 1), "classes": (x[:, :1] + torch.randn(rows, 1) > 0).long()}
    weights = {"whole": torch.randint(4, (rows,)), "relative": torch.rand(rows)}
    x = torch.where(levels > 0, (torch.special.ndtr(x) * levels).floor(), x)
    options |= {"context": contexts.get(case["context"]), "weights": weights.get(case["weights"])}
    return with_gaps(x, share), options | {"discrete": levels.nonzero()[:, 0].tolist()}


@torch.no_grad()
def total_mass(f, levels):
    """By enumeration and the midpoint rule, on a grid that is fine near 0 and reaches far into the tails."""
    line = torch.linspace(-5, 5, 201 if levels.count(0) > 1 else 1001).double()
    numbers, widths = line.sinh(), line.cosh() * line.diff()[0]
    points = torch.cartesian_prod(*(torch.arange(count).double() if count else numbers for count in levels))
    volumes = torch.cartesian_prod(*(torch.ones(count).double() if count else widths for count in levels)).prod(1)
    return (f.log_prob(points).exp() @ volumes).item()


def check_is_normalised(model, case, options):
    f = model(None if options["context"] is None else options["context"][0])
    assert total_mass(f, LEVELS[case["columns"]]) == pytest.approx(1, abs=1e-9 if case["columns"] == "codes" else 3e-4)
    assert f.log_prob(f.sample((20,))).isfinite().all()


cases = pytest.mark.parametrize("case", covering_set(OPTIONS), ids=lambda case: "-".join(map(str, case.values())))


@cases
def test_any_two_options_give_a_normalised_model_with_the_structure_of_learn_structure(case):
    x, options = problem(case)
    model = td.fit(x, **options, training=td.Training(max_steps=5))
    check_is_normalised(model, case, options)
    assert case["components"] in ("auto", model.components)
    assert case["max_parents"] == "auto" or model.structure.max_parents <= case["max_parents"]
    assert td.learn_structure(x, **options, training=td.Training(max_steps=5)) == model.structure


@cases
def test_no_time_still_gives_a_usable_model(case):
    x, options = problem(case)
    model = td.fit(x, **options, training=td.Training(max_seconds=0))
    check_is_normalised(model, case, options)
    assert not model.history


def test_learn_structure_follows_fit_to_logistic_factors():
    x = torch.randint(2, (1500, 11)).double()
    x[:, 8:] = torch.bernoulli(((2 * x[:, :8] - 1) @ torch.randn(8, 3).double().sign()).sigmoid())
    options = {"max_parents": 8, "training": td.Training(max_steps=100)}
    model = td.fit(x, **options)
    assert model.discrete_factor == "logistic"
    assert td.learn_structure(x, **options) == model.structure


@pytest.mark.parametrize("components", [2, 33, 65])
def test_smoothing_means_the_same_for_a_mixture_of_any_size(components):
    x, rows = code_chain(600, [2] * 4, copy=0.8), all_rows([2] * 4)
    sharp, flat = (td.fit(x, components=components, smoothing=smoothing) for smoothing in (0.01, 1e6))
    frequencies = (x[:, None] == rows).all(2).double().mean(0)
    assert mean_score(sharp, x) == pytest.approx(-torch.special.entr(frequencies).sum().item(), abs=0.02)
    assert flat().log_prob(rows).tolist() == pytest.approx([-4 * math.log(2)] * 16, abs=1e-3)
