"""Latents inside subsampled plates."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, JitTrace_ELBO, Predictive, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal
from torch.testing import assert_close

import tree_density as td
from tests.guide.helpers import particles, shaken, train

ROWS = 12


def rows(y, batch):
    return pyro.plate("rows", len(y), subsample=batch, dim=-1)


def scalar(y, batch):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    with rows(y, batch):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 0.5), obs=y[batch])


def no_global(y, batch):
    with rows(y, batch):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 0.5), obs=y[batch])


def varied(y, batch):
    """With vector, constrained and nested locals, and a global latent after them."""
    spread = pyro.sample("spread", dist.LogNormal(0.0, 0.3))
    with rows(y, batch):
        vector = pyro.sample("vector", dist.Normal(0.0, spread[..., None].expand(*spread.shape, 2)).to_event(1))
        shares = pyro.sample("shares", dist.Dirichlet(torch.full((3,), 4.0)))
        with pyro.plate("repeats", 2, dim=-2):
            noise = pyro.sample("noise", dist.Gamma(9.0, 9.0))
            pyro.sample("y", dist.Normal(vector.sum(-1) + shares[..., 0], noise), obs=y[batch])
    pyro.sample("last", dist.Normal(spread, 1.0))


@pytest.mark.parametrize(
    ("model", "factor"), [(scalar, "gaussian"), (scalar, "flow"), (no_global, "flow"), (varied, "gaussian")]
)
def test_elbo_of_batches_averages_to_the_whole(model, factor):
    y, batches = torch.randn(ROWS), torch.randperm(ROWS).view(3, 4)
    guide = shaken(td.AutoTree(model, factor=factor, create_plates=rows, setup_rounds=6), y, batches[0], amount=0.1)
    for elbo in particles(4000), particles(4000, TraceMeanField_ELBO):
        parts = torch.tensor([elbo.loss(model, guide, y, batch) for batch in batches])
        assert parts.std() > 0.5
        assert parts.mean().item() == pytest.approx(elbo.loss(model, guide, y, torch.arange(ROWS)), abs=0.3)
    assert train(model, guide, 2, y, batches[1]).isfinite().all()
    whole = guide(y, torch.arange(ROWS))
    assert {name: value.shape for name, value in guide.median().items()} == {k: v.shape for k, v in whole.items()}
    for parallel in False, True:
        draws = Predictive(model, guide=guide, num_samples=3, parallel=parallel)(y, batches[2])
        assert draws["y"].shape[0] == 3 and draws["y"].shape[-1] == 4


@pytest.mark.parametrize("idiom", ["in the model", "in create_plates", "in a list's create_plates", "as an argument"])
def test_locals_reach_the_exact_posterior(idiom):
    y = 1 + torch.randn(ROWS)

    def plate(batch=None):
        return pyro.plate("rows", ROWS, subsample_size=6 if batch is None else None, subsample=batch)

    def model(batch=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", ROWS) if "create_plates" in idiom else plate(batch) as chosen:
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 0.5), obs=y[chosen])

    if "list" in idiom:
        guide = AutoGuideList(model, create_plates=plate)
        guide.append(td.AutoTree(model))
    else:
        guide = td.AutoTree(model, create_plates=None if idiom == "in the model" else plate)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), particles(8))
    for _ in range(250):
        svi.step(torch.randperm(ROWS)[:6] if idiom == "as an argument" else None)
    variance = 1 / (1 / 4 + ROWS / 1.25)
    mean = variance * y.sum() / 1.25
    quantiles = guide.quantiles([0.5, 0.8413])
    assert_close(quantiles["mean"], mean + torch.tensor([0, variance**0.5]), atol=0.12, rtol=0)
    expected = 0.8 * y + 0.2 * mean + torch.tensor([[0], [(0.2 + 0.04 * variance) ** 0.5]])
    assert_close(quantiles["z"], expected, atol=0.15, rtol=0)


def test_locals_can_share_a_plate_with_another_guide():
    y = torch.randn(ROWS)
    guide = AutoGuideList(scalar, create_plates=rows)
    guide.append(AutoNormal(poutine.block(scalar, hide=["z"])))
    guide.append(td.AutoTree(poutine.block(scalar, hide=["mean"])))
    assert train(scalar, guide, 3, y, torch.arange(4)).isfinite().all()
    assert guide.median()["z"].shape == (ROWS,)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_jit_follows_the_batch():
    y = torch.randn(ROWS)
    guide, elbo = td.AutoTree(no_global, create_plates=rows), JitTrace_ELBO()
    guide(y, torch.arange(4))
    train(no_global, guide, 1, y, torch.arange(4), elbo=elbo)
    before = guide.median()["z"]
    train(no_global, guide, 1, y, torch.arange(4, 8), elbo=elbo)
    assert (guide.median()["z"] != before).nonzero().flatten().tolist() == [4, 5, 6, 7]


def test_a_batch_that_the_guide_cannot_see_is_refused():
    y = torch.randn(ROWS)
    with pytest.raises(ValueError, match=r"'z' is in the plate 'rows'.*create_plates"):
        td.AutoTree(scalar)(y, torch.arange(4))
    guide = td.AutoTree(scalar, create_plates=rows)
    guide(y, torch.arange(ROWS))
    with pytest.raises(ValueError, match="'z' is now subsampled"):
        guide(y, torch.arange(4))


def test_diagnosis_needs_all_the_rows():
    y = torch.randn(ROWS)
    guide = td.AutoTree(scalar, create_plates=rows)
    assert "subsamples" in repr(guide.diagnose(y, torch.arange(4)))
    whole = guide.diagnose(y, torch.arange(ROWS))
    assert whole.elbo == pytest.approx(-particles(4000).loss(scalar, guide, y, torch.arange(ROWS)), rel=0.03)
    assert whole.effective_draws >= 1
