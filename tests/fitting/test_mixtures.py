import math

import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score
from torch.distributions import Bernoulli, MultivariateNormal
from torch.testing import assert_close

import tree_density as td
from tests.helpers import (
    BRIEF,
    all_rows,
    chain,
    code_chain,
    gaussian_chain,
    mean_score,
    mixed_rows,
    shaken,
    structures,
    with_gaps,
)
from tests.queries.test_exact import enumerated, gradients

NAN = math.nan


def by_hand(model, x, context=None):
    """(components, rows) log-densities of each component together with each row."""
    return (
        model(context).component(torch.arange(model.components)[:, None]).log_prob(x)
        + model.mixing.log_softmax(0)[:, None]
    )


@given(structures(largest=5), st.sampled_from([2, 3, 5]), st.sampled_from(["table", "logistic"]), st.booleans())
def test_discrete_mixtures_match_enumeration(structure, size, family, has_context):
    levels = [size, 2, size, 2, 2][: len(structure)]
    options = {"discrete": dict(enumerate(levels)), "discrete_factor": family, "context_size": int(has_context)}
    model = shaken(td.TreeDensity(structure, components=3, **options), 0.7)
    context = torch.randn(1) if has_context else None
    f, rows = model(context), all_rows(levels).double()
    assert f.log_prob(rows).exp().sum().item() == pytest.approx(1)
    assert_close(f.log_prob(rows), by_hand(model, rows, context).logsumexp(0))
    assert_close(
        *(
            gradients(scores, model)
            for scores in (model(context).log_prob(rows), by_hand(model, rows, context).logsumexp(0))
        )
    )
    x = with_gaps(f.sample((6,)), 0.5)
    joint = enumerated(f, levels, x)
    assert_close(f.log_prob(x), joint.sum(1).log())
    assert_close(f.condition(x).mean, joint / joint.sum(1, keepdim=True) @ rows)
    assert_close(f.component_probabilities(x), by_hand(model, x, context).softmax(0).T)
    assert_close(f.condition(x).sample((4000,)).mean(0), f.condition(x).mean, atol=0.12, rtol=0)
    assert_close(f.sample((10_000,)).mean(0), f.mean, atol=0.07, rtol=0)
    assert (f.log_prob(f.condition(x).mode) > joint.amax(1).log() - 0.7).all()


@pytest.mark.parametrize("factor", ["gaussian", "flow"])
def test_continuous_mixtures_of_trees_match_a_grid(factor):
    f = shaken(td.TreeDensity(chain(3), factor=factor, components=3), 0.5 if factor == "gaussian" else 0.1)()
    line = torch.linspace(-14, 14, 400).double()
    grid = torch.cartesian_prod(line, line, torch.ones(1).double())
    x = torch.tensor([NAN, NAN, 1])
    with torch.no_grad():
        joint, conditional = f.log_prob(grid), f.condition(x)
        assert_close(f.log_prob(x), joint.logsumexp(0) + 2 * line.diff()[0].log(), atol=0.005, rtol=0)
        assert_close(conditional.mean, joint.softmax(0) @ grid, atol=0.01, rtol=0)
        draws = conditional.sample((20_000,))
        assert_close(draws.var(0), conditional.variance, atol=1e-9, rtol=0.06)
        assert_close(conditional.marginal(1).icdf(0.9), draws[:, 1].quantile(0.9), atol=0.06, rtol=0)
    assert not f.has_rsample


def test_monte_carlo_on_a_mixture_of_networks_matches_a_grid():
    f = shaken(td.TreeDensity([(0, 1), (0, 2), (1, 2)], factor="neural", components=4), 0.15)()
    line, x = torch.linspace(-15, 15, 2000).double(), torch.tensor([NAN, 0.5, 1]).double()
    rows = torch.where(x.isnan(), line[:, None], x)
    with torch.no_grad():
        joint, allowed = f.log_prob(rows), f.with_tolerance(0.01)
        assert_close(allowed.log_prob(x), joint.logsumexp(0) + line.diff()[0].log(), atol=0.02, rtol=0)
        assert_close(
            allowed.component_probabilities(x), joint.softmax(0) @ f.component_probabilities(rows), atol=0.01, rtol=0
        )
        assert_close(allowed.condition(x).sample((5000,)).mean(0), joint.softmax(0) @ rows, atol=0.06, rtol=0)


