"""Factors that were fitted to the normal scores of some columns, as factors of the columns themselves."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import pad
from torch.special import log_ndtr, ndtr, ndtri

from ..factors.base import Factor, Given, Shape
from ..factors.mixture import inverse_log_ndtr
from ..factors.softmax import draw_category
from ..randomness import normal

PLACES = 3
"""At how many points of its interval an atom is read, as a parent."""
_SECANT_STEPS = 8
_LEAST = 1e-300  # stands for a probability of 0
_ABSENT = -200.0  # the log-density where there is none


class Lines(nn.Module):
    """Increasing piecewise-linear maps, which go straight on past their ends. They act along the last axis."""

    knots: Tensor
    """(..., 2, knots): the arguments and the values."""

    def __init__(self, lines: Sequence[np.ndarray], chosen: np.ndarray) -> None:
        """From a list of (2, knots) `lines`, and an array that says which of them to use."""
        super().__init__()
        size = max(line.shape[1] for line in lines)
        further = [line[:, -1:] + np.diff(line[:, -2:]) * np.arange(1, 1 + size - line.shape[1]) for line in lines]
        knots = np.stack([np.hstack(pair) for pair in zip(lines, further, strict=True)])
        self.register_buffer("knots", torch.tensor(knots[chosen]))

    def forward(self, points: Tensor, is_inverse: bool = False) -> tuple[Tensor, Tensor]:
        """The values, and the slopes."""
        x, y = (self.knots.flip(-2) if is_inverse else self.knots).unbind(-2)
        segment = torch.searchsorted(x[..., 1:-1].contiguous(), points.detach().to(x).nan_to_num().contiguous())
        slope = (y.diff() / x.diff()).gather(-1, segment)
        return y.gather(-1, segment) + slope * (points - x.gather(-1, segment)), slope


class OfScoredParents(Factor):
    """A factor that reads its parents as scores. An atom is an interval of them, over which this is a mixture."""

    def __init__(self, shape: Shape, inner: Factor, parent_lines: Lines) -> None:
        """The lines are (nodes, slots, PLACES)."""
        super().__init__(shape)
        self.inner, self.parent_lines, self.cost = inner, parent_lines, PLACES * (inner.cost + 8)

    def _at_each_place(self, given: Given) -> Given:
        """With the rows repeated."""
        scores = self.parent_lines(given.inputs[:, :, None].expand(-1, -1, PLACES, -1))[0]
        return Given(scores.flatten(2), given.codes.repeat(1, 1, PLACES))

    def _repeated(self, value: Tensor, given: Given) -> tuple[Tensor, Given]:
        """A query may give one row of parents for many values, or the reverse."""
        rows = max(tensor.shape[-1] for tensor in (value, *given))
        given = Given(*(tensor.expand(-1, -1, rows) for tensor in given))
        return value.expand(-1, rows).repeat(1, PLACES), self._at_each_place(given)

    def forward(self, given: Given) -> Categorical:
        """For discrete nodes only."""
        probabilities = self.inner(self._at_each_place(given)).probs
        return Categorical(probabilities.unflatten(1, (PLACES, -1)).mean(1), validate_args=False)

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        return _log_mean(self.inner.log_prob(*self._repeated(value, given)))

    def sample(self, given: Given) -> Tensor:
        draws = self.inner.sample(self._at_each_place(given)).unflatten(1, (PLACES, -1))
        return draws.gather(1, draw_category(torch.zeros_like(draws)))[:, 0]

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        noise = self.inner.to_noise(*self._repeated(value, given))
        below, above = _log_mean(log_ndtr(noise)), _log_mean(log_ndtr(-noise))
        return inverse_log_ndtr(torch.minimum(below, above)) * torch.where(below < above, 1, -1)

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        """A mixture's quantile lies among those of its components, and false position (Illinois) finds it."""
        ends = self.inner.from_noise(*self._repeated(noise, given)).unflatten(1, (PLACES, -1))
        old, new = ends.amin(1), ends.amax(1)
        old_miss, new_miss = (self.to_noise(end, given) - noise for end in (old, new))
        for _ in range(_SECANT_STEPS):
            if not (new_miss.abs() > 1e-3).any():
                break
            point = new + (old - new) * (new_miss / (new_miss - old_miss)).nan_to_num(0).clamp(0, 1)
            miss = self.to_noise(point, given) - noise
            is_across = miss * new_miss < 0
            old, old_miss = new.where(is_across, old), new_miss.where(is_across, old_miss / 2)
            new, new_miss = point, miss
        return new


