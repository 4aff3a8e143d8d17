"""What Pyro expects of a guide."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import JitTrace_ELBO, Predictive, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, config_enumerate
from pyro.infer.autoguide import AutoGuideList, AutoNormal, init_to_value
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import NeuTraReparam
from torch.testing import assert_close

import tree_density as td
from tests.guide.helpers import particles, shaken, train, walk


def supports():
    with pyro.plate("groups", 3):
        rate = pyro.sample("rate", dist.Gamma(4.0, 2.0))
        with pyro.plate("members", 2):
            pyro.sample("effect", dist.Normal(rate, 1.0))
        pyro.sample("shares", dist.Dirichlet(torch.full((4,), 3.0)))
    pyro.sample("correlation", dist.LKJCholesky(3, 3.0))
    pyro.sample("chance", dist.Beta(3.0, 5.0))


@pytest.mark.parametrize("factor", ["gaussian", "flow"])
def test_any_support_in_any_plates(factor):
    guide = td.AutoTree(supports, factor=factor, setup_rounds=9)
    assert train(supports, guide, 5, elbo=particles(4)).isfinite().all()
    assert -0.05 < particles(3000).loss(supports, guide) < 2.5  # the evidence is 0
    assert {"rate[2]", "effect[1,0]", "shares[2,2]", "correlation[2]", "chance"} <= set(guide.structure.names)
    if factor == "flow":  # the rest does not depend on the factor
        return
    shapes = {"rate": (3,), "effect": (2, 3), "shares": (3, 4), "correlation": (3, 3), "chance": ()}
    assert {name: value.shape for name, value in guide.median().items()} == shapes
    assert guide.quantiles([0.1, 0.9])["shares"].shape == (2, 3, 4)
    for parallel in False, True:
        draws = Predictive(supports, guide=guide, num_samples=100, parallel=parallel)()
        assert draws["rate"].mean().item() == pytest.approx(2, abs=0.45)


HUB_AND_TREE, TWO_PARENTS = [(0, 1), (0, 2), (0, 3), (2, 1), (2, 3)], [(0, 2), (1, 2), (2, 3), (1, 3)]


@pytest.mark.parametrize(
    ("factor", "edges"),
    [*(("gaussian", edges) for edges in (None, [], HUB_AND_TREE, TWO_PARENTS)), ("flow", HUB_AND_TREE)],
)
def test_transform_density_and_summaries_agree(factor, edges):
    torch.set_default_dtype(torch.float64)
    try:
        guide = shaken(td.AutoTree(walk, factor=factor, structure=edges), 4, amount=0.1)
        posterior, transform, noise = (guide.get_posterior(), guide.get_transform(), guide.get_base_dist().sample((5,)))
        value = transform(noise)
        assert edges is None or set(guide.structure.edges) == set(edges)
        assert_close(transform.inv(value), noise)
        jacobian = torch.autograd.functional.jacobian(transform, noise[0]).slogdet().logabsdet
        assert_close(transform.log_abs_det_jacobian(noise, value)[0], jacobian)
        assert_close(posterior.log_prob(value)[0], guide.get_base_dist().log_prob(noise[0]) - jacobian)
        draws, (loc, scale) = posterior.sample((20_000,)), guide._loc_scale()
        assert_close((posterior.mean, posterior.stddev, posterior.variance), (loc, scale, scale**2))
        assert_close(scale, draws.std(0), rtol=0.05, atol=0)
        assert_close((loc - draws.mean(0)) / scale, torch.zeros(4), atol=0.04, rtol=0)
        assert_close((draws < guide.quantiles([0.9])["x"]).double().mean(0), torch.full((4,), 0.9), atol=0.015, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_leaving_out_the_score_keeps_the_gradient_unbiased():
    guide = shaken(td.AutoTree(walk, structure=HUB_AND_TREE), 4)
    posterior = guide.get_posterior()
    parts = posterior.score_parts(posterior.rsample((200_000,)))
    plain, reduced = (torch.autograd.grad(part.mean(), [*guide.parameters()], retain_graph=True) for part in parts[::2])
    assert torch.equal(parts.log_prob, parts.entropy_term)
    assert_close(reduced, plain, atol=0.03, rtol=0)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("elbo", [Trace_ELBO, JitTrace_ELBO])
@pytest.mark.parametrize("size", [5, 80])
def test_training_recovers_from_a_poor_start(elbo, size):
    def model():
        walk(size)

    guide = td.AutoTree(model, setup_rounds=0)
    losses = train(model, guide, 250, elbo=elbo(), rate=0.1)
    best = Trace_ELBO().loss(model, td.AutoTree(model))
    assert losses[-30:].mean() - best < 0.25 * (losses[:5].mean() - best)


def test_mean_field_elbo_keeps_the_jacobian():
    guide = td.AutoTree(supports, setup_rounds=0)
    guide()
    losses = []
    for elbo in Trace_ELBO, TraceMeanField_ELBO:
        torch.manual_seed(1)
        losses.append(elbo().loss(supports, guide))
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


@pytest.mark.parametrize("hidden", [False, True])
def test_enumerated_sites_are_summed_out(hidden):
    data = torch.randn(200) + torch.tensor([-3.0, 3.0]).repeat(100)

    @config_enumerate
    def model():
        means = pyro.sample("means", dist.Normal(torch.tensor([-1.0, 1.0]), 3.0).to_event(1))
        with pyro.plate("rows", 200):
            pyro.sample("y", dist.Normal(means[pyro.sample("kind", dist.Categorical(torch.ones(2)))], 1.0), obs=data)

    start = init_to_value(values={"means": torch.tensor([-1.0, 1.0])})
    guide = td.AutoTree(poutine.block(model, hide=["kind"]) if hidden else model, init_loc_fn=start)
    train(model, guide, 10, elbo=TraceEnum_ELBO(max_plate_nesting=1))
    assert_close(guide._loc_scale(), (data.view(100, 2).mean(0), torch.full((2,), 0.1)), atol=0.04, rtol=0)


def test_part_of_a_guide_list_sees_the_likelihood():
    def model():
        a, b = pyro.sample("a", dist.Normal(0.0, 10.0)), pyro.sample("b", dist.Normal(50.0, 0.1))
        pyro.sample("y", dist.Normal(a + b, 0.1), obs=torch.tensor(55.0))

    guide = AutoGuideList(model)
    guide.append(td.AutoTree(poutine.block(model, expose=["a"])))
    guide.append(
        AutoNormal(poutine.block(model, expose=["b"]), init_loc_fn=init_to_value(values={"b": torch.tensor(50.0)}))
    )
    train(model, guide, 10, rate=0.005)
    assert_close(guide.quantiles([0.5, 0.841])["a"], torch.tensor([5.0, 5.1]), atol=0.02, rtol=0)


def test_data_can_be_subsampled():
    data = 7 + torch.randn(1000)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", 1000, subsample_size=100) as chosen:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=data[chosen])

    guide = td.AutoTree(model)
    train(model, guide, 20)
    loc, scale = guide._loc_scale()
    assert loc.item() == pytest.approx(data.mean().item(), abs=0.1)
    assert scale.item() == pytest.approx(1000**-0.5, rel=0.3)


@pytest.mark.parametrize("first_in_plate", [False, True])
def test_neutra_potential_is_the_true_one(first_in_plate):
    def model():
        if not first_in_plate:
            pyro.sample("lead", dist.Normal(0.0, 1.0))
        with pyro.plate("groups", 3):
            pyro.sample("effect", dist.Normal(0.0, pyro.sample("rate", dist.Gamma(4.0, 2.0))))

    guide = shaken(td.AutoTree(model)).requires_grad_(False)
    noise, warped, *_ = initialize_model(NeuTraReparam(guide).reparam(model))
    shapes, plain, *_ = initialize_model(model)
    (z,) = noise.values()
    value = guide.get_transform()(z)
    parts = zip(shapes.items(), value.split([own.numel() for own in shapes.values()]), strict=True)
    jacobian = torch.autograd.functional.jacobian(guide.get_transform(), z).slogdet().logabsdet
    assert_close(
        warped(noise), plain({name: part.view_as(own) for (name, own), part in parts}) - jacobian, atol=1e-4, rtol=1e-4
    )


def test_two_guides_do_not_share_parameters():
    first, second = td.AutoTree(walk), td.AutoTree(walk)
    train(walk, first, 2, 70)
    before = first._loc_scale()
    train(walk, second, 5, 70, 0.1)
    assert_close(first._loc_scale(), before, rtol=0, atol=0)
    assert second._loc_scale()[1].mean() < 0.6 * before[1].mean()


def test_dtype_can_change_after_set_up():
    guide = shaken(td.AutoTree(walk), 70)
    loc = guide._loc_scale()[0]
    assert guide.double()(70)["x"].dtype == torch.float64
    assert_close(guide._loc_scale()[0], loc.double(), atol=0.1, rtol=0)


def test_module_local_parameters_train():
    with pyro.settings.context(module_local_params=True):
        guide = td.AutoTree(walk, setup_rounds=0)
        guide(3)
        Trace_ELBO().differentiable_loss(walk, guide, 3).backward()
    assert [parameter.grad.any() for parameter in guide.parameters()] == [True]
    assert not list(pyro.get_param_store().keys())


def test_initial_location_and_scale():
    start = init_to_value(values={"x": torch.tensor([1.0, 2, 3])})
    loc, scale = td.AutoTree(walk, init_loc_fn=start, init_scale=0.3, setup_rounds=0)._loc_scale(3)
    assert_close((loc, scale), (torch.tensor([1.0, 2, 3]), torch.full((3,), 0.3)), atol=0.01, rtol=0)

    def two_modes():
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 9.0)).square(), 0.5), obs=torch.tensor(9.0))

    for sign in -1.0, 1.0:
        guide = td.AutoTree(two_modes, init_loc_fn=init_to_value(values={"x": torch.tensor(sign)}))
        assert guide()["x"].item() == pytest.approx(3 * sign, abs=0.4)


def test_bad_models_name_the_site():
    guide = td.AutoTree(walk)
    guide(3)
    with pytest.raises(ValueError, match=r"'x' had shape \(3,\), and now has \(4,\)"):
        guide(4)
    sizes = iter(range(2, 99))
    with pytest.raises(ValueError, match="'x' had shape"):
        td.AutoTree(lambda: walk(next(sizes)))()
    with pytest.raises(ValueError, match="names 'y'"):
        td.AutoTree(walk, structure=[("y", "x[0]")])(3)
