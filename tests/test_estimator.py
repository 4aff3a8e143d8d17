import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import tree_density as td


@parametrize_with_checks([td.TreeDensityEstimator(max_steps=0)])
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