def _log_mean(logs: Tensor) -> Tensor:
    return logs.unflatten(1, (PLACES, -1)).logsumexp(1) - math.log(PLACES)


class _OfScores(Factor):
    """A continuous factor of scores, in which each atom is an interval. The stretches between them are the rest."""

    edges: Tensor
    """(nodes, 2 * atoms): the scores at which the atoms start and stop. An empty slot holds a far score twice."""

    def __init__(self, shape: Shape, inner: Factor, edges: Tensor) -> None:
        super().__init__(shape)
        self.inner, self.cost = inner, inner.cost * (1 + edges.shape[1])
        self.register_buffer("edges", edges)

    def _stretches(self, given: Given) -> tuple[Tensor, Tensor]:
        """The (nodes, stretches, rows) noise at which each starts and stops. The odd ones are the atoms."""
        (nodes, count), rows = self.edges.shape, given.inputs.shape[2]
        noise = self.edges.new_empty(nodes, 0, rows)
        if count:
            repeated = Given(*(tensor.repeat(1, 1, count) for tensor in given))
            noise = self.inner.to_noise(self.edges.repeat_interleave(rows, 1), repeated).view(nodes, count, rows)
        return pad(noise, (0, 0, 1, 0), value=-math.inf), pad(noise, (0, 0, 0, 1), value=math.inf)


class ScoredHurdle(_OfScores):
    """It stands in for the `Softmax` over "anything else" and the atoms."""

    def scored(self, given: Given) -> Given:
        return given

    def log_probabilities(self, given: Given) -> Tensor:
        masses = _between(*self._stretches(given))
        return torch.cat([masses[:, ::2].sum(1, keepdim=True), masses[:, 1::2]], 1).clamp(min=_LEAST).log()

    def sample(self, given: Given) -> Tensor:
        return draw_category(self.log_probabilities(given))[:, 0].to(given.inputs.dtype)


class ScoredNumber(_OfScores):
    """The distribution of a value, given that it is at no atom."""

    def __init__(self, shape: Shape, inner: Factor, edges: Tensor, lines: Lines) -> None:
        super().__init__(shape, inner, edges)
        self.lines = lines

    def _rest(self, given: Given) -> tuple[Tensor, Tensor, Tensor]:
        """The stretches between the atoms, and their total probability."""
        low, high = (ends[:, ::2] for ends in self._stretches(given))
        return low, high, _between(low, high).sum(1).clamp(min=_LEAST)

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        score, slope = self.lines(value)
        is_atom = (score[:, None] > self.edges[:, :, None]).sum(1) % 2 == 1
        density = self.inner.log_prob(score, given) + slope.log() - self._rest(given)[2].log()
        return density.masked_fill(is_atom, _ABSENT)

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        low, high, total = self._rest(given)
        cut = self.inner.to_noise(self.lines(value)[0], given)[:, None].clamp(low, high)
        below, above = _between(low, cut).sum(1) / total, _between(cut, high).sum(1) / total
        return ndtri(torch.minimum(below, above).clamp(min=_LEAST)) * torch.where(below < above, 1, -1)

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        low, high, total = self._rest(given)
        # Counted from the nearer tail, probabilities keep their digits.
        is_upper = noise[:, None] > 0
        low, high = torch.where(is_upper, -high.flip(1), low), torch.where(is_upper, -low.flip(1), high)
        masses, wanted = _between(low, high), (ndtr(-noise.abs()) * total)[:, None]
        before = masses.cumsum(1) - masses
        stretch = (before[:, 1:] < wanted).sum(1, keepdim=True)
        below = (ndtr(low) - before).gather(1, stretch) + wanted
        inner = ndtri(below.clamp(_LEAST, 1 - 1e-16)).clamp(low.gather(1, stretch), high.gather(1, stretch))
        score = self.inner.from_noise(torch.where(is_upper, -inner, inner)[:, 0], given)
        return self.lines(score, is_inverse=True)[0]

    def sample(self, given: Given) -> Tensor:
        with torch.no_grad():
            if not self.edges.shape[1]:
                return self.lines(self.inner.sample(given), is_inverse=True)[0]
            return self.from_noise(normal(given.inputs, *given.inputs.shape[::2]), given)


def _between(low: Tensor, high: Tensor) -> Tensor:
    """The standard normal probability of intervals, reflected to the lower tail."""
    bottom, top = torch.minimum(low, -high), torch.minimum(high, -low)
    return (torch.erfc(-top / math.sqrt(2)) - torch.erfc(-bottom / math.sqrt(2))).clamp(min=0) / 2
