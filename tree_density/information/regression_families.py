"""The conditional information of continuous children, from regressions on their parents."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.rows import Rows
from ..tensors import index, per_chunk, spans
from .families import Family, Scorer, as_arrays
from .gaussian import Moments
from .ranks import rank

_RIDGE = 1e-11
_FEATURES = 4
_SAMPLE_ROWS = 20_000


class Regressions:
    """How much of a target's variance the features of some variables explain, from their correlations.

    Args:
        gram: (variables + 1, features, variables + 1, features), with zeros for "no variable".
    """

    def __init__(self, gram: Tensor) -> None:
        self.size, self.width = gram.shape[:2]
        self.gram = gram.reshape(self.size * self.width, -1)
        self.diagonal_blocks = gram.diagonal(dim1=0, dim2=2).permute(2, 0, 1)

    def features(self, variables: Tensor) -> Tensor:
        return (variables[:, :, None] * self.width + torch.arange(self.width, device=variables.device)).flatten(1)

    def fit(self, target: Tensor, parents: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """The information with each candidate added, and the coefficients on the parents alone.

        `target` holds each family's correlations with every feature.
        """
        known, new = self.features(parents), self.features(candidates)
        identity = torch.eye(max(known.shape[1], self.width), dtype=target.dtype, device=target.device) * _RIDGE
        block = self.gram[known[:, :, None], known[:, None]] + identity[: known.shape[1], : known.shape[1]]
        root = torch.linalg.cholesky_ex(block).L
        sides = torch.cat([target.gather(1, known)[:, :, None], self.gram[known[:, :, None], new[:, None]]], 2)
        along, overlap = torch.linalg.solve_triangular(root, sides, upper=False).tensor_split([1], 2)
        partial = (target.gather(1, new) - (along.mT @ overlap)[:, 0]).view(*candidates.shape, self.width)
        overlap = overlap.unflatten(2, (-1, self.width))
        fresh = self.diagonal_blocks[candidates] - torch.einsum("bpcf,bpcg->bcfg", overlap, overlap)
        fresh += 100 * identity[: self.width, : self.width]
        if self.width == 1:
            explained = partial[..., 0].square() / fresh[..., 0, 0]
        else:
            explained = (partial * torch.linalg.solve_ex(fresh, partial).result).sum(2)
        left = (1 - along.square().sum(1) - explained).nan_to_num(1).clamp(100 * _RIDGE, 1)
        return -0.5 * left.log(), torch.linalg.solve_triangular(root.mT, along, upper=True)[:, :, 0]


class GaussianScorer(Scorer):
    """Exact for jointly Gaussian variables with this correlation matrix."""

    breadth = 256

    def __init__(self, correlation: Tensor, count: float = math.inf, charge: float = 0.0) -> None:
        self.size, self.count, self.charge, self.device = len(correlation), count, charge, correlation.device
        self.linear = Regressions(pad(correlation, (0, 1, 0, 1))[:, None, :, None])
        self.freedom = pad(torch.ones_like(correlation[0]), (0, 1))

    @classmethod
    def of(cls, rows: Rows, charge: float) -> "GaussianScorer":
        return cls(
            Moments(replace(rows, dtype=torch.float64).standing_for(rows.whole)).correlation(), rows.count, charge
        )

    def __call__(self, families: Sequence[Family], candidates: np.ndarray) -> np.ndarray:
        arrays = (*as_arrays(families, self.size), candidates)
        step = per_chunk(self._cost(arrays[1].shape[1], candidates.shape[1]), self.device, 1 << 21)
        chunks = zip(*(index(array, self.device).split(step) for array in arrays), strict=True)
        information, charge = torch.cat([self._score(*chunk) for chunk in chunks], 1).cpu().numpy()
        is_repeat = (candidates[:, :, None] == arrays[1][:, None]).any(2) & (candidates < self.size)
        return np.stack([information, np.where(is_repeat, np.inf, charge)])

    def _cost(self, parents: int, slots: int) -> int:
        return self.size + (parents + 1) * slots

    def _score(self, children: Tensor, parents: Tensor, candidates: Tensor) -> Tensor:
        target = self.linear.gram[children * self.linear.width]
        return self._model(self.linear, self.freedom, target, parents, candidates)[0]

    def _model(
        self, regressions: Regressions, freedom: Tensor, target: Tensor, parents: Tensor, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The stacked information and charge, and the coefficients."""
        information, coefficients = regressions.fit(target, parents, candidates)
        used = freedom[parents].sum(1, keepdim=True) + freedom[candidates]
        # The small-sample form of Akaike's charge, which grows without limit towards a perfect fit.
        charge = self.charge * used / (1 - used / max(self.count - 2, 0.5)).clamp(min=1e-9)
        return torch.stack([information, charge]), coefficients


