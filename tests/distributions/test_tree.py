import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.testing import assert_close

import tree_density as td
from tests.helpers import all_rows, chain, shaken, structures
from tree_density.evaluation import sampling


def assert_samples_match(f, levels, x):
    probabilities = f.log_prob(all_rows(levels)).exp().detach()
    assert probabilities.sum().item() == pytest.approx(1)
    counts = (x == all_rows(levels)[:, None]).all(2).sum(1)
    assert chisquare(counts.cpu(), (len(x) * probabilities).cpu()).pvalue > 1e-4


@given(structures(largest=4), st.lists(st.sampled_from([2, 3, 9]), min_size=4, max_size=4))
def test_table_mass_is_one_and_samples_match_it(structure, levels):
    levels = [*levels[:2], 2, 3][: len(structure)]
    f = shaken(td.TreeDensity(structure, discrete=dict(enumerate(levels))), 0.4)()
    assert_samples_match(f, levels, f.sample((30_000,)))


def test_deep_table_forest_is_drawn_by_contraction(monkeypatch):
    levels = [2, 3, 2, 2, 2, 2, 2, 2]
    f = shaken(td.TreeDensity([*chain(6), (2, 7)], discrete=dict(enumerate(levels))), 0.4)()
    monkeypatch.setattr(sampling, "_by_level", None)
    assert_samples_match(f, levels, torch.cat([f.sample((500,)) for _ in range(80)]))


@given(structures(largest=30, max_parents=1), st.integers(0, 2))
def test_gaussian_contraction_inverts_the_residuals(structure, context_size):
    model = shaken(td.TreeDensity(structure, factor="gaussian", context_size=context_size), 0.4)
    transform = model(torch.randn(5, context_size) if context_size else None).transform
    noise = torch.randn(5, len(structure)).double()
    assert_close(transform.inv(transform(noise)), noise)


@pytest.mark.parametrize("options", [{"factor": "gaussian"}, {"discrete": range(10_000)}])
def test_long_chains_sample_and_score(options):
    f = td.TreeDensity(chain(10_000), **options)()
    expected = -0.693 if "discrete" in options else -1.419
    assert f.log_prob(f.sample((4,))).mean().item() / 10_000 == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("discrete", [None, {1: 3}, {0: 2, 1: 3, 2: 2}])
@pytest.mark.parametrize("context_shape", [None, (), (4,), (5, 1)])
@pytest.mark.parametrize("sample_shape", [(), (0,), (2, 3)])
def test_shapes_broadcast(discrete, context_shape, sample_shape):
    model = shaken(td.TreeDensity(chain(3), discrete=discrete, context_size=0 if context_shape is None else 2))
    plain = model(None if context_shape is None else torch.randn(*context_shape, 2))
    assert plain.batch_shape == (context_shape or ())
    f = plain.expand((5, 4))
    x = f.sample(sample_shape)
    assert type(f) is td.TreeDistribution
    assert x.shape == (*sample_shape, 5, 4, 3)
    assert f.support.check(x).all()
    assert f.log_prob(x).shape == (*sample_shape, 5, 4)
    assert_close(f.log_prob(torch.ones(3)), plain.log_prob(torch.ones(5, 4, 3)))


def test_each_row_gets_its_own_context_across_chunks():
    model = shaken(td.TreeDensity(chain(3), factor="neural", context_size=1))
    context, noise = torch.randn(70_000, 1).double(), torch.randn(70_000, 3).double()
    with torch.no_grad():
        x = model(context).transform(noise)
        assert_close(x[-5:], model(context[-5:]).transform(noise[-5:]))
        assert_close(model(context).log_prob(x)[-5:], model(context[-5:]).log_prob(x[-5:]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.0, 3], "column 1 of x holds 3.0"),
        ([0.0, -1], "column 1 of x holds -1.0"),
        ([0.0, 0.5], "column 1 of x holds 0.5"),
        ([torch.inf, 0], "column 0 of x holds inf"),
        ([torch.nan, 3], "column 1 of x holds 3.0"),
        ([0.0], "must have 2 columns"),
    ],
)
def test_bad_rows_name_the_cause(row, message):
    with pytest.raises(ValueError, match=message):
        td.TreeDensity([(0, 1)], discrete={1: 3})().log_prob(torch.tensor([row]))


def test_bad_contexts_name_the_cause():
    model = td.TreeDensity([(0, 1)], context_size=2)
    with pytest.raises(ValueError, match="needs a context"):
        model()
    with pytest.raises(ValueError, match="2 columns"):
        model(torch.zeros(3))
    with pytest.raises(ValueError, match="context holds nan"):
        model(torch.tensor([0, torch.nan]))
    with pytest.raises(ValueError, match="do not match a context"):
        model(torch.zeros(3, 2)).log_prob(torch.zeros(4, 2))
