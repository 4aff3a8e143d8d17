"""What every family of continuous factors must do, the worked example included."""

import pytest
import torch
from scipy.stats import kstest
from torch.func import functional_call
from torch.testing import assert_close

import tree_density as td
from examples.laplace_factor import LaplaceFactor
from tests.helpers import BRIEF, all_rows, gaussian_chain, mean_score, mixed_rows, shaken

pytestmark = pytest.mark.parametrize("factor", ["gaussian", "neural", "flow", LaplaceFactor])
DIAMOND = [(2, 0), (2, 3), (0, 1), (3, 1)]


def skewed_model(factor, edges, size, **options):
    x = gaussian_chain(600, size).mul(0.4).exp()
    return shaken(td.fit(x, factor=factor, structure=edges, training=BRIEF, **options), 0.03)


def test_density_integrates_to_one(factor):
    f = skewed_model(factor, [(1, 0)], 2)()
    grid = 1 + 0.5 * torch.linspace(-5, 5, 700).double().sinh()
    with torch.no_grad():
        density = f.log_prob(torch.cartesian_prod(grid, grid)).exp().view(700, 700)
    assert torch.trapezoid(torch.trapezoid(density, grid), grid).item() == pytest.approx(1, abs=3e-4)


@pytest.mark.parametrize("edges", [[(0, 1), (1, 2)], [(0, 2), (2, 1)], [(0, 1), (2, 1)], [(0, 2), (1, 2)]])
def test_mixed_mass_is_one_and_samples_match_it(factor, edges):
    f = shaken(td.TreeDensity(edges, factor=factor, discrete={0: 3, 2: 2}))()
    grid, codes = torch.linspace(-30, 30, 6001).double(), all_rows([3, 2]).double()
    rows = torch.stack(torch.broadcast_tensors(codes[:, :1], grid, codes[:, 1:]), -1)
    density, x = f.log_prob(rows).exp().detach(), f.sample((40_000,))
    members = (x[:, [0, 2]] == codes[:, None]).all(2).double()
    assert torch.trapezoid(density, grid).sum().item() == pytest.approx(1, abs=1e-4)
    assert_close(members.mean(1), torch.trapezoid(density, grid), atol=0.01, rtol=0)
    assert_close((members * x[:, 1]).mean(1), torch.trapezoid(density * grid, grid), atol=0.02, rtol=0)


def test_transform_is_a_bijection_with_the_right_jacobian(factor):
    f = skewed_model(factor, DIAMOND, 4)()
    noise = torch.randn(50, 4).double()
    x = f.transform(noise)
    assert_close(f.transform.inv(x), noise)
    jacobian = torch.autograd.functional.jacobian(f.transform, noise[0])
    assert_close(f.transform.log_abs_det_jacobian(noise[0], x[0]), jacobian.logdet())
    assert_close(torch.autograd.functional.jacobian(f.transform.inv, x[0].detach()), jacobian.inverse())


@pytest.mark.parametrize("method", ["sample", "rsample"])
def test_samples_map_back_to_standard_normal_noise(factor, method):
    f = skewed_model(factor, DIAMOND, 4)()
    with torch.no_grad():
        noise = f.transform.inv(getattr(f, method)((5000,)))
    assert min(kstest(column.cpu(), "norm").pvalue for column in noise.T) > 1e-3
    assert_close(noise.T.cov(), torch.eye(4).double(), atol=0.07, rtol=0)


@pytest.mark.parametrize("job", ["log_prob", "rsample"])
def test_gradients_equal_finite_differences(factor, job):
    model = shaken(td.TreeDensity(DIAMOND, factor=factor, context_size=2))
    x, context = torch.randn(8, 4).double(), torch.randn(8, 2).double()

    def value(changed):
        f = functional_call(model, changed, (context,))
        return (f.log_prob(x) if job == "log_prob" else f.transform(x)).sum()

    value({}).backward()
    for name, parameter in model.named_parameters():
        step = 1e-6 * torch.randn_like(parameter)
        difference = (value({name: parameter + step}) - value({name: parameter - step})) / 2
        assert parameter.grad.any()
        assert_close((parameter.grad * step).sum(), difference, rtol=1e-4, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dtypes_and_gradients_of_a_fitted_mixed_model(factor, dtype):
    x = mixed_rows(300).to(dtype)
    model = td.fit(x, factor=factor, structure=[(0, 1), (1, 2), (2, 3)], training=BRIEF)
    scores = model().log_prob(x)
    assert scores.dtype == model().sample().dtype == dtype
    scores[:20].sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())
    other = torch.float64 if dtype == torch.float32 else torch.float32
    assert_close(model.to(other)().log_prob(x.to(other)), scores.to(other), atol=1e-4, rtol=1e-4)


def test_context_is_used(factor):
    context = torch.randn(1500, 2)
    x = 3 * context[:, :1] + torch.randn(1500, 2)
    model = td.fit(x, factor=factor, context=context, penalty="bic", training=td.Training(max_steps=150))
    assert not model.structure.edges
    truth = torch.distributions.Normal(3 * context[:, :1], 1).log_prob(x).sum(1).mean().item()
    misfit = 0.097 if factor is LaplaceFactor else 0  # 1 + 2 log(2 / pi), for two Gaussian columns
    assert mean_score(model, x, context) == pytest.approx(truth - misfit, abs=0.04)
    draws = model(torch.tensor([[-1.0, 0], [1, 0]])).sample((2000,))
    assert_close(draws.mean(0), torch.tensor([[-3.0, -3], [3, 3]]), atol=0.15, rtol=0)


def test_saved_model_gives_the_same_scores(factor, tmp_path, device):
    x, context = mixed_rows(200), torch.randn(200, 1)
    model = td.fit(x, factor=factor, structure=DIAMOND, context=context, training=BRIEF)
    model.save(tmp_path / "model")
    if factor is LaplaceFactor:
        with pytest.raises(ValueError, match="LaplaceFactor; pass that class"):
            td.load(tmp_path / "model")
    loaded = td.load(tmp_path / "model", factor=LaplaceFactor, device=device)
    assert torch.equal(loaded(context).log_prob(x), model(context).log_prob(x))
