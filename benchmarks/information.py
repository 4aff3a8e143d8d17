"""The default estimator of mutual information: planted trees, and speed beside scikit-learn."""

import torch
from sklearn.feature_selection import mutual_info_regression

import tree_density as td

from .common import arguments, header, planted_values, row, timed

LINKS = "quadratic", "periodic", "variance"


def edges(options):
    """the share of edges found in five random trees of 50 variables"""
    header("links", "200 rows", "1,000 rows", "5,000 rows")
    torch.manual_seed(0)
    for links in *((link,) for link in LINKS), LINKS:
        shares = []
        for rows in 200, 1000, 5000:
            trees = [planted_values(rows, 50, links) for _ in range(5)]
            found = [set(map(frozenset, td.learn_structure(x, device=options.device).edges)) for x, _ in trees]
            shares.append(sum(len(ours & true) for ours, (_, true) in zip(found, trees, strict=True)) / (5 * 49))
        row(", ".join(links), *shares)


def speed(options):
    """seconds for all pairs at 10,000 x 100, with scikit-learn on every core and each pair done once"""
    torch.manual_seed(0)
    x = planted_values(10_000, 100, LINKS)[0]
    array, x = x.double().numpy(), x.to(options.device)
    ours = timed(lambda: td.mutual_information(x), 3)[1]
    peer = timed(lambda: [mutual_info_regression(array[:, :i], array[:, i], n_jobs=-1) for i in range(1, 100)])[1]
    header("ours", "scikit-learn", "ratio")
    row(ours, peer, peer / ours)


if __name__ == "__main__":
    arguments(__doc__, {"edges": edges, "speed": speed}, data=False)
