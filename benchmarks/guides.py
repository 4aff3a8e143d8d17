"""AutoTree beside Pyro's guides, at equal wall-clock time with set-up counted, on one thread a run.

With `--cache FILE`, the parts `peers` and `varied` keep the peers' runs in a JSON file and reuse them. Delete the file
when a model or the machine changes.
"""

import argparse
import json
import math
import multiprocessing
import resource
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide

import tree_density as td

from . import posteriors
from .common import arguments, header, row, timed
from .varied_models import MODELS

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
ONE_RATE, SECONDS, LONGER = 0.01, 2, 4  # on the varied models; a long run is LONGER times as long
DIVERGED = ValueError, RuntimeError, ArithmeticError


class Run(NamedTuple):
    elbo: float
    error: float  # the standard error of that estimate
    seconds: float  # more than was allowed, if the set-up alone took longer


@contextmanager
def unchecked():
    with warnings.catch_warnings(action="ignore"), pyro.validation_enabled(False):
        yield


def start_worker():
    """Settle a process, and pay for lazy imports before any run is timed."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    pyro.enable_validation(False)
    torch.optim.Adam([torch.zeros(1)]).step()
    td.AutoTree  # noqa: B018


def in_parallel(function, jobs):
    if jobs:
        with multiprocessing.get_context("spawn").Pool(min(torch.get_num_threads(), len(jobs)), start_worker) as pool:
            yield from pool.imap(function, jobs)


def chosen(names, options):
    return [name for name in names if not options.only or name in options.only]


def train(model, name, rate, seed, seconds, defaults=False):
    """Adam, with its rate falling a hundredfold over the time allowed. Returns the `Run` and the guide."""
    pyro.clear_param_store()
    torch.manual_seed(seed)
    began = time.perf_counter()
    options = {} if defaults or name in ("AutoTree", "IAF") else {"init_loc_fn": autoguide.init_to_feasible}
    guide = PEERS.get(name, td.AutoTree)(model, **options)
    optimiser = pyro.optim.Adam({"lr": rate, "betas": (0.9, 0.99)})
    svi = SVI(model, guide, optimiser, Trace_ELBO())
    try:
        guide()
        while (spent := (time.perf_counter() - began) / seconds) < 1:
            for adam in optimiser.optim_objs.values():
                adam.param_groups[0]["lr"] = rate * 0.01 ** (spent**2)
            svi.step()
        return Run(*elbo_of(model, guide), spent * seconds), guide
    except DIVERGED:
        return Run(-math.inf, math.nan, time.perf_counter() - began), guide


@torch.no_grad()
def elbo_of(model, guide, draws=200, seconds=1):
    """The ELBO and its standard error. Once the time is up, a quarter of the draws will do."""
    torch.manual_seed(0)
    terms, end = [], time.perf_counter() + seconds
    while len(terms) < (draws if time.perf_counter() < end else draws // 4):
        terms.append(-Trace_ELBO().loss(model, guide))
    # A guide that has blown up can overflow to a bound that is absurdly high.
    if not np.isfinite(terms).all() or max(terms) - np.median(terms) > 1e4:
        return -math.inf, math.nan
    return np.mean(terms), np.std(terms, ddof=1) / math.sqrt(len(terms))


def laplace_guide(model, init_loc_fn=autoguide.init_to_feasible):
    """`AutoLaplaceApproximation`, with its mode found by L-BFGS."""
    pyro.clear_param_store()
    guide = autoguide.AutoLaplaceApproximation(model, init_loc_fn=init_loc_fn)
    guide()
    optimiser = torch.optim.LBFGS(guide.parameters(), max_iter=1000, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        loss = Trace_ELBO().differentiable_loss(model, guide)
        loss.backward()
        return loss

    optimiser.step(closure)
    return guide.laplace_approximation()


def laplace_run(model, **options):
    """The `Run` and the guide, which is None where no mode is found."""
    try:
        guide, seconds = timed(lambda: laplace_guide(model, **options))
        return Run(*elbo_of(model, guide), seconds), guide
    except DIVERGED:  # as in a funnel, where the density grows without bound
        return Run(-math.inf, math.nan, math.nan), None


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
    pyro.clear_param_store()
    guide = autoguide.AutoDiagonalNormal(model, init_loc_fn=autoguide.init_to_feasible)
    guide()
    return guide.latent_dim


def peers_for(latents):
    return list(PEERS) if latents <= MOST_DENSE else ["AutoNormal", "low rank"]


def contest(job):
    """Every guide at every rate, and then AutoTree and the best peer at their best rates on more seeds."""
    data, case = job
    model, evidence, reference = cases(data)[case]
    latents = latents_of(model)
    seconds = 2 if latents < 50 or evidence else 5 if latents < 2000 else 10
    names = ["AutoTree", *peers_for(latents)]
    best = {name: max((train(model, name, rate, 0, seconds)[0].elbo, rate) for rate in RATES) for name in names}
    peer = max(names[1:], key=best.get)
    means, accuracy = [], []
    for name in "AutoTree", peer:
        elbos, guides = [best[name][0]], []
        for seed in range(1, SEEDS):
            run, guide = train(model, name, best[name][1], seed, seconds)
            elbos.append(run.elbo)
            guides.append(guide)
        means.append(f"{np.mean(elbos) - evidence:.2f} ± {np.std(elbos, ddof=1):.2f}")
        accuracy.append(errors(model, guides[-1], reference) if reference.exists() else "")
    return (case, latents, seconds, means[0], peer, means[1], best["AutoNormal"][0] - evidence, *accuracy)


def fit(options):
    """the ELBO, less the log-evidence where that is known, as the mean and deviation of three seeds"""
    header("model", "latents", "seconds", "AutoTree", "best peer", "its ELBO", "AutoNormal", "our errors", "its errors")
    for line in in_parallel(contest, [(options.data, case) for case in chosen(cases(options.data), options)]):
        row(*line)
    torch.set_default_dtype(torch.float32)


def laplace(options):
    """the same ELBO and errors of the Laplace approximation, which takes the time that it needs"""
    header("model", "ELBO", "errors", "seconds")
    with unchecked():
        for case, (model, evidence, reference) in cases(options.data).items():
            if (options.only and case not in options.only) or latents_of(model) > MOST_DENSE:
                continue
            run, guide = laplace_run(model)
            if guide is None:
                row(case, "no mode found", "", "")
            else:
                row(
                    case,
                    run.elbo - evidence,
                    errors(model, guide, reference) if reference.exists() else "",
                    run.seconds,
                )
    torch.set_default_dtype(torch.float32)


def seeded_runs(model, name):
    """The worst, the median and the best run, with default options and the one rate."""
    return sorted(train(model, name, ONE_RATE, seed, SECONDS, defaults=True)[0] for seed in range(SEEDS))


def tree_runs(case):
    return seeded_runs(MODELS[case](), "AutoTree")


def peer_runs(case):
    """Each peer's run (AutoNormal's median, the others' best rate), and long runs of AutoNormal and the best."""
    model = MODELS[case]()
    latents = latents_of(model)
    runs, rates = {"AutoNormal": seeded_runs(model, "AutoNormal")[SEEDS // 2]}, {"AutoNormal": ONE_RATE}
    for name in peers_for(latents)[1:]:
        runs[name], rates[name] = max((train(model, name, rate, 0, SECONDS, defaults=True)[0], rate) for rate in RATES)
    long = {
        name: train(model, name, rates[name], 0, LONGER * SECONDS, defaults=True)[0]
        for name in {"AutoNormal", max(runs, key=runs.get)}
    }
    if latents <= MOST_DENSE:  # from its default start, since zero is a saddle of a network or a mixture
        torch.manual_seed(0)
        runs["Laplace"] = laplace_run(model, init_loc_fn=autoguide.init_to_median)[0]
    return {"latents": latents, "rates": rates, "runs": runs, "long": long}


def peer_results(options, path):
    """case -> (its latents, the peers' runs, their long runs), running only those that are not in the cache."""
    wanted = chosen(MODELS, options)
    saved = json.loads(path.read_text()) if path and path.exists() else {}
    missing = [case for case in wanted if case not in saved]
    for case, result in zip(missing, in_parallel(peer_runs, missing), strict=True):
        saved[case] = result
        if path:
            path.write_text(json.dumps(saved))

    def runs(case, key):
        return {name: Run(*run) for name, run in saved[case][key].items()}

    return {case: (saved[case]["latents"], runs(case, "runs"), runs(case, "long")) for case in wanted}


def peers(options, cache):
    """the ELBO of each of Pyro's guides on the varied models"""
    names = [*PEERS, "Laplace"]
    header("model", "latents", *names)
    for case, (latents, runs, _) in peer_results(options, cache).items():
        row(case, latents, *(runs[name].elbo if name in runs else "" for name in names))


def varied(options, cache):
    """AutoTree's ELBO over three seeds, and its median's lead over each peer, with the Monte Carlo error"""
    results, leads, diverged, overran = peer_results(options, cache), {}, [], []
    rivals = "AutoNormal", "the best peer", "long AutoNormal", "the best long run"
    header("model", "latents", "median", "worst", "seconds", *(f"over {rival}" for rival in rivals))
    for (case, (latents, runs, long)), ours in zip(results.items(), in_parallel(tree_runs, list(results)), strict=True):
        median, seconds, cells = ours[SEEDS // 2], max(run.seconds for run in ours), []
        fields = {"": runs["AutoNormal"]}, runs, {"": long["AutoNormal"]}, long
        for rival, field in zip(rivals, fields, strict=True):
            name = max(field, key=field.get)
            # A run that diverged has no standard error.
            lead, error = median.elbo - field[name].elbo, np.nan_to_num(math.hypot(median.error, field[name].error))
            leads.setdefault(rival, {})[case] = lead, error
            cells.append(f"{lead:+.2f} ± {error:.2f} {name}".strip())
        row(case, latents, median.elbo, ours[0].elbo, seconds, *cells)
        if ours[0].elbo == -math.inf:
            diverged.append(case)
        if seconds > 1.1 * SECONDS:
            overran.append(case)
    print()
    for rival, found in leads.items():
        ahead = [lead > 2 * error for lead, error in found.values() if lead > 0]
        behind = [case for case, (lead, error) in found.items() if not lead >= -1 - 2 * error]
        print(f"- Ahead of {rival} on {len(ahead)} of {len(found)}, by over two standard errors on {sum(ahead)}.")
        print(f"  Behind by over 1 nat and two standard errors on: {', '.join(behind) or 'none'}.")
    print(f"- A seed diverged on: {', '.join(diverged) or 'none'}.")
    print(f"- The set-up alone overran the {SECONDS} seconds on: {', '.join(overran) or 'none'}.")


def gaussian(options):
    """the KL from a Gaussian posterior straight after the set-up, in nats, beside mean-field's least"""
    header("model", "latents", "KL", "KL a latent", "set-up seconds", "mean-field")
    for line in in_parallel(set_up_gaussian, chosen(posteriors.GAUSSIAN, options)):
        row(*line)


def set_up_gaussian(case):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model, evidence, mean_field = posteriors.GAUSSIAN[case]()
    pyro.clear_param_store()
    guide = td.AutoTree(model)
    seconds = timed(guide)[1]
    elbo, error = elbo_of(model, guide, 400, seconds=3)
    kl = evidence - elbo
    return case, guide.latent_dim, f"{kl:.2f} ± {error:.2f}", f"{kl / guide.latent_dim:.2g}", seconds, mean_field


def cost(options):
    """milliseconds a step, set-up in AutoTree's steps, and the peak memory so far in megabytes (Linux)"""
    header("model", "latents", "AutoNormal", "AutoTree", "ratio", "set-up", "peak memory")
    for size in 1000, 100_000:
        torch.manual_seed(0)
        states = posteriors.recurrence(torch.tensor(0.95), 0.3 * torch.randn(size))
        models = {"state space": posteriors.state_space(states + torch.randn(size))}
        models["volatility"] = posteriors.volatility((states / 2).exp() * torch.randn(size))
        models["lattice, 8 parents"] = posteriors.lattice(round(math.sqrt(size)))[0]
        for name, model in models.items():
            steps, settings = [], {"max_parents": 8} if "lattice" in name else {}
            for family in autoguide.AutoNormal, partial(td.AutoTree, **settings):
                pyro.clear_param_store()
                guide = family(model)
                setup = timed(guide)[1]
                svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
                steps.append(timed(lambda: [svi.step() for _ in range(40)], 5)[1] / 40)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            row(name, guide.latent_dim, *1000 * np.array(steps), steps[1] / steps[0], round(setup / steps[1]), peak)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--cache", type=Path)
    known, sys.argv[1:] = parser.parse_known_args()
    cached = {part.__name__: update_wrapper(partial(part, cache=known.cache), part) for part in (peers, varied)}
    arguments(__doc__, {"cost": cost, "fit": fit, "laplace": laplace, "gaussian": gaussian, **cached})
