"""Fixed, monotone maps that take a column to normal scores.

A marginal transform is Johnson's S_U curve, which handles skew and heavy tails with four numbers, followed by a
rational-quadratic spline (Gregory and Delbourgo, 1982), which gets knots only where the data demand.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

KNOTS = 48
_BULK_CELLS = 4096
_TAIL = 6.0  # past the data, scores grow linearly for about this far, and then logarithmically
_FARTHEST = 30.0  # in those units; beyond it a child of the value would overflow float32


class Curve(NamedTuple):
    """Marginal transforms with any leading axes. They act along the last axis of their argument."""

    johnson: Tensor
    """(..., 4): t = shift + gain * asinh((x - centre) / width), as (centre, width, shift, gain)."""
    spline: Tensor
    """(..., 3, knots): t, the score and the slope at each knot. Unused knots repeat the last."""

    def scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scores of `x`, and the logarithms of their derivatives."""
        ends = self.spline[..., 0, :: self.spline.shape[-1] - 1]
        low, high = self._from_johnson(ends).split(1, -1)
        inside = x.clamp(low, high)
        t, slope = self._to_johnson(inside)
        z, spline_slope = spline(self.spline, t)
        slope = slope * spline_slope
        excess = (x - inside) * slope / _TAIL
        tail, root = _asinh(excess)
        return z + _TAIL * tail, (slope / root).log()

    def values(self, z: Tensor) -> Tensor:
        """The inverse of `scores`."""
        inside = z.clamp(self.spline[..., 1, :1], self.spline[..., 1, -1:])
        t = _inverse_spline(self.spline, inside)
        x = self._from_johnson(t)
        end_slope = torch.where(z > inside, self.spline[..., 2, -1:], self.spline[..., 2, :1])
        return x + _TAIL * ((z - inside) / _TAIL).clamp(-_FARTHEST, _FARTHEST).sinh() / (
            end_slope * self._to_johnson(x)[1]
        )

    def with_end_slopes(self, least: float, most: float) -> "Curve":
        """The same knots, with a bounded slope at both ends, which sets how it goes on past the data."""
        t, z, slope = self.spline.unbind(-2)
        is_end = (t == t[..., :1]) | (t == t[..., -1:])
        return self._replace(spline=torch.stack([t, z, torch.where(is_end, slope.clamp(least, most), slope)], -2))

    def _to_johnson(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centre, width, shift, gain = self.johnson.split(1, -1)
        curved, root = _asinh((x - centre) / width)
        return torch.addcmul(shift, gain, curved), gain / width / root

    def _from_johnson(self, t: Tensor) -> Tensor:
        centre, width, shift, gain = self.johnson.split(1, -1)
        return centre + width * ((t - shift) / gain).sinh()


class MarginalTransform(nn.Module):
    """The buffers of a `Curve`, which starts as the identity (to within 1e-6 inside +-30)."""

    johnson: Tensor
    spline: Tensor

    def __init__(self, *size: int) -> None:
        super().__init__()
        curve = identity(torch.empty(size))
        self.register_buffer("johnson", curve.johnson)
        self.register_buffer("spline", curve.spline)

    @property
    def curve(self) -> Curve:
        return Curve(self.johnson, self.spline)

    def assign(self, curve: Curve) -> None:
        self.johnson.copy_(curve.johnson)
        self.spline.copy_(curve.spline)


def identity(like: Tensor) -> Curve:
    """One identity transform for each element of `like`."""
    knots = like.new_tensor([[-30.0, 0.0] + [30.0] * (KNOTS - 2)] * 2 + [[1.0] * KNOTS])
    johnson = like.new_tensor([0.0, 2.0**15, 0.0, 2.0**15])
    return Curve(johnson.repeat(*like.shape, 1), knots.repeat(*like.shape, 1, 1))


def choose(condition: Tensor, first: Curve, second: Curve) -> Curve:
    return Curve(
        torch.where(condition[..., None], first.johnson, second.johnson),
        torch.where(condition[..., None, None], first.spline, second.spline),
    )


def spline(knots: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The spline's value and slope at points within its knots."""
    t0, z0, width, secant, slope0, slope1 = _segments(knots, t, axis=0)
    along = (t - t0) / width
    rest = 1 - along
    both = along * rest
    denominator = torch.addcmul(secant, slope0 + slope1 - 2 * secant, both)
    rise = width * secant * along * torch.addcmul(secant * along, slope0, rest) / denominator
    blend = slope1 * along.square() + 2 * secant * both + slope0 * rest.square()
    return z0 + rise, (secant / denominator).square() * blend.abs()


def _inverse_spline(knots: Tensor, z: Tensor) -> Tensor:
    t0, z0, width, secant, slope0, slope1 = _segments(knots, z, axis=1)
    up = (z - z0) / (width * secant)
    down = 1 - up
    # The quadratic's discriminant as a sum of two terms that cannot be negative, and the form of its
    # root that does not cancel: the textbook versions give NaN in float32.
    lean = slope0 * down - slope1 * up
    root = (lean.square() + 4 * secant.square() * (up * down)).abs().sqrt()
    pull = 2 * secant * up
    rest = torch.where(lean >= 0, root + lean, 2 * pull * secant * down / (root + lean.abs()))
    return t0 + width * pull / (pull + rest)


def _segments(knots: Tensor, points: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The start, width, secant and end slopes of the segment that holds each point."""
    t, z, slope = knots.unbind(-2)
    width = t.diff()
    table = torch.stack([t[..., :-1], z[..., :-1], width, z.diff() / width, slope[..., :-1], slope[..., 1:]])
    edges = knots[..., axis, 1:].expand(*points.shape[:-1], -1).contiguous()
    table = table[(slice(None), *[None] * (points.ndim + 1 - table.ndim))].expand(6, *edges.shape)
    segment = _bisect(edges, points.detach().minimum(edges[..., -1:]).nan_to_num().contiguous())
    return table.gather(-1, segment.clamp_(max=edges.shape[-1] - 1).expand(6, *segment.shape)).unbind()


def _is_bulk(values: Tensor) -> bool:
    """Whether several vectorised operations beat one that a CPU does cell by cell."""
    return values.device.type == "cpu" and values.numel() > _BULK_CELLS


def _bisect(edges: Tensor, points: Tensor) -> Tensor:
    """`torch.searchsorted`, for points that do not pass the last edge."""
    if not _is_bulk(points):
        return torch.searchsorted(edges, points)
    depth = (edges.shape[-1] - 1).bit_length()
    edges = pad(edges, (0, (1 << depth) - edges.shape[-1]), value=math.inf)
    found = torch.zeros_like(points, dtype=torch.long)
    for level in reversed(range(depth)):
        middles = edges[..., (1 << level) - 1 :: 2 << level]
        found = torch.add(points > middles.gather(-1, found), found, alpha=2)
    return found


def _asinh(u: Tensor) -> tuple[Tensor, Tensor]:
    """asinh(u) and sqrt(1 + u^2), the reciprocal of its derivative."""
    root = torch.hypot(u, u.new_ones(()))
    if u.requires_grad or not _is_bulk(u):
        return u.asinh(), root
    return u.abs().addcmul(u, u / (1 + root)).log1p_().copysign(u), root
