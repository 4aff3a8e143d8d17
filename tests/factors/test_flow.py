import pytest
import torch
from torch.distributions import Categorical, Cauchy, LogNormal, MixtureSameFamily, Normal, Uniform
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, gaussian_chain, mean_score, shaken
from tree_density.evaluation.factorisation import Factorisation

CONDITIONALS = {
    "skew": lambda x: LogNormal(x, 0.7),
    "modes": lambda x: MixtureSameFamily(
        Categorical(torch.ones(len(x), 2)), Normal(torch.stack([x + 1, -x - 1], 1), 0.3)
    ),
    "spread": lambda x: Normal(0, x.exp()),
    "tails": lambda x: Cauchy(3 * x, 1),
    "periodic": lambda x: Normal((4 * x).sin(), 0.2),
    "bounded": lambda x: Uniform(x, x + 1),
}


@pytest.mark.parametrize("name", CONDITIONALS)
def test_flow_nears_the_true_density(name):
    parent = torch.randn(12_000)
    child = CONDITIONALS[name](parent).sample()
    truth = Normal(0, 1).log_prob(parent) + CONDITIONALS[name](parent).log_prob(child)
    train, test = torch.stack([parent, child], 1).chunk(2)
    assert mean_score(td.fit(train), test) == pytest.approx(
        truth[6000:].mean().item(), abs=0.08 if name == "periodic" else 0.06
    )


@pytest.mark.parametrize("rows", [15, 40, 150])
def test_small_data_is_no_worse_than_the_gaussian_tree(rows):
    margins = []
    for _ in range(3):
        train, test = gaussian_chain(rows + 3000, 6).tensor_split([rows])
        margins.append(mean_score(td.fit(train), test) - mean_score(td.fit(train, factor="gaussian"), test))
    assert sum(margins) / 3 > -0.05


def test_inverse_is_accurate_in_float32_far_into_the_tails():
    x = gaussian_chain(2000, 3, dtype=torch.float32)
    x[:, 1] = x[:, 1].exp() + 4 * (x[:, 0] > 0)
    transform = td.fit(x, training=td.Training(max_steps=200))().transform
    noise = torch.cat([torch.randn(2000, 3), torch.linspace(-9, 9, 37)[:, None, None].mul(torch.eye(3)).flatten(0, 1)])
    with torch.no_grad():
        assert_close(transform.inv(transform(noise)), noise, atol=3e-3, rtol=1e-3)
        far = torch.tensor([[50.0, 1, -50], [-300, -40, 0]])
        assert_close(transform(transform.inv(far)), far, atol=0.01, rtol=1e-3)


def test_seeded_draws_have_their_finite_differences(device):
    if device.type != "cpu":
        pytest.skip("an accelerator does not invert the flow")
    model = shaken(td.TreeDensity([(0, 1), (0, 2), (1, 2)], context_size=1))

    def draw(context):
        torch.manual_seed(1)
        return model(context).rsample((3,))

    context = torch.ones(1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(draw, context)


def test_torch_func_agrees_with_autograd():
    f, noise = shaken(td.TreeDensity([(0, 1), (1, 2)], factor="neural"))(), torch.randn(3).double()
    assert_close(torch.func.jacfwd(f.transform)(noise), torch.autograd.functional.jacobian(f.transform, noise))


def test_scores_of_many_rows_have_the_gradients_of_few(monkeypatch):
    model = shaken(td.TreeDensity([(0, 1), (1, 2)], context_size=1, components=2))
    x, context = (torch.randn(50, size).double().requires_grad_() for size in (3, 1))

    def derivatives():
        causes = [x, context, *model.parameters()]
        first = torch.autograd.grad(model(context).log_prob(x).square().sum(), causes, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), causes)

    expected = derivatives()
    monkeypatch.setattr(Factorisation, "chunk_rows", lambda *_: 16)
    assert_close(derivatives(), expected)


def test_second_derivatives_of_the_inverse_are_exact():
    transform = shaken(td.TreeDensity([(0, 1)]))().transform
    assert torch.autograd.gradgradcheck(transform, torch.randn(3, 2).double().requires_grad_())


@pytest.mark.parametrize("outlier", [1e3, -1e12])
@pytest.mark.parametrize(("rows", "cells", "tolerance"), [(2000, 1, 0.03), (2000, 4, 0.06), (100, 1, 0.3)])
def test_wild_outliers_leave_the_bulk_fitted(outlier, rows, cells, tolerance):
    train, test = gaussian_chain(rows + 2000, 3, dtype=torch.float32).tensor_split([rows])
    clean = mean_score(td.fit(train, training=BRIEF), test)
    train[:cells, 1] = outlier
    assert mean_score(td.fit(train, training=BRIEF), test) == pytest.approx(clean, abs=tolerance)


@pytest.mark.parametrize("factor", ["neural", "flow"])
@pytest.mark.parametrize("step", [0.1, 0.5, 1.0])
def test_ties_make_no_point_masses(factor, step):
    smooth = gaussian_chain(6000, 2)
    train, test = ((smooth / step).round() * step).chunk(2)
    ceiling = mean_score(td.fit(smooth, factor="gaussian"), test)
    assert mean_score(td.fit(train, factor=factor), test) < ceiling + 0.05
