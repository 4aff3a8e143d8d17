"""Pyro models for the guide benchmarks: posteriordb's, and Gaussian ones whose evidence is known."""

import json
import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import sample
from scipy import sparse
from scipy.sparse.linalg import splu
from torch.distributions import constraints
from torch.nn.functional import pad


def vector(name, size, prior):
    return sample(name, prior.expand([size]).to_event(1))


def flat(name, *shape, support=constraints.real):
    """An improper prior that can still be sampled, as Pyro's initialisers need."""
    base = dist.Normal(0.0, 1.0) if support is constraints.real else dist.LogNormal(0.0, 1.0)
    return sample(name, base.expand(shape).to_event(len(shape)).mask(False))


def observe(distribution, y):
    sample("y", distribution.expand(y.shape).to_event(1), obs=y)


def regression(y, *columns, sigma=None):
    x = torch.stack([torch.ones_like(y), *columns], 1)

    def model():
        beta = flat("beta", x.shape[1])
        observe(
            dist.Normal(x @ beta, sample("sigma", sigma) if sigma else flat("sigma", support=constraints.positive)), y
        )

    return model


def recurrence(decay, drive):
    """x[t] = decay * x[t - 1] + drive[t], from 0, by doubling."""
    for bit in range((len(drive) - 1).bit_length()):
        drive, decay = drive + decay * pad(drive[: -(1 << bit)], (1 << bit, 0)), decay * decay
    return drive


def volatility(y):
    def model():
        mu, phi = sample("mu", dist.Cauchy(0.0, 10.0)), sample("phi", dist.Uniform(-1.0, 1.0))
        sigma, h = sample("sigma", dist.HalfCauchy(5.0)), flat("h", len(y))
        first = dist.Normal(mu, sigma / (1 - phi**2).sqrt()).log_prob(h[0])
        pyro.factor("chain", first + dist.Normal(mu + phi * (h[:-1] - mu), sigma).log_prob(h[1:]).sum())
        observe(dist.Normal(0.0, (h / 2).exp()), y)

    return model


