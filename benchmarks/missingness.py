"""Whether samples' cells are missing as real tables' are."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import tree_density as td

from .common import QUIET, arguments, files, header, row


def auc(real, fake):
    """Of boosted trees that learn on half of the rows to tell the two apart. 0.5 is chance."""
    both = pd.get_dummies(pd.concat([real, fake]), dtype=float).to_numpy(float)
    labels = np.repeat([0, 1], [len(real), len(fake)])
    train, test, train_labels, test_labels = train_test_split(both, labels, test_size=0.5, random_state=0)
    classifier = HistGradientBoostingClassifier(random_state=0).fit(train, train_labels)
    return roc_auc_score(test_labels, classifier.predict_proba(test)[:, 1])


def aucs(real, fake):
    """From the pattern of missing cells, from the columns that have none, and from both."""
    real = real[fake.columns]
    complete = real.columns[real.notna().all()]
    patterns, values = [real.isna(), fake.isna()], [real[complete], fake[complete]]
    both = [pattern.drop(columns=complete).join(cells) for pattern, cells in zip(patterns, values, strict=True)]
    return auc(*patterns), auc(*values), auc(*both)


def detection(options):
    """the AUC of a classifier that tells a default fit's samples from the real rows"""
    header("data", "pattern", "complete columns", "both")
    for name, path in files(options, "mixed", "*.csv*"):
        real = pd.read_csv(path, keep_default_na=False, na_values=["", "NA"])
        if real.isna().any(axis=None):
            table = td.fit_table(real, training=QUIET, device=options.device)
            row(name, *(f"{score:.3f}" for score in aucs(real, table.sample(len(real), seed=0, with_missing=True))))


if __name__ == "__main__":
    arguments(__doc__, {"detection": detection})
