"""The posteriors of posteriors.py in NumPyro, with the same sites and parameterisations."""

import json

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.special import logsumexp
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints


def vector(name, size, prior):
    return sample(name, prior.expand([size]).to_event(1))


def flat(name, *shape, support=constraints.real):
    return sample(name, dist.ImproperUniform(support, (), shape))


def regression(y, *columns, sigma=None):
    x = np.stack([np.ones_like(y), *columns], 1)
    beta = flat("beta", x.shape[1])
    sigma = sample("sigma", sigma) if sigma else flat("sigma", support=constraints.positive)
    sample("y", dist.Normal(x @ beta, sigma), obs=y)


def recurrence(decay, drive):
    return lax.scan(lambda last, new: (decay * last + new,) * 2, 0.0, drive)[1]


def index(numbers):
    return numbers.astype(np.int32) - 1


def eight_schools(d, centred=False):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    if centred:
        theta = vector("theta", 8, dist.Normal(mu, tau))
    else:
        theta = deterministic("theta", mu + tau * vector("z", 8, dist.Normal()))
    sample("y", dist.Normal(theta, d["sigma"]), obs=d["y"])


def kidiq(d):
    regression(d["kid_score"], d["mom_hs"], d["mom_iq"], d["mom_hs"] * d["mom_iq"], sigma=dist.HalfCauchy(2.5))


def earnings(d):
    regression(np.log(d["earn"]), d["height"], d["male"], d["height"] * d["male"])


def nes(d):
    ages = [d["age_discrete"] == age for age in (2, 3, 4)]
    regression(d["partyid7"], d["real_ideo"], d["race_adj"], *ages, d["educ1"], d["gender"], d["income"])


def mesquite(d):
    sizes = [np.log(d[name]) for name in ("diam1", "diam2", "canopy_height", "total_height", "density")]
    regression(np.log(d["weight"]), *sizes, d["group"])


