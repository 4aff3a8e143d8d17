"""Fitting marginal transforms to the quantiles of many columns at once, with no gradient steps.

A quantile is one row's value, which a saved model must not hold. So every centre and knot is rounded, about as
coarsely as the rows near it are spaced. That costs under a nat in total over the rows.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .marginal_transform import KNOTS, Curve, choose, identity, spline

_QUANTILES = 192
_ROUNDS = 12
_JOHNSON_PRICE = 3.0  # nats, in total over the rows, that bending the Gaussian must gain
_COARSEST_END = 0.125  # in normal scores, so that the knot at a wild value stays near it
_KNOT_PRICE = 5.0  # likewise for a knot; the best of all places gains about 3 by chance


def fit_transform(columns: Tensor) -> tuple[Curve, Tensor]:
    """Transforms for the (..., rows) tensor `columns`, and about how many nats in total each overfits by."""
    shape, length = columns.shape[:-1], columns.shape[-1]
    if length < 20 or not columns.numel():
        return identity(columns[..., 0]), columns.new_zeros(shape)
    ranks = _spread_ranks(length, columns.device)
    quantiles = columns.reshape(-1, length).sort(1).values[:, ranks].double()
    levels = (ranks + 1).double() / (length + 1)
    varies = quantiles[:, -1] - quantiles[:, 0] > 1e-6 * quantiles.abs().amax(1)
    quantiles = quantiles.where(varies[:, None], torch.special.ndtri(levels))
    johnson, bent = _fit_johnson(quantiles, levels, length)
    centre, width, shift, gain = johnson.split(1, 1)
    knots, count = _fit_spline(shift + gain * ((quantiles - centre) / width).asinh(), levels, length)
    curve = Curve(johnson.view(*shape, 4).to(columns), knots.view(*shape, 3, KNOTS).to(columns))
    curve = curve.with_end_slopes(1, math.inf)  # the way to one stray extreme says little of the tail beyond it
    optimism = (2 * bent + 3 * (count - 2)).view(shape).to(columns)
    return choose(varies.view(shape), curve, identity(optimism)), optimism


def _spread_ranks(length: int, device: torch.device) -> Tensor:
    """The ranks to look at: both extremes, and more closely spaced in the tails."""
    steps = torch.linspace(0, 1, _QUANTILES, dtype=torch.float64, device="cpu")
    levels = torch.special.ndtr(1.5 * torch.special.ndtri(steps))
    return (levels * (length - 1)).round().long().unique().to(device)


def _rounded(values: Tensor, most: Tensor, direction: Callable[[Tensor], Tensor] = torch.round) -> Tensor:
    """To multiples of the largest power of two that is at most `most`."""
    step = most.log2().floor().exp2()
    return direction(values / step) * step


def _fit_johnson(quantiles: Tensor, levels: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Search the centre and width by likelihood. The shift and gain then standardise the result."""
    weights = torch.cat([levels[:1] * 0, (levels[1:] + levels[:-1]) / 2, levels[:1] * 0 + 1]).diff()
    if length > 50:  # so that one wild value does not bend the bulk
        weights[0] = weights[-1] = 0
    weights /= weights.sum()
    marks = quantiles[:, torch.searchsorted(levels[:-1], levels.new_tensor([0.02, 0.2, 0.5, 0.8, 0.98]))]
    low, median, high = quantiles[:, :1], marks[:, 2:3], quantiles[:, -1:]
    spread = (quantiles - median).abs().clamp(max=100) @ weights[:, None] + 1e-6 * (high - low).clamp(max=1)

    def fit(centre: Tensor, width: Tensor) -> Tensor:
        """(columns, candidates, 5): the four parameters, and the mean log-likelihood."""
        centre = _rounded(centre, width.minimum(spread) / 8)
        u = (quantiles[:, None] - centre[:, :, None]) / width[:, :, None]
        root = (u.square() + 1).sqrt()
        curved = (u.abs() + root).log().copysign(u)
        mean = curved @ weights
        gain = ((curved - mean[:, :, None]).square() @ weights + 1e-24).rsqrt()
        return torch.stack([centre, width, -mean * gain, gain, (gain / width).log() - root.log() @ weights], 2)

    def best(centres: Tensor, widths: Tensor) -> Tensor:
        centres, widths = torch.broadcast_tensors(centres[:, :, None], widths[:, None])
        fits = fit(centres.flatten(1), widths.flatten(1))
        return fits.take_along_dim(fits[:, :, 4:].argmax(1, keepdim=True), 1)[:, 0]

    gaussian = fit(median, 256 * spread)[:, 0]
    outside = torch.cat([low - 3 * spread, low - spread / 2, high + spread / 2, high + 3 * spread], 1)
    found = best(torch.cat([marks, outside], 1), spread * spread.new_tensor([0.03, 0.12, 0.5, 1.5, 4.0]))
    for step in 0.6, 0.35, 0.2, 0.1:
        moves = spread.new_tensor([-step, 0, step])
        centre, width = found[:, :1], found[:, 1:2]
        reach = width + (low - centre).relu() + (centre - high).relu()
        found = best(centre + reach * moves, width * moves.exp())
    bent = length * (found[:, 4] - gaussian[:, 4]) > _JOHNSON_PRICE * (1 + 30 / length)
    return torch.where(bent[:, None], found, gaussian)[:, :4], bent


