"""Domains, against sums, quadrature and the frequencies of draws."""

import math

import pytest
import torch
from torch.distributions import Normal, Poisson, StudentT
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, mean_score, shaken


class Logistic(td.Factor):
    """Its distribution has a `cdf`, but no `icdf`."""

    class Law(StudentT):
        def log_prob(self, value):
            z = (value - self.loc) / self.scale
            return -z - 2 * torch.nn.functional.softplus(-z) - self.scale.log()

        def cdf(self, value):
            return ((value - self.loc) / self.scale).sigmoid()

    def __init__(self, shape):
        super().__init__(shape)
        self.linear = td.Linear.of(shape, 2)

    def forward(self, given):
        loc, log_scale = self.linear(*given).unbind(1)
        return self.Law(1.0, loc, log_scale.exp(), validate_args=False)

    def sample(self, given):
        law = self(given)
        return law.loc + law.scale * torch.rand_like(law.loc).logit()


FAMILIES = ["gaussian", "neural", "flow", Logistic]


def points(domain):
    """Values and their measures, which sum or integrate over the domain."""
    low, high = max(domain.ends[0], -40), min(domain.ends[1], 40)
    if domain.step:
        values = torch.arange(low, high + domain.step / 2, domain.step, dtype=torch.float64)
        stray = [atom for atom in domain.atoms if not torch.isclose(values, torch.tensor(atom).double()).any()]
    else:
        values, stray = low + (torch.arange(8000).double() + 0.5) * (high - low) / 8000, domain.atoms
    measures = torch.full_like(values, domain.step or (high - low) / 8000)
    return torch.cat([values, values.new_tensor(stray)]), torch.cat([measures, measures.new_ones(len(stray))])


@pytest.mark.parametrize("factor", FAMILIES)
@pytest.mark.parametrize(
    "domain",
    [
        td.Domain(0, step=1),
        td.Domain(-1, 1.2, step=0.5, atoms=[0, 0.3]),
        td.Domain(step=0.002),
        td.Domain(3, 5),
        td.Domain(high=0.5, atoms=[0.5, -1]),
        td.Domain(atoms=[0]),
    ],
    ids=str,
)
def test_scores_sum_to_one_and_match_the_draws(factor, domain):
    model = shaken(td.TreeDensity(td.Structure([()]), factor=factor, domains=domain, context_size=1), 0.05)
    f, (values, measures) = model(torch.tensor([0.7]).double()), points(domain)
    masses = f.log_prob(values[:, None]).detach().exp() * measures
    draws = f.sample((10_000,))
    assert masses.sum().item() == pytest.approx(1, abs=1e-3)
    assert f.log_prob(draws).isfinite().all() and f.has_rsample == domain.is_continuous
    for cut in draws.quantile(draws.new_tensor([0.1, 0.4, 0.8]), interpolation="lower") + 1e-4:
        assert (draws < cut).double().mean().item() == pytest.approx(masses[values < cut].sum().item(), abs=0.02)


@pytest.mark.parametrize("factor", FAMILIES)
def test_a_bounded_draw_is_differentiable(factor):
    model = shaken(td.TreeDensity([(0, 1)], factor=factor, domains=td.Domain(0.5, 2), context_size=1), 0.05).double()

    def draw(context):
        torch.manual_seed(0)
        return model(context).rsample((3,))

    assert torch.autograd.gradcheck(draw, torch.tensor([0.3], dtype=torch.float64, requires_grad=True), atol=1e-4)


@pytest.mark.parametrize("domain", [td.Domain(atoms=[0.3]), td.Domain(step=2, atoms=[0.3])], ids=str)
def test_an_atom_on_no_grid_scores_its_probability_in_any_units(domain):
    model = td.TreeDensity(td.Structure([()]), factor="gaussian", domains=domain)
    model.set_units(torch.tensor([3.0]), torch.tensor([10.0]))
    share = (model().sample((5000,)) == 0.3).float().mean()
    assert_close(model().log_prob(torch.tensor([0.3])).exp(), share, atol=0.03, rtol=0)


def test_a_truncated_gaussian_is_recovered():
    x = 1 + 2 * torch.randn(20_000, 1)
    x = x[x[:, 0] > 1.5]
    truth = Normal(1.0, 2.0).log_prob(x).mean().item() - math.log(1 - Normal(1.0, 2.0).cdf(torch.tensor(1.5)))
    assert mean_score(td.fit(x, factor="gaussian", domains=td.Domain(1.5)), x) == pytest.approx(truth, abs=0.004)


def test_counts_and_point_masses_near_the_truth():
    rate = Poisson(torch.full((6000,), 4.0))
    visits = rate.sample()
    pays = torch.rand(6000) < (chance := (visits - 4).sigmoid())
    paid = Normal(100 + 10 * visits, 5.0).sample().round(decimals=2) * pays
    of_paid = torch.where(
        pays, chance.log() + Normal(100 + 10 * visits, 5.0).log_prob(paid), ((1 - chance) / 0.01).log()
    )
    x, test = torch.stack([visits, paid], 1).chunk(2)
    domains = {0: td.Domain(0, step=1), 1: td.Domain(0, step=0.01, atoms=[0])}
    model = td.fit(x, domains=domains, structure=[(0, 1)])
    assert mean_score(model, test) == pytest.approx((rate.log_prob(visits) + of_paid)[3000:].mean().item(), abs=0.03)
    draws = model().sample((1000,)).double()
    assert_close(draws[:, 1], draws[:, 1].round(decimals=2), atol=2e-5, rtol=0)
    assert torch.equal(draws[:, 0], draws[:, 0].round()) and (draws[:, 1] == 0).any()


def test_only_an_inferred_domain_leaves_other_rows_possible():
    rows = torch.tensor([[-1.0], [0.5], [7.0], [2.0]])
    for is_inferred in False, True:
        f = td.TreeDensity(td.Structure([()]), domains=td.Domain(0, 5, step=1, is_inferred=is_inferred))()
        assert f.log_prob(rows).isfinite().tolist() == [is_inferred] * 3 + [True]
        assert (f.log_prob(rows)[:3] < -15).all()


@pytest.mark.parametrize(
    "options",
    [{}, {"components": 2}, {"max_parents": 2}, {"weights": torch.rand(300, device="cpu")}],
    ids=lambda options: "".join(options),
)
def test_a_saved_model_keeps_its_domains(options, tmp_path):
    x = torch.poisson(torch.rand(300, 1).expand(-1, 3) * 9)
    domains = {0: td.Domain(0, step=1, atoms=[0]), 1: td.Domain(0, 50)}
    model = td.fit(x, discrete=[], domains=domains, training=BRIEF, **options)
    model.save(tmp_path / "model")
    loaded = td.load(tmp_path / "model")
    assert loaded.domains == domains and torch.equal(loaded().log_prob(x), model().log_prob(x))
    assert model().log_prob(x).isfinite().all()


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        (td.Domain(0, 2), "column 1 of x holds 2.5 in row 2, which is outside its domain: from 0 to 2"),
        (td.Domain(step=1), "column 1 of x holds 2.5 in row 2"),
        (td.Domain(5, 1), "column 1 has no room between low=5 and high=1"),
        (td.Domain(step=-1), "column 1 has the step -1"),
        (td.Domain(0, atoms=[-3]), "column 1 has an atom at -3"),
        (td.Domain(math.nan), "column 1 holds nan"),
    ],
)
def test_errors_name_the_column_and_the_value(domain, message):
    with pytest.raises(ValueError, match=message):
        td.fit(torch.tensor([[0.1, 0], [0.2, 1], [0.3, 2.5]]), domains={1: domain})
