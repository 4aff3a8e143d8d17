"""Codes get an ordered factor where that wins, and stay discrete variables to every query."""

import itertools
import math

import pytest
import torch

import tree_density as td
from tree_density.fitting import ordered

QUICK = td.Training(max_steps=25)


def chain(rows, columns, correlation=0.8, seed=0):
    latent = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    for column in range(1, columns):
        latent[:, column] = correlation * latent[:, column - 1] + math.sqrt(1 - correlation**2) * latent[:, column]
    return latent


def ratings(rows, columns=3, levels=8, seed=0):
    return torch.bucketize(chain(rows, columns, seed=seed), torch.linspace(-1.5, 1.5, levels - 1))


def shuffled(codes, levels):
    generator = torch.Generator().manual_seed(1)
    return torch.stack([torch.randperm(levels, generator=generator)[column] for column in codes.T], 1)


def links(structure):
    return {tuple(sorted(edge)) for edge in structure.edges}


def test_ratings_are_ordered_and_beat_tables():
    x, new = ratings(300, 5), ratings(3000, 5, seed=1)
    model, tables = td.fit(x, training=QUICK), td.fit(x, discrete_factor="table")
    assert model.discrete == tables.discrete == dict.fromkeys(range(5), 8)
    assert model.domains == dict.fromkeys(range(5), td.Domain(0, 7, step=1))
    assert links(model.structure) == {(0, 1), (1, 2), (2, 3), (3, 4)}
    assert model().log_prob(new).mean() > tables().log_prob(new).mean() + 0.1
    assert td.learn_structure(x, training=QUICK) == model.structure


def test_counts_come_near_the_true_likelihood():
    generator = torch.Generator().manual_seed(0)
    first = torch.poisson(torch.full((3000,), 30.0), generator)
    x = torch.stack([first, torch.poisson(2 * first, generator)], 1)
    truth = torch.distributions.Poisson(torch.stack([torch.full_like(first, 30), 2 * first], 1)).log_prob(x).sum(1)
    model = td.fit(x[:600].long(), validation=x[600:].long(), training=QUICK)
    assert model().log_prob(x[600:]).mean() > truth[600:].mean() - 0.05


def test_nominal_codes_stay_tables_with_no_trial(monkeypatch):
    monkeypatch.delattr(ordered, "_order_wins")
    x = shuffled(ratings(600, 4, 100), 100)
    assert torch.equal(td.fit(x)().log_prob(x), td.fit(x, discrete_factor="table")().log_prob(x))


def test_copied_codes_look_ordered_but_lose_the_trial():
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(10, (500, 3), generator=generator)
    x = x.where(torch.rand(500, 3, generator=generator) < 0.1, x[:, :1])
    assert torch.equal(td.fit(x)().log_prob(x), td.fit(x, discrete_factor="table")().log_prob(x))


def test_each_column_is_judged_by_itself():
    x = ratings(400, 4, 12).float()
    x[:, :1], x[:, 3] = shuffled(x[:, :1].long(), 12), chain(400, 4)[:, 3]
    model = td.fit(x, training=QUICK)
    assert set(model.domains) == {1, 2} and set(model.discrete) == {0, 1, 2}


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (ratings(100, levels=2), {}),
        (ratings(5000, levels=5), {}),
        (ratings(300), {"discrete": range(3)}),
        (ratings(300), {"smoothing": 1}),
        (ratings(300), {"discrete_factor": "table"}),
    ],
)
def test_ample_rows_and_the_users_choices_skip_the_screen(x, options, monkeypatch):
    monkeypatch.delattr(ordered, "_screen")
    assert not td.fit(x, **options).domains


def test_wide_pixels_are_ordered_even_with_no_time():
    x = (128 + 70 * chain(300, 100, 0.95)).round().clamp(0, 255).byte()
    model = td.fit(x, factor="gaussian", training=td.Training(max_seconds=0))
    assert len(model.domains) == 100
    assert links(model.structure) == {(column, column + 1) for column in range(99)}