class FeatureScorer(GaussianScorer):
    """Regresses on a few features of each parent: a discrete one's levels, or a continuous one's curves.

    With `pair_gains`, for factors that are not linear, it works on normal scores. It then also credits
    parents that explain the size of the residual, and the part of a pair's gain that regression misses.
    """

    breadth, is_symmetric = 32, False

    def __init__(self, rows: Rows, charge: float, pair_gains: Tensor | None) -> None:
        size = len(rows.schema)
        sample = rows.sample(min(_SAMPLE_ROWS, max(2000, 20_000_000 // size)))
        self.size, self.count, self.device = size, len(sample), rows.device
        self.charge = charge * rows.count / len(sample)
        self.features, self.freedom = _features(sample, ranked=pair_gains is not None)
        flat = self.features.flatten(0, 1)
        gram = (flat @ flat.T).div_(len(sample)).view(size + 1, _FEATURES, size + 1, _FEATURES)
        is_discrete = index([*rows.schema.levels, 0], self.device) > 0
        self.curved = Regressions(gram)
        self.curved_freedom = torch.where(is_discrete, 1, _FEATURES) * self.freedom
        if is_discrete.any():
            kept = is_discrete[:, None] | (torch.arange(_FEATURES, device=self.device) == 0)
            self.linear = Regressions(gram * kept[:, :, None, None] * kept)
        else:
            self.linear = Regressions(gram[:, :1, :, :1])
        self.pair_gains = None if pair_gains is None else pad(pair_gains, (0, 1))

    def screen(self, families: Sequence[Family], size: int) -> np.ndarray:
        correlation = self.curved.gram[:-_FEATURES:_FEATURES, :-_FEATURES:_FEATURES]
        return GaussianScorer(correlation).screen(families, size)

    def _cost(self, parents: int, slots: int) -> int:
        return _FEATURES * (self.size + (parents + 1) * (_FEATURES * slots + len(self.features[0, 0])))

    def _score(self, children: Tensor, parents: Tensor, candidates: Tensor) -> Tensor:
        if self.pair_gains is None:
            return super()._score(children, parents, candidates)
        result = self._regress(children, parents, candidates)
        both = torch.cat([parents, candidates], 1)
        information, charge = self._regress(children, parents[:, :0], both)
        # The two estimates also differ by noise, so only a clear excess counts.
        missed = (0.8 * self.pair_gains[children[:, None], both] - (information - charge).clamp(min=0)).clamp(min=0)
        of_parents = pad(missed[:, : parents.shape[1]], (0, 1)).amax(1, keepdim=True)
        result[0] += torch.maximum(missed[:, parents.shape[1] :], of_parents)
        return result

    def _regress(self, children: Tensor, parents: Tensor, candidates: Tensor) -> Tensor:
        curves = self.curved, self.curved_freedom
        mean, coefficients = self._model(*curves, self.curved.gram[children * _FEATURES], parents, candidates)
        flat = self.features.flatten(0, 1)
        fitted = (coefficients[:, None] @ flat[self.curved.features(parents)])[:, 0]
        sizes = _standardised((self.features[children, 0] - fitted).abs())
        spread = self._model(*curves, sizes @ flat.T / flat.shape[1], parents, candidates)[0]
        return _better(super()._score(children, parents, candidates), mean) + _better(spread, torch.zeros_like(spread))


def _better(first: Tensor, second: Tensor) -> Tensor:
    return torch.where(first[0] - first[1] >= second[0] - second[1], first, second)


def _standardised(values: Tensor) -> Tensor:
    values = values - values.mean(-1, keepdim=True)
    variance = values.square().mean(-1, keepdim=True)
    return values * torch.where(variance > 1e-20, variance.rsqrt(), 0)


def _features(sample: Rows, ranked: bool) -> tuple[Tensor, Tensor]:
    """(variables + 1, features, rows) standardised features, and their linear degrees of freedom."""
    schema = sample.schema
    features = sample.values.new_zeros(len(schema) + 1, _FEATURES, len(sample), dtype=torch.float64)
    freedom = features.new_tensor([max(count - 1, 1) for count in schema.levels] + [0])
    for span in spans(len(schema.continuous), per_chunk(len(sample), sample.device)):
        columns = schema.continuous[span]
        values = sample.columns(columns).T.double().contiguous()
        if ranked:
            levels, scores = rank(values)
            curves = [scores, scores.clamp(-3, 3).square(), (3 * math.pi * levels).cos(), (4 * math.pi * levels).cos()]
            features[columns] = _standardised(torch.stack(curves, 1))
        else:
            values = values - values[:, :1]
            features[columns, 0] = _standardised(values / values.abs().amax(1, keepdim=True).clamp(min=1e-300))
    targets = features[schema.continuous, 0].T
    for column in schema.discrete.tolist():  # the contrasts between its levels that say most about the targets
        codes = sample.values[:, column].long()
        root = codes.bincount(minlength=schema.levels[column]).clamp(min=1).double().sqrt()[:, None]
        sums = targets.new_zeros(len(root), targets.shape[1]).index_add_(0, codes, targets)
        contrasts, strengths, _ = torch.linalg.svd(sums / root, full_matrices=False)
        contrasts = (contrasts * (strengths > 1e-9) / root)[:, :_FEATURES]
        features[column, : contrasts.shape[1]] = _standardised(contrasts[codes].T)
    return features, freedom
