"""Binary trees beside deeprob-kit, pomegranate and pgmpy. Each library gets its preferred input type."""

import numpy as np
import pandas as pd
import torch
from deeprob.spn.structure.cltree import BinaryCLT

import tree_density as td

from .common import arguments, files, header, planted_codes, row, timed


def deeprob_fit(x):
    model = BinaryCLT(list(range(x.shape[1])), root=0)
    model.fit(x, [[0, 1]] * x.shape[1], alpha=0.1)
    return model


def compare(train, test, device, repeats):
    """Our times and deeprob-kit's to fit, score and sample, and the two models."""
    floats, test_floats = train.astype(np.float32), test.astype(np.float32)
    blank = np.full_like(test_floats, np.nan)
    codes, test_codes = torch.tensor(train, device=device), torch.tensor(test, device=device)
    ours, our_fit = timed(lambda: td.fit(codes), repeats)
    peer, peer_fit = timed(lambda: deeprob_fit(floats), repeats)
    with torch.no_grad():
        jobs = [
            lambda: ours().log_prob(test_codes),
            lambda: peer.log_likelihood(test_floats),
            lambda: ours().sample((len(test),)),
            lambda: peer.sample(blank),
        ]
        return np.array([our_fit, peer_fit, *(timed(job, repeats)[1] for job in jobs)]), ours, peer


TIMES = ("fit", "deeprob-kit", "score", "deeprob-kit", "sample", "deeprob-kit")


def twenty(options):
    """mean test log-likelihoods, and milliseconds to fit, to score the test rows and to draw as many"""
    header("data", "add-one tree", "default", "deeprob-kit", *TIMES)
    ratios = []
    for name, path in files(options, "binary", "*.npz"):
        train, test = np.load(path)["train"], np.load(path)["test"]
        times, ours, peer = compare(train, test, options.device, repeats=5)
        classical = td.fit(train, penalty="none", smoothing=1)
        scores = [model().log_prob(test).mean().item() for model in (classical, ours)]
        row(name, *scores, float(peer.log_likelihood(test.astype(np.float32)).mean()), *1000 * times)
        ratios.append(times[1::2] / times[::2])
    print("\nmedian speed-ups to fit, score and sample:", np.median(ratios, 0).round(1))
    print("sets on which we are slower:", (np.array(ratios) < 1).sum(0))


def large(options):
    """seconds at 50,000 x 2,000, scoring and drawing 10,000 rows"""
    torch.manual_seed(0)
    dense = planted_codes(50_000, 2000)
    header("share of ones", *TIMES, "speed-up to fit")
    for codes in dense, dense & planted_codes(50_000, 2000):
        times = compare(codes.numpy(), codes[:10_000].numpy(), options.device, repeats=3)[0]
        row(round(codes[:1000].float().mean().item(), 2), *times, times[1] / times[0])


def slow_peers(options):
    """milliseconds on the data sets of at most 100 variables and 20,000 rows"""
    from pgmpy.estimators import TreeSearch
    from pomegranate.bayesian_network import BayesianNetwork

    header("data", "fit", "pgmpy (structure only)", "pomegranate", "score", "pomegranate")
    for name, path in files(options, "binary", "*.npz"):
        train = np.load(path)["train"]
        if train.shape[1] <= 100 and len(train) <= 20_000 and train.std(0).all():
            frame, codes = pd.DataFrame(train).rename(columns=str), torch.tensor(train).int()
            ours, fit = timed(lambda: td.fit(codes), 5)
            _, pgmpy = timed(lambda: TreeSearch(frame, root_node="0").estimate(show_progress=False))
            peer, pomegranate = timed(lambda: BayesianNetwork(algorithm="chow-liu").fit(codes))
            with torch.no_grad():
                scoring = [timed(lambda: score(codes), 3)[1] for score in (ours().log_prob, peer.log_probability)]
            row(name, *1000 * np.array([fit, pgmpy, pomegranate, *scoring]))


if __name__ == "__main__":
    arguments(__doc__, {"twenty": twenty, "large": large, "slow-peers": slow_peers})