def _fit_spline(t: Tensor, levels: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Split each segment at the quantile that the spline misplaces most, while that pays."""
    z = torch.special.ndtri(levels).repeat(len(t), 1)
    # The extremes are noisy, so they keep their Johnson scores unless the data plainly stop short.
    for end, sign, outwards in (0, 1, torch.floor), (-1, -1, torch.ceil):
        spacing = (t[:, end + sign] - t[:, end]).abs().clamp(min=4 / length)
        t[:, end] = _rounded(t[:, end], spacing.clamp(max=_COARSEST_END), outwards)
        stops_short = length * torch.special.ndtr(sign * t[:, end]) > _KNOT_PRICE
        z[:, end] = torch.where(stops_short, z[:, end], t[:, end])
    is_knot = torch.zeros_like(t, dtype=torch.bool)
    is_knot[:, 0] = is_knot[:, -1] = True
    for _ in range(_ROUNDS):
        positions, knots = _knots(is_knot, t, z)
        segment = (is_knot.cumsum(1) - 1).clamp(max=KNOTS - 2)
        left, right = positions.gather(1, segment), positions.gather(1, segment + 1)
        cumulative = torch.special.ndtr(spline(knots, t)[0])
        cumulative[:, 0], cumulative[:, -1] = 0, 1
        observed = torch.cat([levels[:1] * 0, levels[1:-1], levels[:1] * 0 + 1]).expand_as(t)
        model, data = (
            ((u - u.gather(1, left)) / (u.gather(1, right) - u.gather(1, left))).clamp(1e-12, 1 - 1e-12)
            for u in (cumulative, observed)
        )
        divergence = data * (data / model).log() + (1 - data) * ((1 - data) / (1 - model)).log()
        gain = length * (levels[right] - levels[left]) * divergence
        margin = 3e-5 * (1 + t.abs())  # knots must stay distinct in float32
        for u in t, z:
            gain = gain.where((u > u.gather(1, left) + margin) & (u < u.gather(1, right) - margin), 0)
        largest = gain.new_zeros(len(t), KNOTS).scatter_reduce_(1, segment, gain, "amax")
        gain = gain.where((gain == largest.gather(1, segment)) & (gain > _KNOT_PRICE), 0)
        if not gain.any():
            break
        place = gain.argsort(dim=1, descending=True).argsort(1)
        is_knot |= (gain > 0) & (place < KNOTS - is_knot.sum(1, keepdim=True))
    # Where knots follow the data, no more probability lies past an extreme than its rank suggests.
    is_bent, by_rank = is_knot.sum(1) > 2, torch.special.ndtri(levels)
    z[:, 0] = torch.where(is_bent, z[:, 0].minimum(by_rank[0]), z[:, 0])
    z[:, -1] = torch.where(is_bent, z[:, -1].maximum(by_rank[-1]), z[:, -1])
    return _knots(is_knot, _with_round_knots(is_knot, t, length * levels), z)[1], is_knot.sum(1)


def _with_round_knots(is_knot: Tensor, t: Tensor, ranks: Tensor) -> Tensor:
    """Each inner knot moves by at most the mean spacing of the rows on its denser side, and passes no other."""
    positions = _positions(is_knot)
    places = t.gather(1, positions)
    room = places.diff() * (2 / ranks[positions].diff()).clamp(max=0.5)
    room, inner = room[:, :-1].minimum(room[:, 1:]), places[:, 1:-1]
    return t.scatter(1, positions[:, 1:-1], torch.where(room > 0, _rounded(inner, room), inner))


def _positions(is_knot: Tensor) -> Tensor:
    """Of the marked points, with the last repeated to make `KNOTS`."""
    steps = torch.arange(1, KNOTS + 1, device=is_knot.device).repeat(len(is_knot), 1)
    return torch.searchsorted(is_knot.cumsum(1), steps).clamp(max=is_knot.shape[1] - 1)


def _knots(is_knot: Tensor, t: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the marked points, and the spline through them."""
    positions = _positions(is_knot)
    t, z = t.gather(1, positions), z.gather(1, positions)
    used = positions.diff() > 0
    secant = z.diff() / t.diff()
    secant = secant.where(used, secant.gather(1, used.sum(1, keepdim=True) - 1))
    before, after = torch.cat([secant[:, :1], secant], 1), torch.cat([secant, secant[:, -1:]], 1)
    return positions, torch.stack([t, z, 2 / (1 / before + 1 / after)], 1)
