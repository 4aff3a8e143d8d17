"""scikit-learn estimators: a density, an imputer and an outlier detector."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, DensityMixin, OneToOneFeatureMixin, OutlierMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .distributions.tree import TreeDistribution
from .fitting.fit import fit
from .fitting.spec import Training
from .randomness import seeded
from .tensors import as_tensor, whole_number

_OPTIONS = "max_parents", "factor", "components", "discrete", "penalty", "smoothing", "device"
_COMPLETIONS = 16  # of a row with missing cells, for the detector's score


class _Fitted(BaseEstimator):
    """What the three share. scikit-learn reads each one's parameters from its own `__init__`."""

    max_steps: int | None
    tolerance: float
    random_state: Any

    def _store(self, arguments: dict[str, Any]) -> None:
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        x = validate_data(self, X, ensure_all_finite="allow-nan")
        options = {name: getattr(self, name) for name in _OPTIONS}
        training = Training(max_steps=self.max_steps, progress=False)
        self.density_ = fit(x, **options, training=training, seed=_seed(self.random_state))
        self.n_samples_fit_ = len(x)
        return self

    def _rows(self, X: Any) -> tuple[np.ndarray, Tensor, Tensor]:
        """The checked floats; the same for the model, with NaN for each code that training never saw; and where."""
        check_is_fitted(self)
        array = validate_data(self, X, reset=False, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan")
        x = as_tensor(array, "X").to(self.density_.loc.device)
        is_unknown = ~self.density_.layout.schema.is_valid(x) & ~x.isnan()
        return array, x.masked_fill(is_unknown, math.nan), is_unknown

    @contextmanager
    def _asking(self, seed: int = 0) -> Iterator[TreeDistribution]:
        with torch.no_grad(), seeded(seed):
            yield self.density_().with_tolerance(self.tolerance)

    def _with_unknown(self, scores: Tensor, is_unknown: Tensor) -> np.ndarray:
        return (scores + is_unknown.sum(1) * math.log(0.01 / self.n_samples_fit_)).cpu().numpy()


class TreeDensityEstimator(DensityMixin, _Fitted):
    """A density. The parameters are those of `fit`, which reads integers in the same way. NaN marks a missing cell.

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
        device: Any = None,
    ) -> None:
        self._store(locals())

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-density of each row. A code that training never saw, as in a small fold, counts as very rare."""
        _, x, is_unknown = self._rows(X)
        with self._asking() as f:
            return self._with_unknown(f.log_prob(x), is_unknown)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-density of the rows."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        check_is_fitted(self)
        with self._asking(_seed(random_state)) as f:
            return f.sample((whole_number(n_samples, "n_samples"),)).cpu().numpy()


class TreeDensityImputer(OneToOneFeatureMixin, TransformerMixin, _Fitted):
    """Fills each NaN with its most probable code, or its mean, given the rest of its row.

    With `sample_posterior`, each row gets one joint draw instead: vary `random_state` for multiple imputation.
    The other parameters are those of `TreeDensityEstimator`.
    """

    sample_posterior: bool

    def __init__(
        self,
        *,
        sample_posterior: bool = False,
        max_parents: Any = "auto",
        factor: Any = "flow",
        components: Any = 1,
        discrete: Any = None,
        penalty: Any = "auto",
        smoothing: float | None = None,
        max_steps: int | None = None,
        tolerance: float = 0.05,
        random_state: Any = 0,
        device: Any = None,
    ) -> None:
        self._store(locals())

    def transform(self, X: Any) -> np.ndarray:
        array, x, _ = self._rows(X)
        is_missing, filled = np.isnan(array), array.copy()
        if len(rows := np.flatnonzero(is_missing.any(1))):
            with self._asking(_seed(self.random_state)) as f:
                posterior = f.condition(x[rows])
                fills = posterior.sample() if self.sample_posterior else posterior.best_values()
            filled[is_missing] = fills.cpu().numpy()[is_missing[rows]]
        return filled


class TreeDensityOutlierDetector(OutlierMixin, _Fitted):
    """Calls a row an outlier if its density is as low as that of the share `contamination` of the training rows.

    The other parameters are those of `TreeDensityEstimator`.

    Attributes:
        offset_: The score below which a row is an outlier.
    """

    contamination: float
    offset_: float

    def __init__(
        self,
        *,
        contamination: float = 0.05,
        max_parents: Any = "auto",
        factor: Any = "flow",
        components: Any = 1,
        discrete: Any = None,
        penalty: Any = "auto",
        smoothing: float | None = None,
        max_steps: int | None = None,
        tolerance: float = 0.05,
        random_state: Any = 0,
        device: Any = None,
    ) -> None:
        self._store(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        if not (isinstance(self.contamination, Real) and 0 < self.contamination <= 0.5):
            raise ValueError(f"contamination must be in (0, 0.5], not {self.contamination!r}")
        self.offset_ = float(np.quantile(super().fit(X).score_samples(X), self.contamination))
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-density of each whole row, averaged over its missing cells, so that all rows share one scale."""
        _, x, is_unknown = self._rows(X)
        is_whole = ~x.isnan().any(1)
        with self._asking() as f:
            scores = self.density_.loc.new_empty(len(x))
            scores[is_whole] = f.log_prob(x[is_whole])
            if not is_whole.all():
                scores[~is_whole] = f.log_prob(f.condition(x[~is_whole]).sample((_COMPLETIONS,))).mean(0)
        return self._with_unknown(scores, is_unknown)

    def decision_function(self, X: Any) -> np.ndarray:
        """Negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """-1 for an outlier, and otherwise 1."""
        return np.where(self.decision_function(X) < 0, -1, 1)


def _seed(random_state: Any) -> int:
    return random_state if isinstance(random_state, int) else int(check_random_state(random_state).randint(1 << 31))