def ark(d):
    alpha, beta = sample("alpha", dist.Normal(0, 10)), vector("beta", 5, dist.Normal(0, 10))
    lags = np.lib.stride_tricks.sliding_window_view(d["y"][:-1], 5)[:, ::-1].copy()
    sample("y", dist.Normal(alpha + lags @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=d["y"][5:])


def arma(d):
    mu, phi, theta = (sample(name, dist.Normal(0, s)) for name, s in (("mu", 10), ("phi", 2), ("theta", 2)))
    errors = recurrence(-theta, d["y"] - mu - phi * jnp.concatenate([mu[None], d["y"][:-1]]))
    factor("y", dist.Normal(0, sample("sigma", dist.HalfCauchy(2.5))).log_prob(errors).sum())


def garch(d):
    mu, alpha0 = flat("mu"), flat("alpha0", support=constraints.positive)
    alpha1 = sample("alpha1", dist.Beta(1, 2))
    beta1 = deterministic("beta1", (1 - alpha1) * sample("share", dist.Uniform(0, 1)))
    drive = jnp.concatenate([d["sigma1"][None] ** 2, alpha0 + alpha1 * (d["y"][:-1] - mu) ** 2])
    sample("y", dist.Normal(mu, jnp.sqrt(recurrence(beta1, drive))), obs=d["y"])


def sblrc(d):
    beta = vector("beta", 5, dist.Normal(0, 10))
    sample("y", dist.Normal(d["X"] @ beta, sample("sigma", dist.HalfNormal(10))), obs=d["y"])


def gauss_mix(d):
    mu = deterministic("mu", flat("low") + jnp.pad(flat("distance", 1, support=constraints.positive), (1, 0)))
    factor("prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = vector("sigma", 2, dist.HalfNormal(2)), sample("theta", dist.Beta(5, 5))
    joint = dist.Normal(mu, sigma).log_prob(d["y"][:, None]) + jnp.log(jnp.stack([theta, 1 - theta]))
    factor("y", logsumexp(joint, 1).sum())


def gp_poisson(d):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    kernel = alpha**2 * jnp.exp(-((d["x"][:, None] - d["x"]) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(11)
    f = deterministic("f", jnp.linalg.cholesky(kernel) @ vector("z", 11, dist.Normal()))
    sample("y", dist.Poisson(jnp.exp(f)), obs=d["k"])


def diamonds(d):
    b, intercept = vector("b", 24, dist.Normal()), sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = flat("sigma", support=constraints.positive)
    factor("prior", dist.StudentT(3, 0, 10).log_prob(sigma))
    sample("y", dist.Normal(intercept + (d["X"][:, 1:] - d["X"][:, 1:].mean(0)) @ b, sigma), obs=d["Y"])


def radon(d):
    mu, beta = sample("mu_alpha", dist.Normal(0, 10)), vector("beta", 2, dist.Normal(0, 10))
    spread, sigma = sample("sigma_alpha", dist.HalfNormal(1)), sample("sigma_y", dist.HalfNormal(1))
    alpha = mu + spread * vector("z", int(d["J"]), dist.Normal())
    mean = alpha[index(d["county_idx"])] + beta[0] * d["log_uppm"] + beta[1] * d["floor_measure"]
    sample("y", dist.Normal(mean, sigma), obs=d["log_radon"])


def irt(d):
    spreads, mu = vector("sigma", 3, dist.HalfCauchy(2)), sample("mu_b", dist.Normal(0, 5))
    theta, a = vector("theta", 100, dist.Normal(0, spreads[0])), vector("a", 20, dist.LogNormal(0, spreads[1]))
    b = vector("b", 20, dist.Normal(mu, spreads[2]))
    sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=d["y"])


def election(d):
    beta, spreads = vector("beta", 5, dist.Normal(0, 100)), vector("sigma", 5, dist.Uniform(0, 100))
    columns = [np.ones_like(d["y"]), d["black"], d["female"], d["v_prev_full"], d["black"] * d["female"]]
    logits = np.stack(columns, 1) @ beta
    for i, (name, count) in enumerate({"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region_full": 5}.items()):
        logits = logits + vector(name, count, dist.Normal(0, spreads[i]))[index(d[name])]
    sample("y", dist.Bernoulli(logits=logits), obs=d["y"])


def traffic(d):
    size = len(d["y"])
    beta, sigma = sample("beta0", dist.Normal()), sample("sigma", dist.HalfNormal(1))
    rho, theta = sample("rho", dist.Beta(0.5, 0.5)), vector("theta", size, dist.Normal())
    phi = flat("phi", size)
    roughness = jnp.square(phi[index(d["node1"])] - phi[index(d["node2"])]).sum()
    factor("field", -0.5 * (roughness + (phi.sum() / (0.001 * size)) ** 2))
    effect = jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / d["scaling_factor"]) * phi
    sample("y", dist.Poisson(d["E"] * jnp.exp(beta + sigma * effect)), obs=d["y"])


def volatility(d):
    mu, phi = sample("mu", dist.Cauchy(0, 10)), sample("phi", dist.Uniform(-1, 1))
    sigma, h = sample("sigma", dist.HalfCauchy(5)), flat("h", len(d["y"]))
    first = dist.Normal(mu, sigma / jnp.sqrt(1 - phi**2)).log_prob(h[0])
    factor("chain", first + dist.Normal(mu + phi * (h[:-1] - mu), sigma).log_prob(h[1:]).sum())
    sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=d["y"])


MODELS = {"eight_schools centred": lambda d: eight_schools(d, centred=True), "eight_schools": eight_schools}
MODELS |= {"kidiq": kidiq, "earnings": earnings, "nes": nes, "mesquite": mesquite, "arK": ark, "arma11": arma}
MODELS |= {"garch11": garch, "sblrc": sblrc, "low_dim_gauss_mix": gauss_mix, "gp_pois_regr": gp_poisson}
MODELS |= {"diamonds": diamonds, "radon_mn": radon, "radon_all": radon, "irt_2pl": irt, "election88": election}
MODELS |= {"traffic_accident_nyc": traffic, "sp500_sv": volatility}


def posterior(name, folder):
    data = {key: np.array(value, float) for key, value in json.loads((folder / "data.json").read_text()).items()}
    return lambda: MODELS[name](data)
