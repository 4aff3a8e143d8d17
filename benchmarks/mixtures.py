"""Mixtures on the twenty binary data sets, beside published results. Nothing is chosen on the test rows."""

import numpy as np
import torch

import tree_density as td

from .common import QUIET, added_megabytes, arguments, files, header, row, timed

# Mixture of trees and ID-SPN: Rooshenas and Lowd (2014). HCLT: Liu and Van den Broeck (2021).
# The last is the highest figure published for any method, up to 2023.
PUBLISHED = {
    "nltcs": (-6.01, -6.02, -6.00, -5.99),
    "msnbc": (-6.07, -6.04, -6.06, -6.04),
    "kdd": (-2.13, -2.13, -2.18, -2.07),
    "plants": (-12.95, -12.54, -14.26, -12.26),
    "baudio": (-40.08, -39.79, -39.77, -38.67),
    "jester": (-53.08, -52.86, -52.46, -51.29),
    "bnetflix": (-56.74, -56.36, -56.28, -54.73),
    "accidents": (-29.63, -26.98, -26.74, -26.32),
    "tretail": (-10.83, -10.85, -10.87, -10.72),
    "pumsb_star": (-23.71, -22.40, -23.65, -21.72),
    "dna": (-85.14, -81.21, -79.06, -79.06),
    "kosarek": (-10.62, -10.60, -10.67, -10.52),
    "msweb": (-9.85, -9.73, -9.99, -9.59),
    "book": (-34.63, -34.14, -33.83, -33.19),
    "tmovie": (-54.60, -51.51, -50.82, -47.43),
    "cwebkb": (-156.86, -151.84, -152.77, -146.90),
    "cr52": (-85.90, -83.35, -86.26, -81.17),
    "c20ng": (-154.24, -151.47, -153.40, -146.90),
    "bbc": (-261.84, -248.93, -251.05, -240.94),
    "ad": (-16.02, -19.00, -16.07, -13.65),
}


def run(options, max_parents, peers):
    header("data", "ours", "standard error", *peers, "components", "parents a node", "seconds")
    margins = []
    for name, path in files(options, "binary", "*.npz"):
        train, valid, test = (
            torch.tensor(np.load(path)[split], device=options.device) for split in ("train", "valid", "test")
        )
        model, seconds = timed(
            lambda: td.fit(train, max_parents=max_parents, components="auto", validation=valid, training=QUIET)
        )
        with torch.no_grad():
            scores = model().log_prob(test).double()
        published, ours = [peer(*PUBLISHED[name]) for peer in peers.values()], scores.mean().item()
        error = scores.std().item() / len(test) ** 0.5
        parents = len(model.structure.edges) / len(model.structure)
        row(
            name,
            f"{ours:.3f}",
            f"{error:.2f}",
            *published,
            model.components,
            f"{parents:.1f}",
            f"{seconds:.0f}",
        )
        margins.append((ours - np.array(published)) / error)
    for verdict, sign in ("higher", 1), ("lower", -1):
        row(f"ours is {verdict} by two standard errors on", "", "", *(sign * np.array(margins) > 2).sum(0), "", "", "")


def best(options):
    """mean test log-likelihood of max_parents="auto", components="auto\""""
    run(
        options,
        "auto",
        {"ID-SPN or HCLT": lambda *scores: max(scores[1:3]), "best published": lambda *scores: scores[3]},
    )


def trees(options):
    """the same with one parent, so with exact queries"""
    run(options, 1, {"mixture of trees": lambda *scores: scores[0]})


def memory(options):
    """megabytes that scoring adds to the peak, for 200 variables with 8 parents"""
    header("components", "2,000 rows", "20,000 rows")
    for components in 256, 4096:
        setup = (
            "edges = [(a, b) for b in range(200) for a in range(max(0, b - 8), b)]; "
            f"f = td.TreeDensity(edges, discrete=range(200), components={components}, discrete_factor='logistic')(); "
            "torch.set_grad_enabled(False); x = torch.randint(2, ({}, 200), dtype=torch.uint8)"
        )
        row(components, *(added_megabytes(setup.format(rows), "f.log_prob(x)") for rows in (2000, 20_000)))


if __name__ == "__main__":
    arguments(__doc__, {"best": best, "trees": trees, "memory": memory})
