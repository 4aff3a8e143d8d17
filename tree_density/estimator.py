"""A scikit-learn density estimator."""

import math
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from .fitting.fit import fit
from .fitting.spec import Training
from .randomness import seeded
from .tensors import whole_number


class TreeDensityEstimator(DensityMixin, BaseEstimator):
    """The parameters are those of `fit`. NaN marks a missing cell.

    Attributes:
        density_: The fitted `TreeDensity`.
    """

    def __init__(
        self,
        max_parents: Any = 1,
        factor: Any = "flow",
        components: Any = 1,
        discrete: Any = None,
        penalty: Any = "auto",
        smoothing: float | None = None,
        max_steps: int | None = None,
        tolerance: float = 0.05,
        random_state: Any = 0,
    ) -> None:
        self.max_parents, self.factor, self.components, self.discrete = max_parents, factor, components, discrete
        self.penalty, self.smoothing, self.max_steps = penalty, smoothing, max_steps
        self.tolerance, self.random_state = tolerance, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _checked(self, x: Any, reset: bool) -> np.ndarray:
        return validate_data(self, x, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan")

    def fit(self, X: Any, y: Any = None) -> "TreeDensityEstimator":
        x = self._checked(X, reset=True)
        options = {
            name: getattr(self, name)
            for name in ("max_parents", "factor", "components", "discrete", "penalty", "smoothing")
        }
        training = Training(max_steps=self.max_steps, progress=False)
        self.density_ = fit(x, **options, training=training, seed=_seed(self.random_state))
        self.n_samples_fit_ = len(x)
        return self

    @torch.no_grad()
    def score_samples(self, X: Any) -> np.ndarray:
        """The log-density of each row. A code that training never saw, as in a small fold, counts as very rare."""
        check_is_fitted(self)
        x = torch.tensor(self._checked(X, reset=False).copy(), device=self.density_.loc.device)
        schema = self.density_.layout.schema
        is_unknown = ~schema.is_valid(x) & ~x.isnan()
        with seeded(0):
            scores = self.density_().with_tolerance(self.tolerance).log_prob(x.masked_fill(is_unknown, math.nan))
        return (scores + is_unknown.sum(1) * math.log(0.01 / self.n_samples_fit_)).cpu().numpy()

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-density of the rows."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        check_is_fitted(self)
        with seeded(_seed(random_state)):
            return self.density_().sample((whole_number(n_samples, "n_samples"),)).cpu().numpy()


def _seed(random_state: Any) -> int:
    return random_state if isinstance(random_state, int) else int(check_random_state(random_state).randint(1 << 31))
