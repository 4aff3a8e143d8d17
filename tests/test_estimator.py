import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import tree_density as td


@parametrize_with_checks(
    [
        td.TreeDensityEstimator(max_steps=0),
        td.TreeDensityImputer(factor="gaussian", max_parents=1, max_steps=0),
        td.TreeDensityOutlierDetector(factor="gaussian", max_parents=1, max_steps=0),
    ]
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_grid_search_finds_the_true_number_of_parents():
    x = np.random.default_rng(0).normal(size=(600, 3))
    x[:, 2] += x[:, 0] + x[:, 1]
    search = GridSearchCV(td.TreeDensityEstimator(factor="gaussian"), {"max_parents": [0, 1, 2]}).fit(x)
    assert search.best_params_ == {"max_parents": 2}
    assert search.score(x) == pytest.approx(multivariate_normal(x.mean(0), np.cov(x.T)).logpdf(x).mean(), abs=0.01)
    assert np.cov(search.best_estimator_.sample(20_000, random_state=0).T) == pytest.approx(np.cov(x.T), abs=0.15)


def test_a_code_that_a_fold_never_saw_scores_low():
    estimator = td.TreeDensityEstimator().fit(np.array([[0, 1], [1, 0]] * 20))
    assert -30 < estimator.score([[2, 0]]) < -5


def collider(rows):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    x[:, 2] = x[:, 0] + x[:, 1] + 0.5 * x[:, 2]
    return x


def test_integers_are_read_as_fit_reads_them():
    x = np.random.default_rng(0).integers(0, 40, (300, 2))
    estimator = td.TreeDensityEstimator(max_steps=0, device="cpu").fit(x)
    every = np.stack(np.meshgrid(range(40), range(40)), 2).reshape(-1, 2)
    assert np.exp(estimator.score_samples(every)).sum() == pytest.approx(1, abs=1e-4)
    assert (estimator.sample(50) % 1 == 0).all()


def test_imputer_gives_conditional_means_and_draws_in_a_pipeline():
    x = collider(3000)
    frame = pd.DataFrame(x, columns=list("abc"))
    frame.loc[:999, "c"] = np.nan
    pipeline = make_pipeline(td.TreeDensityImputer(factor="gaussian"), StandardScaler(with_mean=False, with_std=False))
    filled = pipeline.set_output(transform="pandas").fit_transform(frame)
    assert filled[frame.notna()].equals(frame)
    assert filled["c"][:1000].to_numpy() == pytest.approx(x[:1000, :2].sum(1), abs=0.12)
    drawn = pipeline[0].set_params(sample_posterior=True).transform(frame)
    assert (drawn - filled)["c"][:1000].std() == pytest.approx(0.5, abs=0.05)


def test_detector_finds_rows_that_are_odd_only_jointly_and_not_those_with_missing_cells():
    x = 1e-3 * collider(3000)  # in such units, every observed cell adds much to a row's log-density
    detector = td.TreeDensityOutlierDetector(factor="gaussian").fit(x)
    assert (detector.predict(x) == -1).mean() == pytest.approx(0.05, abs=0.001)
    assert detector.predict([[1e-3, 1e-3, -1e-3]]) == [-1]
    x[:, 0] = np.nan
    assert 0.005 < (detector.predict(x) == -1).mean() < 0.06