def test_a_mixture_is_a_pyro_distribution_and_saves(tmp_path):
    model = shaken(td.TreeDensity(chain(3), discrete=[1, 2], components=4, discrete_factor="logistic", context_size=1))
    f = model(torch.ones(1))
    with pyro.plate("rows", 5):
        x = pyro.sample("x", f)
    trace = pyro.poutine.trace(f.sample_sites).get_trace()
    row, label = trace.nodes["_RETURN"]["value"], trace.nodes["component"]["value"]
    assert_close(trace.log_prob_sum(), by_hand(model, row, torch.ones(1))[label, 0])
    model.save(tmp_path / "model")
    assert_close(td.load(tmp_path / "model", device=x.device)(torch.ones(1)).log_prob(x), f.log_prob(x))


def clusters(kind, rows):
    """Three clusters of unequal sizes, and each row's."""
    labels = torch.multinomial(torch.tensor([0.55, 0.3, 0.15]), rows, replacement=True)
    pattern = (torch.arange(12) % 3 == labels[:, None]).double()
    codes = (torch.rand(rows, 12) < 0.1 + 0.8 * pattern).double()
    values = gaussian_chain(rows, 6, 0.6) * (0.5 + 0.5 * labels[:, None]) + 4 * pattern[:, :6]
    return {"codes": codes, "values": values, "mixed": torch.cat([codes[:, :6], values[:, :3]], 1)}[kind], labels


def true_score(kind, x):
    """The mean log-density of rows under the model of `clusters`."""
    labels, (codes, size) = torch.arange(3)[:, None], {"codes": (12, 0), "values": (0, 6), "mixed": (6, 3)}[kind]
    pattern, places = (torch.arange(12) % 3 == labels).double(), torch.arange(size).double()
    joint = torch.tensor([0.55, 0.3, 0.15]).log().double()
    if codes:
        joint = joint + Bernoulli(0.1 + 0.8 * pattern[:, :codes]).log_prob(x[:, None, :codes]).sum(2)
    if size:
        covariance = 0.6 ** (places - places[:, None]).abs() * (0.5 + 0.5 * labels[:, None]) ** 2
        joint = joint + MultivariateNormal(4 * pattern[:, :size], covariance).log_prob(x[:, None, codes:])
    return joint.logsumexp(1).mean().item()


@pytest.mark.parametrize(
    ("kind", "factor"), [("codes", "flow"), ("values", "gaussian"), ("values", "flow"), ("mixed", "flow")]
)
@pytest.mark.parametrize(("max_parents", "share"), [(1, 0), (2, 0), (1, 0.2)])
def test_planted_clusters_are_found(kind, factor, max_parents, share):
    x, labels = clusters(kind, 3000)
    train, options = with_gaps(x[:1500], share), {"factor": factor, "max_parents": max_parents, "training": BRIEF}
    model = td.fit(train, components=3, **options)
    assert adjusted_rand_score(labels[1500:].cpu(), model().component_probabilities(x[1500:]).argmax(1).cpu()) > 0.97
    assert model.mixing.softmax(0).sort().values.tolist() == pytest.approx([0.15, 0.3, 0.55], abs=0.025)
    assert mean_score(model, x[1500:]) == pytest.approx(true_score(kind, x[1500:]), abs=0.05)


def test_a_mixture_works_beside_a_context():
    x, labels = clusters("values", 2000)
    context = torch.randn(2000, 1).double()
    model = td.fit(x + context, context=context, components=3, factor="gaussian")
    assert adjusted_rand_score(labels.cpu(), model(context).component_probabilities(x + context).argmax(1).cpu()) > 0.97
    assert mean_score(model, x + context, context) == pytest.approx(
        mean_score(td.fit(x, components=3, factor="gaussian"), x), abs=0.015
    )


