"""AutoTree beside Pyro's guides, at equal wall-clock time with set-up counted, on one thread a run."""

import json
import math
import multiprocessing
import resource
import time
import warnings

import numpy as np
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide

import tree_density as td

from . import posteriors
from .common import arguments, header, row, timed

PEERS = {
    "AutoNormal": autoguide.AutoNormal,
    "low rank": autoguide.AutoLowRankMultivariateNormal,
    "full rank": autoguide.AutoMultivariateNormal,
    "IAF": autoguide.AutoIAFNormal,
    "structured": autoguide.AutoStructured,
}
RATES = 0.1, 0.02, 0.004
SEEDS = 3
MOST_DENSE = 2000  # latents, for a guide with a dense matrix


def train(model, name, rate, seed, seconds):
    """Adam, with its rate falling a hundredfold over the time allowed. Returns the ELBO and the guide."""
    pyro.clear_param_store()
    torch.manual_seed(seed)
    began = time.perf_counter()
    options = {} if name in ("AutoTree", "IAF") else {"init_loc_fn": autoguide.init_to_feasible}
    guide = PEERS.get(name, td.AutoTree)(model, **options)
    optimiser = pyro.optim.Adam({"lr": rate, "betas": (0.9, 0.99)})
    svi = SVI(model, guide, optimiser, Trace_ELBO())
    try:
        guide()
        while (spent := (time.perf_counter() - began) / seconds) < 1:
            for adam in optimiser.optim_objs.values():
                adam.param_groups[0]["lr"] = rate * 0.01 ** (spent**2)
            svi.step()
        return elbo_of(model, guide, 50 if name == "IAF" and guide.latent_dim > 1000 else 200), guide
    except (ValueError, RuntimeError):  # it diverged
        return -math.inf, guide


def elbo_of(model, guide, draws):
    torch.manual_seed(0)
    terms = -np.array([Trace_ELBO().loss(model, guide) for _ in range(draws)])
    # A guide that has blown up can overflow to a bound that is absurdly high.
    return terms.mean() if np.isfinite(terms).all() and terms.max() - np.median(terms) < 1e4 else -math.inf


def laplace_guide(model):
    """`AutoLaplaceApproximation`, with its mode found by L-BFGS."""
    pyro.clear_param_store()
    guide = autoguide.AutoLaplaceApproximation(model, init_loc_fn=autoguide.init_to_feasible)
    guide()
    optimiser = torch.optim.LBFGS(guide.parameters(), max_iter=1000, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        loss = Trace_ELBO().differentiable_loss(model, guide)
        loss.backward()
        return loss

    optimiser.step(closure)
    return guide.laplace_approximation()


def errors(model, guide, path):
    """The mean errors of the means (in reference standard deviations) and of the log standard deviations."""
    reference = dict(np.load(path))
    draws = pyro.infer.Predictive(model, guide=guide, num_samples=1000, return_sites=list(reference))()
    found, expected = (
        np.hstack([np.asarray(sites[name]).reshape(len(sites[name]), -1) for name in reference])
        for sites in (draws, reference)
    )
    means = np.abs(found.mean(0) - expected.mean(0)) / expected.std(0)
    return f"{means.mean():.2f} / {np.abs(np.log(found.std(0) / expected.std(0))).mean():.2f}"


def cases(data):
    """name -> (model, its log-evidence or 0, its reference draws)."""
    torch.set_default_dtype(torch.float64)
    folder = data / "posteriordb"
    found = {name: (model, evidence, folder / "none") for name, model, evidence in posteriors.known_evidence()}
    returns = json.loads((folder / "sp500_sv" / "data.json").read_text())["y"]
    found["volatility 1,000"] = posteriors.volatility(torch.tensor(returns[:1000])), 0, folder / "none"
    for name, source, model in posteriors.posteriordb(folder):
        found[name] = model, 0, folder / source / "reference_draws.npz"
    return found


def latents_of(model):
    guide = td.AutoTree(model, structure=[], setup_rounds=0)
    guide()
    return guide.latent_dim


def contest(job):
    """Every guide at every rate, and then AutoTree and the best peer at their best rates on more seeds."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    pyro.enable_validation(False)
    data, case = job
    model, evidence, reference = cases(data)[case]
    latents = latents_of(model)
    seconds = 2 if latents < 50 or evidence else 5 if latents < 2000 else 10
    names = ["AutoTree", *PEERS] if latents <= MOST_DENSE else ["AutoTree", "AutoNormal", "low rank"]
    best = {name: max((train(model, name, rate, 0, seconds)[0], rate) for rate in RATES) for name in names}
    peer = max(names[1:], key=best.get)
    means, accuracy = [], []
    for name in "AutoTree", peer:
        elbos, guides = [best[name][0]], []
        for seed in range(1, SEEDS):
            elbo, guide = train(model, name, best[name][1], seed, seconds)
            elbos.append(elbo)
            guides.append(guide)
        means.append(f"{np.mean(elbos) - evidence:.2f} ± {np.std(elbos, ddof=1):.2f}")
        accuracy.append(errors(model, guides[-1], reference) if reference.exists() else "")
    return (case, latents, seconds, means[0], peer, means[1], best["AutoNormal"][0] - evidence, *accuracy)


def fit(options):
    """the ELBO, less the log-evidence where that is known, as the mean and deviation of three seeds"""
    header("model", "latents", "seconds", "AutoTree", "best peer", "its ELBO", "AutoNormal", "our errors", "its errors")
    jobs = [(options.data, case) for case in cases(options.data) if not options.only or case in options.only]
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as pool:
        for line in pool.imap(contest, jobs):
            row(*line)
    torch.set_default_dtype(torch.float32)


def laplace(options):
    """the same ELBO and errors of the Laplace approximation, which takes the time that it needs"""
    header("model", "ELBO", "errors", "seconds")
    with warnings.catch_warnings(action="ignore"), pyro.validation_enabled(False):
        for case, (model, evidence, reference) in cases(options.data).items():
            if (options.only and case not in options.only) or latents_of(model) > MOST_DENSE:
                continue
            try:
                guide, seconds = timed(lambda: laplace_guide(model))
                elbo = elbo_of(model, guide, 200) - evidence
            except RuntimeError:  # as in a funnel, where the density grows without bound
                row(case, "no mode found", "", "")
            else:
                row(case, elbo, errors(model, guide, reference) if reference.exists() else "", seconds)
    torch.set_default_dtype(torch.float32)


def cost(options):
    """milliseconds a step, set-up in AutoTree's steps, and the peak memory so far in megabytes (Linux)"""
    header("model", "latents", "AutoNormal", "AutoTree", "ratio", "set-up", "peak memory")
    for size in 1000, 100_000:
        torch.manual_seed(0)
        states = posteriors.recurrence(torch.tensor(0.95), 0.3 * torch.randn(size))
        models = {"state space": posteriors.state_space(states + torch.randn(size))}
        models["volatility"] = posteriors.volatility((states / 2).exp() * torch.randn(size))
        for name, model in models.items():
            steps = []
            for family in autoguide.AutoNormal, td.AutoTree:
                pyro.clear_param_store()
                guide = family(model)
                setup = timed(guide)[1]
                svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
                steps.append(timed(lambda: [svi.step() for _ in range(40)], 5)[1] / 40)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            row(name, guide.latent_dim, *1000 * np.array(steps), steps[1] / steps[0], round(setup / steps[1]), peak)


if __name__ == "__main__":
    arguments(__doc__, {"cost": cost, "fit": fit, "laplace": laplace})
