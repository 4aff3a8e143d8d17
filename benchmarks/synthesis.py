"""The best fit beside published generative models: synthetic tables, and images. One call serves every data set."""

import gzip
import math

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors

import tree_density as td

from .common import QUIET, arguments, files, header, row, timed
from .tables import BEST, as_matrix

# The best detection score in Scassola and others (arXiv 2603.23016), whose models were trained on a GPU.
PUBLISHED = {"adult": 0.855, "beijing": 0.772, "default": 0.591, "magic": 0.860, "shoppers": 0.894}
ADULT_TRAINING_ROWS = 32_561


def split(name, data):
    data = data.astype(dict.fromkeys(data.select_dtypes(exclude="number"), "category"))
    if name == "adult":
        return data[:ADULT_TRAINING_ROWS], data[ADULT_TRAINING_ROWS:]
    data = data.sample(frac=1, random_state=0)
    return data[: len(data) * 9 // 10], data[len(data) * 9 // 10 :]


def detection_score(real, fake):
    """2 (1 - AUC) of a default XGBoost classifier, by 3-fold cross-validation. 1 is a perfect forgery."""
    from xgboost import XGBClassifier

    both = pd.get_dummies(pd.concat([real, fake.astype(real.dtypes)]), dtype=float).to_numpy(float)
    labels, folds = np.repeat([0, 1], [len(real), len(fake)]), StratifiedKFold(3, shuffle=True, random_state=0)
    return min(1.0, 2 - 2 * cross_val_score(XGBClassifier(), both, labels, cv=folds, scoring="roc_auc").mean())


def detection(options):
    """the detection score, and the median distance to the nearest training row over that of held-out rows"""
    header("data", "ours", "best published", "seconds to fit", "distance")
    paths = dict(files(options, ".", "*/*.csv.gz"))
    for name in (name for name in PUBLISHED if name in paths):
        path = options.data / ("mixed" if name == "adult" else "synthesis") / f"{name}.csv.gz"
        train, test = split(name, pd.read_csv(path, keep_default_na=False))
        table, seconds = timed(lambda: td.fit_table(train, training=QUIET, device=options.device, **BEST))
        fake = table.sample(len(train), seed=0).astype(train.dtypes)
        index = NearestNeighbors(n_neighbors=1).fit(as_matrix(train, train))
        ours, held_out = (np.median(index.kneighbors(as_matrix(rows[:2000], train))[0]) for rows in (fake, test))
        row(name, f"{detection_score(train, fake):.3f}", f"{PUBLISHED[name]:.3f}", seconds, f"{ours / held_out:.2f}")


def small_tables(options):
    """Real tables of 300 to 2,000 complete rows."""
    from sklearn.datasets import load_diabetes

    yield "diabetes", load_diabetes(as_frame=True, scaled=False).frame
    for name, path in files(options, "mixed", "*.csv") + files(options, "continuous", "*.csv.gz"):
        data = pd.read_csv(path).drop_duplicates()
        data = data.dropna(axis=1, thresh=int(0.7 * len(data))).dropna()
        if 300 <= len(data) <= 2000 and data.shape[1] <= 40:
            yield name, data


def coefficients(options):
    """the share of least-squares coefficients from 10,000 samples that lie in the real rows' 95% intervals"""
    header("data", "rows", "share", "seconds to fit")
    shares = []
    for name, data in small_tables(options):
        table, seconds = timed(lambda: td.fit_table(data, training=QUIET, device=options.device, **BEST))
        both = pd.concat([data[table.columns], table.sample(10_000, seed=0)])
        design = pd.get_dummies(both, drop_first=True, dtype=float).astype(float).assign(intercept=1.0)
        real, fake, inside = design[: len(data)], design[len(data) :], []
        for target in both.select_dtypes("number"):  # each number in turn, on all the other columns
            x, y = real.drop(columns=target).to_numpy(), real[target].to_numpy()
            found, inverse = np.linalg.lstsq(x, y)[0], np.linalg.pinv(x)
            errors = np.sqrt((inverse**2).sum(1) * ((y - x @ found) ** 2).sum() / (len(x) - x.shape[1]))
            synthetic = np.linalg.lstsq(fake.drop(columns=target), fake[target])[0]
            inside += [*(abs(synthetic - found) <= 1.96 * errors)[:-1]]
        shares.append(np.mean(inside))
        row(name, len(data), f"{shares[-1]:.2f}", seconds)
    row("mean", "", f"{np.mean(shares):.2f}", "")


def fashion_mnist(folder, part):
    with gzip.open(folder / f"{part}-images-idx3-ubyte.gz") as file:
        return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=16)).view(-1, 784)


def images(options):
    """test scores, with the structure learned"""
    header("data", "nats an image", "bits a pixel", "parents a pixel", "seconds to fit")
    folder, sets = options.data / "images", {}
    if not options.only or "fashion_mnist" in options.only:
        sets["Fashion-MNIST"] = [fashion_mnist(folder, part) for part in ("train", "t10k")], td.Domain(0, 255, step=1)
    if not options.only or "binarized_mnist" in options.only:
        arrays = np.load(folder / "binarized_mnist.npz")
        sets["binarised MNIST"] = [torch.tensor(arrays[part]) for part in ("train", "test")], None
    for name, ((train, test), domain) in sets.items():
        model, seconds = timed(lambda: td.fit(train, domains=domain, training=QUIET, device=options.device, **BEST))
        with torch.no_grad():
            score = model().log_prob(test).mean().item()
        row(name, score, f"{-score / 784 / math.log(2):.3f}", len(model.structure.edges) / 784, seconds)


if __name__ == "__main__":
    arguments(__doc__, {"detection": detection, "coefficients": coefficients, "images": images})
