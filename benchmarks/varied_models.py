"""Pyro models of many kinds, written as their users write them, each with data generated from a fixed seed."""

import math
from collections.abc import Callable
from functools import partial

import pyro
import torch
from pyro import plate, sample
from pyro.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Cauchy,
    Dirichlet,
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    Laplace,
    LKJCholesky,
    LogNormal,
    Multinomial,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    OrderedLogistic,
    Poisson,
    StudentT,
    Weibull,
    ZeroInflatedPoisson,
)
from torch import randint, randn, tensor

from .posteriors import flat, lattice_edges, vector

# name -> a function that generates the data, and returns a model that takes no arguments
MODELS: dict[str, Callable[[], Callable[[], None]]] = {}


def seeded(make, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make(**options)


def listed(suffix="", **options):
    """Enter a function in `MODELS`, under its own name and the suffix."""

    def enter(make):
        MODELS[make.__name__ + suffix] = partial(seeded, make, **options)
        return make

    return enter


def observe_rows(distribution, y):
    with plate("rows", len(y)):
        sample("y", distribution, obs=y)


def normal(name, loc, scale, centred):
    return sample(name, Normal(loc, scale)) if centred else loc + scale * sample(name, Normal(0.0, 1.0))


def matrix(name, rows, columns, scale=1.0):
    return sample(name, Normal(0.0, scale).expand([rows, columns]).to_event(2))


def sparse_data(rows, features):
    x = randn(rows, features)
    return x, x[:, :5] @ tensor([3, -2, 2, 1.5, -1]) + randn(rows)


@listed("_centred", centred=True, features=50)
@listed(centred=False, features=200)
def horseshoe(centred, features):
    x, y = sparse_data(100, features)

    def model():
        tau, sigma = sample("tau", HalfCauchy(0.1)), sample("sigma", HalfNormal(2.0))
        with plate("features", features):
            weights = normal("z", 0.0, tau * sample("lam", HalfCauchy(1.0)), centred)
        observe_rows(Normal(x @ weights, sigma), y)

    return model


@listed()
def lasso():
    x, y = sparse_data(80, 60)

    def model():
        spread, sigma = sample("spread", HalfCauchy(1.0)), sample("sigma", HalfNormal(2.0))
        with plate("features", 60):
            weights = sample("weights", Laplace(0.0, spread))
        observe_rows(Normal(x @ weights, sigma), y)

    return model


@listed()
def relevance_determination():
    x, y = sparse_data(150, 30)

    def model():
        with plate("features", 30):
            weights = sample("weights", Normal(0.0, sample("precision", Gamma(0.5, 0.05)).rsqrt()))
        observe_rows(Normal(x @ weights, sample("noise", Gamma(1.0, 1.0)).rsqrt()), y)

    return model


def kernel_root(x):
    """The Cholesky factor of a squared-exponential kernel, with jitter in proportion to its amplitude."""
    length, amplitude = sample("length", LogNormal(0.0, 0.5)), sample("amplitude", LogNormal(0.0, 0.5))
    correlation = torch.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    return amplitude * torch.linalg.cholesky(correlation + 1e-3 * torch.eye(len(x)))


@listed("_centred", centred=True)
@listed(centred=False)
def gp_regression(centred):
    x = torch.linspace(-4, 4, 50)
    y = torch.sin(1.5 * x) + 0.3 * randn(50)

    def model():
        root = kernel_root(x)
        if centred:
            f = sample("f", MultivariateNormal(torch.zeros(50), scale_tril=root))
        else:
            f = root @ vector("z", 50, Normal(0.0, 1.0))
        observe_rows(Normal(f, sample("sigma", HalfNormal(1.0))), y)

    return model


@listed()
def gp_classification():
    x = 8 * torch.rand(80) - 4
    y = Bernoulli(logits=3 * torch.sin(x)).sample()

    def model():
        observe_rows(Bernoulli(logits=kernel_root(x) @ vector("z", 80, Normal(0.0, 1.0))), y)

    return model


def layer(name, x, width):
    weights = matrix(f"{name}_weights", x.shape[1], width, math.sqrt(2 / x.shape[1]))
    return x @ weights + vector(f"{name}_bias", width, Normal(0.0, 1.0))


@listed()
def tanh_network():
    x = randn(150, 2)
    y = torch.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + 0.1 * randn(150)

    def model():
        mean = layer("output", layer("hidden", x, 16).tanh(), 1)[:, 0]
        observe_rows(Normal(mean, sample("sigma", HalfNormal(0.5))), y)

    return model


@listed()
def relu_network():
    x = randn(300, 4)
    y = Bernoulli(logits=4 * x[:, 0] * x[:, 1] + x[:, 2]).sample()

    def model():
        hidden = layer("second", layer("first", x, 16).relu(), 16).relu()
        observe_rows(Bernoulli(logits=layer("output", hidden, 1)[:, 0]), y)

    return model


@listed()
def factor_analysis():
    y = randn(100, 3) @ randn(3, 10) + 0.5 * randn(100, 10)

    def model():
        loadings, noise = matrix("loadings", 3, 10), vector("noise", 10, LogNormal(0.0, 1.0))
        with plate("rows", 100):
            sample("y", Normal(vector("scores", 3, Normal(0.0, 1.0)) @ loadings, noise).to_event(1), obs=y)

    return model


@listed()
def matrix_factorisation():
    user, item = randint(80, (2000,)), randint(50, (2000,))
    y = (randn(80, 4)[user] * randn(50, 4)[item]).sum(1) + 0.5 * randn(2000)

    def model():
        with plate("users", 80):
            tastes = vector("tastes", 4, Normal(0.0, 1.0))
        with plate("items", 50):
            traits = vector("traits", 4, Normal(0.0, 1.0))
        observe_rows(Normal((tastes[user] * traits[item]).sum(1), sample("sigma", HalfNormal(1.0))), y)

    return model


@listed()
def gaussian_mixture():
    y = tensor([[-3.0, 0.0], [0.0, 2.0], [3.0, -1.0]])[randint(3, (300,))] + 0.8 * randn(300, 2)

    def model():
        shares = sample("shares", Dirichlet(torch.ones(3)))
        with plate("components", 3):
            means, scales = vector("means", 2, Normal(0.0, 5.0)), vector("scales", 2, LogNormal(0.0, 1.0))
        pyro.factor("y", (shares.log() + Normal(means, scales).log_prob(y[:, None]).sum(2)).logsumexp(1).sum())

    return model


@listed()
def topic_model():
    truth = Dirichlet(torch.full((40, 4), 0.5)).sample() @ Dirichlet(torch.full((4, 30), 0.3)).sample()
    counts = Multinomial(80, truth).sample()

    def model():
        with plate("topics", 4):
            words = sample("words", Dirichlet(torch.full((30,), 0.5)))
        with plate("documents", 40):
            sample("y", Multinomial(80, sample("shares", Dirichlet(torch.ones(4))) @ words), obs=counts)

    return model


@listed()
def weibull_frailty():
    x, clinic = randn(300, 3), randint(30, (300,))
    times = Weibull((x @ tensor([0.5, -0.3, 0.0]) + 0.4 * randn(30)[clinic]).exp(), 1.5).sample()
    log_times, died = times.clamp(max=2).log(), times < 2

    def model():
        shape, precision = sample("shape", LogNormal(0.0, 0.5)), sample("precision", Gamma(2.0, 0.5))
        with plate("clinics", 30):
            frailty = sample("frailty", Gamma(precision, precision))
        risk = sample("base", Normal(0.0, 2.0)) + x @ vector("beta", 3, Normal(0.0, 1.0)) + frailty.log()[clinic]
        log_hazard = risk + shape.log() + (shape - 1) * log_times
        pyro.factor("y", (died * log_hazard - (risk + shape * log_times).exp()).sum())

    return model


@listed("_centred", centred=True)
@listed(centred=False)
def hierarchy(centred):
    group = randint(60, (240,))
    y = 2 + 0.5 * randn(60)[group] + randn(240)

    def model():
        mu, tau = sample("mu", Normal(0.0, 5.0)), sample("tau", HalfCauchy(1.0))
        with plate("groups", 60):
            means = normal("effects", mu, tau, centred)
        observe_rows(Normal(means[group], sample("sigma", HalfNormal(2.0))), y)

    return model


@listed()
def varying_slopes():
    group, x = randint(30, (300,)), torch.stack([torch.ones(300), 5 * torch.rand(300)], 1)
    y = (x * (tensor([2.0, 1.0]) + randn(30, 2) @ tensor([[1.0, 0.3], [0.0, 0.4]]))[group]).sum(1) + randn(300)

    def model():
        mu, scales = vector("mu", 2, Normal(0.0, 5.0)), vector("scales", 2, HalfNormal(2.0))
        root = scales[:, None] * sample("correlation", LKJCholesky(2, tensor(2.0)))
        with plate("groups", 30):
            lines = sample("lines", MultivariateNormal(mu, scale_tril=root))
        observe_rows(Normal((x * lines[group]).sum(1), sample("sigma", HalfNormal(2.0))), y)

    return model


@listed()
def funnel():
    def model():
        log_variance = sample("log_variance", Normal(0.0, 3.0))
        with plate("coordinates", 9):
            sample("x", Normal(0.0, (log_variance / 2).exp()))

    return model


@listed("_states", states=True)
@listed("_increments", states=False)
def random_walk(states):
    y = (0.1 * randn(200)).cumsum(0) + 0.1 * randn(200) + 2

    def model():
        level = sample("level", Normal(0.0, 10.0))
        drift, noise = (sample(name, LogNormal(-2.0, 1.0)) for name in ("drift", "noise"))
        if states:
            path = flat("path", 200)
            sample("steps", Normal(0.0, drift).expand([200]).to_event(1), obs=path.diff(prepend=level[None]))
        else:
            path = level + vector("steps", 200, Normal(0.0, drift)).cumsum(0)
        observe_rows(Normal(path, noise), y)

    return model


@listed()
def local_linear_trend():
    y = ((0.03 * randn(120)).cumsum(0) + 0.1 * randn(120)).cumsum(0) + 0.5 * randn(120)

    def model():
        scales, level, slope = vector("scales", 3, LogNormal(-2.0, 1.0)), flat("level", 120), flat("slope", 120)
        pyro.factor("start", Normal(0.0, 5.0).log_prob(level[0]) + Normal(0.0, 1.0).log_prob(slope[0]))
        with plate("steps", 119):
            sample("next_slope", Normal(slope[:-1], scales[0]), obs=slope[1:])
            sample("next_level", Normal(level[:-1] + slope[:-1], scales[1]), obs=level[1:])
        observe_rows(Normal(level, scales[2]), y)

    return model


@listed()
def threshold_loop():
    """A site for each time step, and a branch on the data."""
    y = Poisson(tensor([3.0, 5.0, 9.0, 14.0, 8.0, 4.0, 6.0, 11.0])).sample()

    def model():
        state, fall = tensor(1.5), sample("fall", Beta(2.0, 2.0))
        for t in range(8):
            state = sample(f"state_{t}", Normal(fall * state if t and y[t - 1] > 8 else state, 0.4))
            sample(f"y_{t}", Poisson(state.exp()), obs=y[t])

    return model


@listed("_cauchy", cauchy=True)
@listed("_student", cauchy=False)
def robust_regression(cauchy):
    x = randn(150, 4)
    y = 10 + x @ randn(4) + StudentT(1.0 if cauchy else 3.0, 0.0, 0.5).sample([150])

    def model():
        mean = sample("intercept", Cauchy(0.0, 10.0)) + x @ vector("beta", 4, Cauchy(0.0, 2.5))
        sigma = sample("sigma", HalfCauchy(1.0))
        observe_rows(Cauchy(mean, sigma) if cauchy else StudentT(sample("df", Gamma(2.0, 0.1)), mean, sigma), y)

    return model


@listed()
def negative_binomial():
    x = randn(300, 6) + 1
    y = NegativeBinomial(3.0, logits=1 + x @ (0.4 * randn(6))).sample()

    def model():
        log_mean = sample("intercept", Normal(0.0, 5.0)) + x @ vector("beta", 6, Normal(0.0, 1.0))
        size = sample("size", Exponential(0.2))
        observe_rows(NegativeBinomial(size, logits=log_mean - size.log()), y)

    return model


@listed()
def zero_inflated():
    x = torch.cat([torch.ones(300, 1), randn(300, 3)], 1)
    y = Poisson((x @ tensor([1.0, 0.5, -0.3, 0.0])).exp()).sample() * Bernoulli(logits=0.5 + x[:, 1]).sample()

    def model():
        with plate("features", 4):
            beta, gamma = sample("beta", Normal(0.0, 1.0)), sample("gamma", Normal(0.0, 2.0))
        observe_rows(ZeroInflatedPoisson((x @ beta).exp(), gate_logits=x @ gamma), y)

    return model


@listed()
def ordinal_regression():
    x = randn(300, 5)
    y = OrderedLogistic(x @ randn(5), tensor([-2.0, -0.5, 0.5, 2.0])).sample()

    def model():
        cuts = torch.cat([vector("first", 1, Normal(0.0, 3.0)), vector("widths", 3, LogNormal(0.0, 1.0))]).cumsum(0)
        observe_rows(OrderedLogistic(x @ vector("beta", 5, Normal(0.0, 2.0)), cuts), y)

    return model


@listed()
def softmax_regression():
    x = randn(400, 10)
    y = Categorical(logits=x @ randn(10, 5)).sample()

    def model():
        observe_rows(Categorical(logits=x @ matrix("weights", 10, 5, 2.0) + vector("bias", 5, Normal(0.0, 2.0))), y)

    return model


@listed()
def collinear_regression():
    units = tensor([0.01, 0.1, 1.0, 10.0, 100.0, 1000.0])
    x = (3 + randn(200, 1) + 0.1 * randn(200, 6)) * units
    y = 50 + x @ (randn(6) / units) + randn(200)

    def model():
        mean = sample("intercept", Normal(0.0, 100.0)) + x @ vector("beta", 6, Normal(0.0, 100.0))
        observe_rows(Normal(mean, sample("sigma", HalfCauchy(5.0))), y)

    return model


@listed()
def car_poisson():
    first, second = lattice_edges(20)
    degree = torch.cat([first, second]).bincount().to(torch.get_default_dtype())
    precision = degree.diag()
    precision[first, second] = precision[second, first] = -0.95
    prior = MultivariateNormal(torch.zeros(400), precision_matrix=precision)
    y, constant = Poisson((1.5 + 0.7 * prior.sample()).exp()).sample(), prior.log_prob(torch.zeros(400))

    def model():
        base, scale, field = sample("base", Normal(0.0, 3.0)), sample("scale", HalfNormal(1.0)), flat("field", 400)
        energy = degree @ field**2 / 2 - 0.95 * field[first] @ field[second]
        pyro.factor("car", constant - energy / scale**2 - 400 * scale.log())
        observe_rows(Poisson((base + field).exp()), y)

    return model


@listed("_large", people=1800, items=200, rows=12_000)
@listed(people=100, items=30, rows=1500)
def crossed_logistic(people, items, rows):
    person, item = randint(people, (rows,)), randint(items, (rows,))
    y = Bernoulli(logits=0.5 + randn(people)[person] + 0.7 * randn(items)[item]).sample()

    def model():
        base, scales = sample("base", Normal(0.0, 2.0)), vector("scales", 2, HalfNormal(1.0))
        with plate("people", people):
            skill = sample("skill", Normal(0.0, scales[0]))
        with plate("items", items):
            ease = sample("ease", Normal(0.0, scales[1]))
        observe_rows(Bernoulli(logits=base + skill[person] + ease[item]), y)

    return model


@listed()
def logistic_growth():
    age = torch.linspace(0, 20, 60)
    y = 80 * torch.sigmoid(0.5 * (age - 9)) + 3 * randn(60) + 5

    def model():
        floor, rise = sample("floor", Normal(0.0, 10.0)), sample("rise", LogNormal(4.0, 1.0))
        rate, middle = sample("rate", LogNormal(0.0, 1.0)), sample("middle", Normal(10.0, 5.0))
        observe_rows(Normal(floor + rise * torch.sigmoid(rate * (age - middle)), sample("sigma", HalfNormal(5.0))), y)

    return model


@listed()
def pharmacokinetics():
    hours, typical = tensor([0.25, 0.5, 1, 2, 4, 6, 9, 12, 24]), tensor([0.3, -2.3, -0.7])

    def concentration(logs):
        """One compartment. Absorption is elimination plus a positive excess, which rules out their swapping."""
        excess, elimination, volume = logs.exp().T[..., None]
        return 4 * (1 + elimination / excess) / volume * (-elimination * hours).exp() * -(-excess * hours).expm1()

    y = concentration(typical + 0.3 * randn(12, 3)) * (0.1 * randn(12, 9)).exp()

    def model():
        mu = sample("mu", Normal(tensor([0.0, -2.0, 0.0]), 1.0).to_event(1))
        spreads, sigma = vector("spreads", 3, HalfNormal(0.5)), sample("sigma", HalfNormal(0.5))
        with plate("patients", 12):
            logs = sample("logs", Normal(mu, spreads).to_event(1))
            sample("y", LogNormal(concentration(logs).log(), sigma).to_event(1), obs=y)

    return model


@listed()
def measurement_error():
    truth = 1 + randn(200)
    x, y = truth + 0.5 * randn(200), 2 * truth - 1 + 0.5 * randn(200)

    def model():
        line, scales = vector("line", 2, Normal(0.0, 5.0)), vector("scales", 2, HalfNormal(2.0))
        mu = sample("mu", Normal(0.0, 5.0))
        with plate("rows", 200):
            exact = sample("exact", Normal(mu, scales[0]))
            sample("x", Normal(exact, 0.5), obs=x)
            sample("y", Normal(line[0] + line[1] * exact, scales[1]), obs=y)

    return model


@listed()
def penalised_spline():
    x = torch.rand(200)
    y = torch.sin(10 * x) * (1 + x) + 0.3 * randn(200)
    distance = (27 * x[:, None] - torch.arange(-1, 29)).abs()
    basis = ((2 - distance).relu() ** 3 - 4 * (1 - distance).relu() ** 3) / 6  # cubic B-splines on even knots

    def model():
        roughness, weights = sample("roughness", HalfNormal(1.0)), flat("weights", 30)
        pyro.factor("start", Normal(0.0, 5.0).log_prob(weights[:2]).sum())
        pyro.factor("penalty", Normal(0.0, roughness).log_prob(weights.diff(n=2)).sum())
        observe_rows(Normal(basis @ weights, sample("sigma", HalfNormal(1.0))), y)

    return model
