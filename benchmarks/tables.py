"""Mixed tables with configs/best.toml: synthetic rows, and the cost of the table layer."""

import contextlib
import io
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtr, ndtri
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors

import tree_density as td

from .common import QUIET, arguments, cpu_timed, files, header, planted_values, row, timed

BEST = tomllib.loads((Path(__file__).parents[1] / "configs" / "best.toml").read_text())
MOST_ROWS, MOST_CELLS = 10_000, 150_000
warnings.simplefilter("ignore")


def load(path):
    """Training and test rows, 80:20, of the columns that are not IDs.

    arfpy takes no missing cells. So a missing category is a level, numbers that are mostly
    missing are dropped, and so are the rows that are then still incomplete.
    """
    data = pd.read_csv(path, keep_default_na=False, na_values=["", "NA", "?"]).sample(frac=1, random_state=0)
    data = data[td.fit_table(data.head(5000).dropna(axis=1, how="all"), structure=[], factor="gaussian").columns]
    labels = list(data.select_dtypes(exclude="number"))
    data = data.fillna(dict.fromkeys(labels, "(missing)")).dropna(axis=1, thresh=int(0.7 * len(data))).dropna()
    data = data.head(MOST_CELLS // data.shape[1])  # arfpy's time grows quickly with both
    data = data.head(MOST_ROWS).astype(dict.fromkeys(labels, "category")).reset_index(drop=True)
    return data[: len(data) * 4 // 5], data[len(data) * 4 // 5 :].reset_index(drop=True)


def adversarial_forest(train):
    from arfpy.arf import arf

    np.in1d = np.isin  # arfpy still calls what numpy has renamed
    with contextlib.redirect_stdout(io.StringIO()):
        model = arf(train.copy())
        model.forde()
    # It indexes this series by name and by position, as pandas no longer allows.
    model.factor_cols = pd.concat([model.factor_cols, model.factor_cols.reset_index(drop=True)])
    return model


def copula_rows(train, count, random):
    """A Gaussian copula on the empirical marginals, with ties broken at random."""
    shuffled = train.sample(frac=1, random_state=1).apply(
        lambda cells: cells.cat.codes if cells.dtype == "category" else cells
    )
    scores = ndtri(
        np.column_stack([np.lexsort((random.random(len(train)), shuffled[name])).argsort() + 0.5 for name in train])
        / len(train)
    )
    places = (
        len(train) * ndtr(random.multivariate_normal(np.zeros(train.shape[1]), np.corrcoef(scores.T), count))
    ).astype(int)
    return pd.DataFrame(
        {
            name: train[name].sort_values().iloc[ranks].reset_index(drop=True)
            for name, ranks in zip(train, places.T, strict=True)
        }
    )


def like(rows, train):
    """In the types and the decimals of `train`, so that no peer is found out by its rounding."""
    for name in train.select_dtypes("number"):
        decimals = next((count for count in range(7) if train[name].round(count).equals(train[name])), 15)
        rows[name] = rows[name].astype(float).round(decimals)
    return rows.astype(train.dtypes)


def area(real, fake):
    """Under the ROC curve of a boosted-tree classifier, by cross-validation. 0.5 is a perfect forgery."""
    both, folds = pd.concat([real, fake]), StratifiedKFold(5, shuffle=True, random_state=0)
    classifier = HistGradientBoostingClassifier(random_state=0)
    return cross_val_score(
        classifier, both, np.repeat([0, 1], [len(real), len(fake)]), cv=folds, scoring="roc_auc"
    ).mean()


def as_matrix(rows, train):
    numbers = train.select_dtypes("number")
    blocks = [(rows[list(numbers)] - numbers.mean()) / numbers.std().replace(0, 1)]
    for name in train.select_dtypes("category"):
        blocks.append(pd.get_dummies(rows[name], prefix=name, dtype=float).mask(rows[name].isna()))
    return pd.concat(blocks, axis=1)


def synthesis(options):
    """how well a classifier tells synthetic rows from held-out ones; seconds to fit; and nearness to training rows"""
    header("data", "ours", "arfpy", "copula", "seconds", "arfpy", "copies, %", "held-out", "distance", "held-out")
    for name, path in files(options, "mixed", "*.csv*"):
        (train, test), random = load(path), np.random.default_rng(0)
        ours, seconds = timed(lambda: td.fit_table(train, training=QUIET, device=options.device, **BEST))
        peer, peer_seconds = timed(lambda: adversarial_forest(train))
        makers = (
            lambda: ours.sample(len(test)),
            lambda: peer.forge(len(test)),
            lambda: copula_rows(train, len(test), random),
        )
        torch.manual_seed(0), np.random.seed(0)
        areas = [
            np.mean([area(test, like(make(), train)) for _ in range(1 if len(test) > 1000 else 5)]) for make in makers
        ]
        index = NearestNeighbors(n_neighbors=1).fit(as_matrix(train, train))
        nearest = [index.kneighbors(as_matrix(rows, train))[0] for rows in (like(makers[0](), train), test)]
        copies, distances = (
            [f"{100 * (distance < 1e-6).mean():.1f}" for distance in nearest],
            [f"{np.median(distance):.2f}" for distance in nearest],
        )
        row(name, *(f"{score:.3f}" for score in areas), seconds, peer_seconds, *copies, *distances)


def overhead(options):
    """CPU seconds at 1,000,000 rows of 8 numbers and 4 categories, for the table call and the tensor call inside it"""
    torch.manual_seed(0)
    x = planted_values(1_000_000, 12)[0]
    x[:, 8:] = (x[:, 8:] + 2).clamp(0, 4).round()
    data = pd.DataFrame(x.double().numpy()).rename(columns=str)
    for name in data.columns[8:]:
        data[name] = pd.Series(np.array(list("abcde"))[data[name].astype(int)], dtype="str")
    header("factor", "job", "table", "tensor", "added, %")
    for factor in "flow", "gaussian":
        settings = {"factor": factor, "max_parents": 1, "training": QUIET, "device": options.device}
        table = td.fit_table(data, **settings)
        same = settings | {"discrete": table.codec.discrete, "domains": table.codec.domains}
        jobs = {
            "fit": (lambda: td.fit_table(data, **settings), lambda: td.fit(x, **same)),
            "score": (lambda: table.score(data), torch.no_grad()(lambda: table.density().log_prob(x))),
            "sample": (lambda: table.sample(len(x)), torch.no_grad()(lambda: table.density().sample((len(x),)))),
        }
        for job, calls in jobs.items():
            outer, inner = np.min([[cpu_timed(call)[1] for call in calls] for _ in range(2)], 0)
            row(factor, job, outer, inner, round(100 * (outer / inner - 1)))


if __name__ == "__main__":
    arguments(__doc__, {"synthesis": synthesis, "overhead": overhead})