@pytest.mark.parametrize("options", [{}, {"max_parents": 2}, {"components": 2}, {"max_parents": "auto"}])
def test_queries_agree_with_enumeration(options):
    model = td.fit(ratings(250), training=QUICK, **options).requires_grad_(False)
    assert len(model.domains) == 3
    f = model()
    joint = f.log_prob(torch.tensor(list(itertools.product(range(8), repeat=3)))).exp().view(8, 8, 8)
    assert float(joint.sum()) == pytest.approx(1, abs=1e-4)
    assert torch.allclose(f.marginal(1).probs, joint.sum((0, 2)), atol=1e-4)
    row, wanted = torch.tensor([6, math.nan, math.nan]), joint[6].sum(0)
    assert float(f.log_prob(row).exp()) == pytest.approx(float(wanted.sum()), rel=1e-3)
    assert torch.allclose(f.condition(row).marginal(2).probs, wanted / wanted.sum(), atol=1e-4)
    torch.manual_seed(0)
    assert torch.allclose(f.sample((10_000,))[:, 1].long().bincount() / 10_000, joint.sum((0, 2)), atol=0.02)


def with_missing(x):
    return x.float().masked_fill(torch.rand(x.shape, generator=torch.Generator().manual_seed(2)) < 0.15, math.nan)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (with_missing(ratings(300, 4, 12)), {}),
        (with_missing(ratings(300, 4, 12)), {"max_parents": 2}),
        (with_missing(ratings(300, 4, 12)), {"components": 2}),
        (ratings(300, 4, 12), {"weights": torch.linspace(0.5, 1.5, 300)}),
        (ratings(300, 4, 12), {"structure": [(0, 1), (1, 2), (2, 3)]}),
        (ratings(300, 4, 12), {"components": "auto"}),
        (list(ratings(300, 4, 12).split(100)), {}),
    ],
)
def test_other_options_keep_the_gain(x, options):
    new = ratings(2000, 4, 12, seed=1)
    model, tables = td.fit(x, training=QUICK, **options), td.fit(x, discrete_factor="table", **options)
    assert model().log_prob(new).mean() > tables().log_prob(new).mean() + 0.1


def test_a_context_can_show_the_order():
    latent = chain(1300, 2)
    x, context = torch.bucketize(latent[:, :1].contiguous(), torch.linspace(-1.5, 1.5, 7)), latent[:, 1:]
    model = td.fit(x[:300], context=context[:300], training=QUICK, discrete={0: 8}, domains=td.Domain(0, 7, step=1))
    edges = torch.tensor([-math.inf, *torch.linspace(-1.5, 1.5, 7), math.inf])
    truth = torch.special.ndtr((edges - 0.8 * context) / 0.6).diff().gather(1, x).log()
    assert model(context[300:]).log_prob(x[300:]).mean() > truth[300:].mean() - 0.05
    x = ratings(300, 4, 12)
    assert len(td.fit(x[:, 1:], context=chain(300, 4)[:, :1], training=QUICK).domains) == 3


def test_an_ordered_model_is_saved_reported_and_trained_on(tmp_path):
    x, new = ratings(300), ratings(2000, seed=1)
    td.fit(x, training=QUICK).save(tmp_path / "model")
    model = td.load(tmp_path / "model")
    assert torch.equal(model().log_prob(new), td.fit(x, training=QUICK)().log_prob(new))
    total = sum(line.cross_entropy for line in td.report(model, new).nodes)
    assert total == pytest.approx(-model().log_prob(new).mean().item(), abs=1e-4)
    assert 0.7 < td.report(model).weight < -math.log(1 - 0.8**2)  # cells tell less than the latent chain
    before, reversed_ = model.domains, torch.cat([7 - new[:, :1], new[:, 1:]], 1)
    td.train(model, reversed_[:500], training=QUICK)
    assert model.domains == before and model().log_prob(reversed_).mean() > model().log_prob(new).mean() + 1


def test_integers_that_cannot_be_codes_are_whole_numbers():
    latent = chain(2500, 3)
    x = torch.stack([5000 + 300 * latent[:, 0], 4 * latent[:, 1], latent[:, 2] > 0], 1).round().long()
    model = td.fit(x[:500], training=QUICK)
    assert model.discrete == {2: 2}
    assert model.domains == {0: td.Domain(0, step=1, is_inferred=True), 1: td.Domain(step=1, is_inferred=True)}
    assert not model().sample((100,)).frac().any()
    marginal = td.fit(x[:500, :1], training=QUICK)().log_prob(torch.arange(20_000)[:, None]).exp()
    assert float(marginal.detach().sum()) == pytest.approx(1, abs=1e-3)
    assert float(marginal.detach()[4700:5300].sum()) == pytest.approx(0.683, abs=0.04)