@pytest.mark.parametrize("kind", ["codes", "values"])
def test_auto_takes_a_mixture_only_where_it_helps_and_repeats(kind):
    options = {"factor": "gaussian", "components": "auto", "training": BRIEF}
    x = clusters(kind, 2000)[0]
    first, second = (td.fit(x[:1500], validation=x[1500:], **options) for _ in range(2))
    assert first.components > 1
    assert_close(first.state_dict(), second.state_dict())
    assert mean_score(first, x[1500:]) == pytest.approx(true_score(kind, x[1500:]), abs=0.07)
    assert td.fit(code_chain(1500, [2] * 5) if kind == "codes" else gaussian_chain(1500, 5), **options).components == 1


@pytest.mark.parametrize("max_parents", [1, "auto"])
def test_many_components_learn_a_continuous_cause(max_parents):
    logits = 2 * torch.randn(5000, 2) @ torch.randn(2, 30)
    x, options = torch.bernoulli(logits.sigmoid()), {"max_parents": max_parents, "training": td.Training(max_steps=200)}
    model = td.fit(x[:4000], components=256, **options)
    assert (
        mean_score(model, x[4000:]) > mean_score(td.fit(x[:4000], discrete_factor="table", **options), x[4000:]) + 0.25
    )
    assert model.history[-1][1] > 1


@pytest.mark.parametrize("is_given", [False, True])
def test_many_parents_get_a_logistic_factor(is_given):
    x = torch.randint(2, (24_000, 13)).double()
    chance = (1.5 * (x[:, :12] - 0.5).sum(1)).sigmoid()
    x[:, 12] = torch.bernoulli(chance)
    truth = Bernoulli(chance).log_prob(x[:, 12])[4000:].mean() - 12 * math.log(2)
    options = {"structure": [(node, 12) for node in range(12)]} if is_given else {"max_parents": 12}
    model = td.fit(x[:4000], training=td.Training(max_steps=300), **options)
    assert model.discrete_factor == "logistic"
    assert mean_score(model, x[4000:]) > truth - (0.02 if is_given else 0.06)


@pytest.mark.parametrize("kind", ["codes", "values", "mixed"])
@pytest.mark.parametrize(("rows", "components"), [(1, 3), (6, 20), (30, 100), (40, "auto")])
def test_too_many_components_still_give_finite_scores(kind, rows, components):
    x = clusters(kind, 100)[0]
    discrete = range({"codes": 12, "values": 0, "mixed": 6}[kind])
    for factor in "gaussian", "flow":
        f = td.fit(x[:rows], components=components, factor=factor, discrete=discrete, training=BRIEF)()
        assert f.log_prob(torch.cat([x, f.sample((20,))])).isfinite().all()


def test_a_component_on_one_outlier_does_not_collapse():
    x = gaussian_chain(500, 3)
    x[0] = 1000
    assert td.fit(x, components=4, factor="gaussian")().log_prob(x).max() < 0  # the true density peaks at -1.7


def test_no_time_gives_the_single_network():
    x = mixed_rows(1000)
    model = td.fit(x, max_parents="auto", components="auto", training=td.Training(max_seconds=0))
    assert (model.components, model.structure.max_parents) == (1, 1)


@pytest.mark.parametrize(
    ("components", "message"), [(0, "at least 1"), (2.5, "whole"), ("many", "auto"), (10**6, "limit")]
)
def test_bad_sizes_name_the_cause(components, message):
    with pytest.raises((ValueError, TypeError), match=message):
        td.fit(torch.randn(10, 2), components=components)


def test_large_batches_score_alike_with_and_without_gradients():
    f = shaken(td.TreeDensity(chain(20), discrete=range(20), components=512, discrete_factor="logistic"))()
    x = f.sample((2500,))
    with torch.no_grad():
        scores = f.log_prob(x)
    assert_close(scores, f.log_prob(x))
    assert_close(scores[-3:], f.log_prob(x[-3:]))
