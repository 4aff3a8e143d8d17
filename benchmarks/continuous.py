"""Continuous densities beside pyvinecopulib's vines, zuko's spline flow and Gaussian mixtures."""

import copy
import itertools
import warnings

import numpy as np
import pandas as pd
import torch

import tree_density as td
from tree_density.factors.transform_fitting import fit_transform

from .common import QUIET, arguments, files, header, planted_values, row, timed


def prepare(table, seed=0):
    """Dequantise, shuffle, keep 12,000 rows, split 80:20, and standardise by the training part."""
    random = np.random.default_rng(seed)
    x = np.array(table, dtype=np.float64)
    for column in x.T:
        column += np.median(np.diff(np.unique(column))) * random.uniform(-0.5, 0.5, len(column))
    x = random.permutation(x)[:12_000]
    train, test = np.split(x, [len(x) * 4 // 5])
    return [(rows - train.mean(0)) / train.std(0) for rows in (train, test)]


def tables(options):
    for name, path in files(options, "continuous", "*.csv.gz"):
        yield name, *prepare(pd.read_csv(path))


def unseen_tables():
    """Tables that played no part in choosing any default."""
    from sklearn import datasets

    yield "iris", *prepare(datasets.load_iris().data)
    yield "wine", *prepare(datasets.load_wine().data)
    yield "diabetes", *prepare(np.delete(datasets.load_diabetes().data, 1, axis=1))
    yield "swiss roll", *prepare(datasets.make_swiss_roll(5000, noise=0.5, random_state=0)[0])
    yield "friedman", *prepare(np.column_stack(datasets.make_friedman2(3000, noise=20, random_state=0)))


def our_scores(train, test, device, **options):
    train, test = (torch.tensor(x, dtype=torch.float32, device=device) for x in (train, test))
    model, seconds = timed(lambda: td.fit(train, discrete=[], training=QUIET, **options))
    with torch.no_grad():
        return model().log_prob(test).double().cpu().numpy(), seconds


def fit_vine(train, depth):
    """A vine of nonparametric pair copulas, truncated after `depth` trees."""
    import pyvinecopulib as pv
    from pyvinecopulib.sklearn import VineDensity

    families, threads = [pv.BicopFamily.tll], torch.get_num_threads()
    controls = pv.FitControlsVinecop(family_set=families, trunc_lvl=depth, num_threads=threads)
    return VineDensity(controls=controls).fit(train)


def vine_scores(vine, x):
    with warnings.catch_warnings(action="ignore"):  # it takes the logarithm of 0 in the tails
        return np.asarray(vine.score_samples(x))


def tuned_vine(train):
    """The vine whose truncation scores best on a tenth of the rows, refitted to all; and its number of trees."""
    held_out, rows = np.split(train, [len(train) // 10])
    deepest = min(rows.shape[1] - 1, 5 if rows.shape[1] > 100 else 20)  # wide tables overfit after a few trees
    vine, scores = fit_vine(rows, deepest), []
    for depth in range(deepest, 0, -1):  # trees are fitted in turn, so a truncated vine needs no refit
        vine.distribution_.vinecop.truncate(depth)
        scores.append(vine_scores(vine, held_out))
    scores = np.array(scores)
    depth = deepest - int(scores[:, np.isfinite(scores).all(0)].mean(1).argmax())
    return fit_vine(train, depth), depth


def spline_flow(train):
    """zuko's NSF, trained by Adam until 10 epochs bring no better held-out score."""
    import zuko

    torch.manual_seed(0)
    held_out, rows = torch.tensor(train, dtype=torch.float32).tensor_split([len(train) // 10])
    flow = zuko.flows.NSF(rows.shape[1], transforms=3, hidden_features=(128, 128))
    optimiser = torch.optim.Adam(flow.parameters(), 1e-3)
    best, best_state, stalls = -np.inf, None, 0
    while stalls < 10:
        for batch in rows[torch.randperm(len(rows))].split(256):
            optimiser.zero_grad()
            flow().log_prob(batch).mean().neg().backward()
            optimiser.step()
        with torch.no_grad():
            score = flow().log_prob(held_out).mean().item()
        best, best_state, stalls = (
            (score, copy.deepcopy(flow.state_dict()), 0) if score > best else (best, best_state, stalls + 1)
        )
    flow.load_state_dict(best_state)
    return flow


def trees(options):
    """mean held-out log-density with one parent; the margin counts only rows that the vine scores finitely"""
    header("data", "gaussian", "neural", "flow", "seconds", "one-tree vine", "seconds", "its infinite rows", "margin")
    for name, train, test in [*tables(options), *([] if options.only else unseen_tables())]:
        ours = [our_scores(train, test, options.device, factor=factor) for factor in ("gaussian", "neural", "flow")]
        fitted, seconds = timed(lambda: fit_vine(train, 1))
        vine = vine_scores(fitted, test)
        finite = np.isfinite(vine)
        margin = (ours[-1][0] - vine)[finite].mean()
        row(
            name,
            *(scores.mean() for scores, _ in ours),
            ours[-1][1],
            vine[finite].mean(),
            seconds,
            (~finite).sum(),
            margin,
        )


def gaussian_mixture(train):
    """The number of components and the ridge that score best on a tenth of the rows, refitted to all."""
    from sklearn.mixture import GaussianMixture

    def fit(rows, count, ridge):
        return GaussianMixture(count, reg_covar=ridge, random_state=0).fit(rows)

    held_out, rows = np.split(train, [len(train) // 10])
    counts = [count for count in (1, 2, 4, 8, 16, 32) if count == 1 or count * rows.shape[1] < len(rows) / 2]
    with warnings.catch_warnings(action="ignore"):
        return fit(
            train, *max(itertools.product(counts, (1e-5, 1e-3, 0.03, 0.3)), key=lambda o: fit(rows, *o).score(held_out))
        )


def transformed_mixture_score(train, test):
    """A tuned Gaussian mixture of the normal scores that our marginal transform gives, with its log-Jacobian."""
    train, test = torch.tensor(train.T.copy()), torch.tensor(test.T.copy())
    curve = fit_transform(train)[0]
    scores, log_slopes = curve.scores(test)
    return gaussian_mixture(curve.scores(train)[0].T.numpy()).score(scores.T.numpy()) + log_slopes.sum(0).mean().item()


def flows(options):
    """mean held-out log-density of zuko's spline flow"""
    header("data", "spline flow", "seconds")
    for name, train, test in tables(options):
        flow, seconds = timed(lambda: spline_flow(train))
        with torch.no_grad():
            row(name, flow().log_prob(torch.tensor(test).float()).mean().item(), seconds)


def vines(options):
    """the same of a vine with a tuned truncation, over the rows that it scores finitely"""
    header("data", "vine", "trees", "infinite rows", "seconds")
    for name, train, test in tables(options):
        (vine, depth), seconds = timed(lambda: tuned_vine(train))
        scores = vine_scores(vine, test)
        row(name, scores[np.isfinite(scores)].mean(), depth, (~np.isfinite(scores)).sum(), seconds)


def gaussians(options):
    """the same of a tuned Gaussian mixture, without and with a marginal transform"""
    header("data", "Gaussian mixture", "seconds", "transformed", "seconds")
    for name, train, test in tables(options):
        plain = timed(lambda: gaussian_mixture(train).score(test))
        row(name, *plain, *timed(lambda: transformed_mixture_score(train, test)))


def best(options):
    """mean held-out log-density of the single network, and with `components="auto"` too"""
    header("data", "network", "seconds", "best fit", "standard error", "components", "seconds")
    for name, train, test in tables(options):
        cells, x = [name], torch.tensor(train, dtype=torch.float32, device=options.device)
        for components in 1, "auto":
            settings = {"discrete": [], "max_parents": "auto", "components": components, "training": QUIET}
            model, seconds = timed(lambda: td.fit(x, **settings))
            with torch.no_grad():
                scores = model().log_prob(test).double()
            details = [scores.std().item() / len(test) ** 0.5, model.components] if components == "auto" else []
            cells += [scores.mean().item(), *details, seconds]
        row(*cells)


def flow_speed(options):
    """seconds beside zuko's spline flow, on planted nonlinear trees"""
    import zuko

    torch.manual_seed(0)
    links = "quadratic", "periodic", "variance", "linear"
    train, test = planted_values(25_000, 10, links)[0].split(20_000)
    scores, seconds = our_scores(train.numpy(), test.numpy(), options.device)
    flow, flow_seconds = timed(lambda: spline_flow(train.numpy()))
    header("job", "ours", "spline flow", "ratio")
    row("fit 20,000 x 10", seconds, flow_seconds, flow_seconds / seconds)
    with torch.no_grad():
        row("held-out log-density", scores.mean(), flow().log_prob(test).mean().item(), "")
        x = planted_values(2000, 100, links)[0]
        ours = td.fit(x, training=QUIET, device=options.device)()
        peer = zuko.flows.NSF(100, transforms=3, hidden_features=(128, 128))()
        for job, argument in ("sample", (1000,)), ("rsample", (1000,)), ("log_prob", x[:1000]):
            times = [timed(lambda: getattr(f, job)(argument), 2)[1] for f in (ours, peer)]
            row(f"{job}, 1,000 x 100", *times, times[1] / times[0])


def steps(options):
    """milliseconds for a training step of 256 rows, held-out checks included"""
    header("variables", "step", "a variable")
    for size in 10, 100, 300, 1000:
        torch.manual_seed(0)
        x, edges = planted_values(2000, size, ("quadratic", "periodic"))
        structure = td.Structure.from_forest(map(tuple, edges), size)
        limits = [td.Training(max_steps=count, batch_size=256, progress=False) for count in (25, 125)]
        short, long = (
            timed(lambda: td.fit(x, structure=structure, training=limit, device=options.device))[1] for limit in limits
        )
        row(size, (long - short) * 10, (long - short) * 10 / size)


if __name__ == "__main__":
    arguments(
        __doc__,
        {
            "trees": trees,
            "best": best,
            "flows": flows,
            "vines": vines,
            "gaussians": gaussians,
            "flow-speed": flow_speed,
            "steps": steps,
        },
    )