def posteriordb(folder):
    """(name, folder, model) for each posterior, with sites named as in the reference draws."""

    def read(name):
        data = json.loads((folder / name / "data.json").read_text())
        return {key: torch.tensor(value, dtype=torch.get_default_dtype()) for key, value in data.items()}

    def at(values, indices):
        return values[indices.long() - 1]

    def eight_schools(d, centred):
        mu, tau = sample("mu", dist.Normal(0.0, 5.0)), sample("tau", dist.HalfCauchy(5.0))
        if centred:
            theta = vector("theta", 8, dist.Normal(mu, tau))
        else:
            theta = pyro.deterministic("theta", mu + tau * vector("z", 8, dist.Normal(0.0, 1.0)))
        observe(dist.Normal(theta, d["sigma"]), d["y"])

    def ark(d):
        alpha, beta = sample("alpha", dist.Normal(0.0, 10.0)), vector("beta", 5, dist.Normal(0.0, 10.0))
        lags = d["y"][:-1].unfold(0, 5, 1).flip(1)
        observe(dist.Normal(alpha + lags @ beta, sample("sigma", dist.HalfCauchy(2.5))), d["y"][5:])

    def arma(d):
        mu, phi, theta = (sample(name, dist.Normal(0.0, s)) for name, s in (("mu", 10.0), ("phi", 2.0), ("theta", 2.0)))
        errors = recurrence(-theta, d["y"] - mu - phi * torch.cat([mu[None], d["y"][:-1]]))
        pyro.factor("y", dist.Normal(0.0, sample("sigma", dist.HalfCauchy(2.5))).log_prob(errors).sum())

    def garch(d):
        mu, alpha0 = flat("mu"), flat("alpha0", support=constraints.positive)
        alpha1 = sample("alpha1", dist.Beta(1.0, 2.0))
        beta1 = pyro.deterministic("beta1", (1 - alpha1) * sample("share", dist.Uniform(0.0, 1.0)))
        drive = torch.cat([d["sigma1"][None] ** 2, alpha0 + alpha1 * (d["y"][:-1] - mu) ** 2])
        observe(dist.Normal(mu, recurrence(beta1, drive).sqrt()), d["y"])

    def sblrc(d):
        beta = vector("beta", 5, dist.Normal(0.0, 10.0))
        observe(dist.Normal(d["X"] @ beta, sample("sigma", dist.HalfNormal(10.0))), d["y"])

    def gauss_mix(d):
        mu = pyro.deterministic("mu", flat("low") + pad(flat("distance", 1, support=constraints.positive), (1, 0)))
        pyro.factor("prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
        sigma, theta = vector("sigma", 2, dist.HalfNormal(2.0)), sample("theta", dist.Beta(5.0, 5.0))
        joint = dist.Normal(mu, sigma).log_prob(d["y"][:, None]) + torch.stack([theta, 1 - theta]).log()
        pyro.factor("y", joint.logsumexp(1).sum())

    def gp_poisson(d):
        rho, alpha = sample("rho", dist.Gamma(25.0, 4.0)), sample("alpha", dist.HalfNormal(2.0))
        kernel = alpha**2 * torch.exp(-((d["x"][:, None] - d["x"]) ** 2) / (2 * rho**2)) + 1e-10 * torch.eye(11)
        f = pyro.deterministic("f", torch.linalg.cholesky(kernel) @ vector("z", 11, dist.Normal(0.0, 1.0)))
        observe(dist.Poisson(f.exp()), d["k"])

    def diamonds(d):
        b, intercept = (vector("b", 24, dist.Normal(0.0, 1.0)), sample("Intercept", dist.StudentT(3.0, 8.0, 10.0)))
        sigma = flat("sigma", support=constraints.positive)
        pyro.factor("prior", dist.StudentT(3.0, 0.0, 10.0).log_prob(sigma))
        observe(dist.Normal(intercept + d["X"][:, 1:] @ b - d["X"][:, 1:].mean(0) @ b, sigma), d["Y"])

    def radon(d):
        mu, beta = sample("mu_alpha", dist.Normal(0.0, 10.0)), vector("beta", 2, dist.Normal(0.0, 10.0))
        spread, sigma = sample("sigma_alpha", dist.HalfNormal(1.0)), sample("sigma_y", dist.HalfNormal(1.0))
        alpha = mu + spread * vector("z", int(d["J"]), dist.Normal(0.0, 1.0))
        mean = at(alpha, d["county_idx"]) + beta[0] * d["log_uppm"] + beta[1] * d["floor_measure"]
        observe(dist.Normal(mean, sigma), d["log_radon"])

    def irt(d):
        spreads, mu = vector("sigma", 3, dist.HalfCauchy(2.0)), sample("mu_b", dist.Normal(0.0, 5.0))
        theta, a = (
            vector("theta", 100, dist.Normal(0.0, spreads[0])),
            vector("a", 20, dist.LogNormal(0.0, spreads[1])),
        )
        b = vector("b", 20, dist.Normal(mu, spreads[2]))
        observe(dist.Bernoulli(logits=(a[:, None] * (theta - b[:, None])).flatten()), d["y"].flatten())

    def election(d):
        beta, spreads = (vector("beta", 5, dist.Normal(0.0, 100.0)), vector("sigma", 5, dist.Uniform(0.0, 100.0)))
        logits = beta[0] + beta[1] * d["black"] + beta[2] * d["female"] + beta[3] * d["v_prev_full"]
        logits = logits + beta[4] * d["black"] * d["female"]
        groups = {"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region_full": 5}
        for spread, (name, count) in zip(spreads, groups.items(), strict=True):
            logits = logits + at(vector(name, count, dist.Normal(0.0, spread)), d[name])
        observe(dist.Bernoulli(logits=logits), d["y"])

    def traffic(d):
        size = len(d["y"])
        beta, sigma = sample("beta0", dist.Normal(0.0, 1.0)), sample("sigma", dist.HalfNormal(1.0))
        rho, theta = sample("rho", dist.Beta(0.5, 0.5)), vector("theta", size, dist.Normal(0.0, 1.0))
        phi = flat("phi", size)
        roughness = (at(phi, d["node1"]) - at(phi, d["node2"])).square().sum()
        pyro.factor("field", -0.5 * (roughness + (phi.sum() / (0.001 * size)) ** 2))
        effect = (1 - rho).sqrt() * theta + (rho / d["scaling_factor"]).sqrt() * phi
        observe(dist.Poisson(d["E"] * (beta + sigma * effect).exp()), d["y"])

    for centred, name in (True, "eight_schools centred"), (False, "eight_schools"):
        yield name, "eight_schools", partial(eight_schools, read("eight_schools"), centred)
    d = read("kidiq")
    yield (
        "kidiq",
        "kidiq",
        regression(d["kid_score"], d["mom_hs"], d["mom_iq"], d["mom_hs"] * d["mom_iq"], sigma=dist.HalfCauchy(2.5)),
    )
    d = read("earnings")
    yield "earnings", "earnings", regression(d["earn"].log(), d["height"], d["male"], d["height"] * d["male"])
    d = read("nes")
    ages = [(d["age_discrete"] == age).to(d["income"]) for age in (2, 3, 4)]
    yield (
        "nes",
        "nes",
        regression(d["partyid7"], d["real_ideo"], d["race_adj"], *ages, d["educ1"], d["gender"], d["income"]),
    )
    d = read("mesquite")
    sizes = [d[name].log() for name in ("diam1", "diam2", "canopy_height", "total_height", "density")]
    yield "mesquite", "mesquite", regression(d["weight"].log(), *sizes, d["group"])
    models = {"arK": ark, "arma11": arma, "garch11": garch, "sblrc": sblrc, "low_dim_gauss_mix": gauss_mix}
    models |= {"gp_pois_regr": gp_poisson, "diamonds": diamonds, "radon_mn": radon, "radon_all": radon}
    models |= {"irt_2pl": irt, "election88": election, "traffic_accident_nyc": traffic}
    for name, model in models.items():
        yield name, name, partial(model, read(name))
    yield "sp500_sv", "sp500_sv", volatility(read("sp500_sv")["y"])


def state_space(y):
    def model():
        x = flat("x", len(y))
        pyro.factor("chain", dist.Normal(0.95 * pad(x[:-1], (1, 0)), 0.3).log_prob(x).sum())
        observe(dist.Normal(x, 1.0), y)

    return model


def two_effects(y, first, second):
    sizes = int(first.max()) + 1, int(second.max()) + 1

    def model():
        mu = sample("mu", dist.Normal(0.0, 3.0))
        a, b = (vector(site, size, dist.Normal(0.0, 1.0)) for site, size in zip("ab", sizes, strict=True))
        observe(dist.Normal(mu + a[first] + b[second], 1.0), y)

    return model


def known_evidence():
    """(name, model, log-evidence) for Gaussian models of about 200 latents, with data drawn from them."""
    torch.manual_seed(0)

    def drawn(design):
        marginal = dist.MultivariateNormal(torch.zeros(len(design)), design @ design.T + torch.eye(len(design)))
        return (y := marginal.sample()), marginal.log_prob(y).item()

    steps = torch.arange(200.0)
    y, evidence = drawn((0.3 * 0.95 ** (steps[:, None] - steps).abs()).tril())
    yield "state space", state_space(y), evidence
    rows = torch.arange(900)
    designs = {
        "nested effects": (rows // 45, rows // 5),
        "crossed effects": (torch.randint(40, (900,)), torch.randint(160, (900,))),
    }
    for name, (first, second) in designs.items():
        y, evidence = drawn(torch.cat([3 * torch.ones(900, 1), *map(torch.nn.functional.one_hot, (first, second))], 1))
        yield name, two_effects(y, first, second), evidence


def lattice_edges(side):
    """The two ends of each edge of a square lattice."""
    cells = torch.arange(side * side).view(side, side)
    return torch.cat([cells[:-1], cells.T[:-1]]).flatten(), torch.cat([cells[1:], cells.T[1:]]).flatten()


def one_hot(indices, size):
    return sparse.eye_array(size, format="csr")[indices.numpy()]


def factorised(precision):
    """A solver for a sparse positive definite matrix, and its log-determinant."""
    lu = splu(precision.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    return lu.solve, np.log(lu.U.diagonal()).sum()


def linear_gaussian(root, design, noise):
    """Draw y ~ N(design @ x, noise^2), where x has the precision root.T @ root.

    Returns y, its log-evidence, the least KL of a mean-field guide, and the prior's log-density at 0.
    """
    prior = root.T @ root
    posterior = prior + design.T @ design / noise**2
    (solve_prior, log_det_prior), (solve, log_det) = factorised(prior), factorised(posterior)
    x = solve_prior(root.T @ torch.randn(root.shape[0]).double().numpy())
    y = torch.tensor(design @ x).to(torch.get_default_dtype()) + noise * torch.randn(design.shape[0])
    shift = design.T @ y.numpy() / noise**2
    evidence = dist.Normal(0.0, noise).log_prob(y).sum().item() + (shift @ solve(shift) + log_det_prior - log_det) / 2
    mean_field = (np.log(posterior.diagonal()).sum() - log_det) / 2
    return y, evidence, mean_field, (log_det_prior - len(x) * math.log(2 * math.pi)) / 2


def lattice(side, smoothness=1):
    """(model, log-evidence, mean-field's KL). The posterior precision is smoothness * Laplacian + 0.1 I."""
    size, (first, second), spread, noise = side * side, lattice_edges(side), 10.0, 10 / 3
    differences, identity = one_hot(first, size) - one_hot(second, size), sparse.eye_array(size)
    root = sparse.vstack([math.sqrt(smoothness) * differences, identity / spread])
    y, evidence, mean_field, constant = linear_gaussian(root, identity, noise)

    def model():
        x = flat("x", size)
        energy = smoothness * (x[first] - x[second]).square().sum() + (x / spread).square().sum()
        pyro.factor("field", constant - energy / 2)
        observe(dist.Normal(x, noise), y)

    return model, evidence, mean_field


def crossed(*sizes):
    """(model, log-evidence, mean-field's KL) for two crossed effects, with five rows for each latent."""
    rows = 5 * sum(sizes)
    groups = [torch.randperm(rows) % size for size in sizes]
    design = sparse.hstack([sparse.csr_array(np.ones((rows, 1))), *map(one_hot, groups, sizes)])
    y, evidence, mean_field, _ = linear_gaussian(sparse.diags_array([1 / 3] + [1.0] * sum(sizes)), design, 1.0)
    return two_effects(y, *groups), evidence, mean_field


GAUSSIAN = {
    "lattice": partial(lattice, 30),
    "smooth_lattice": partial(lattice, 30, smoothness=10),
    "large_lattice": partial(lattice, 300),
    "crossed": partial(crossed, 100, 300),
    "large_crossed": partial(crossed, 1000, 3000),
}
