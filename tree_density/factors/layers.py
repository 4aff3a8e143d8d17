"""Linear maps and small networks, one for each node, evaluated together by batched products."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ..devices import exact_product
from ..randomness import generator
from .base import Given, Shape

WIDE, _RAMPS = 64, 8


class Linear(nn.Module):
    """For each node, a linear function of its continuous inputs plus an effect for each parent level.

    It starts at zero. With `fixed=True` its tensors are buffers, which training leaves alone.
    """

    weight: Tensor | None
    bias: Tensor
    effects: Tensor | None
    offsets: Tensor

    def __init__(self, nodes: int, inputs: int, outputs: int, levels: Tensor | None, fixed: bool = False):
        super().__init__()
        levels = torch.ones(nodes, 0, dtype=torch.long) if levels is None else levels
        self.register_buffer("offsets", (levels.cumsum(1) - levels)[:, :, None], persistent=False)
        for name, width in ("weight", inputs), ("bias", 1), ("effects", int(levels.sum(1).max())):
            tensor = torch.zeros(nodes, outputs, width) if width else None
            if fixed or tensor is None:
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, nn.Parameter(tensor))

    @classmethod
    def of(cls, shape: Shape, outputs: int, fixed: bool = False) -> "Linear":
        return cls(shape.nodes, shape.inputs, outputs, shape.parent_levels, fixed)

    def positions(self, codes: Tensor) -> Tensor:
        """Where the effect of each code is held."""
        return codes.long() + self.offsets

    def forward(self, inputs: Tensor, codes: Tensor | None = None) -> Tensor:
        """(nodes, inputs, rows) -> (nodes, outputs, rows)."""
        if self.weight is None:
            result = self.bias.expand(-1, -1, inputs.shape[2])
        elif self.weight.shape[1:] == (1, 1):
            result = torch.addcmul(self.bias, self.weight, inputs)
        else:
            result = _affine(self.bias, self.weight, inputs)
        if self.effects is None or codes is None:
            return result
        positions, (_, outputs, levels) = self.positions(codes), self.effects.shape
        if levels <= outputs * codes.shape[1]:  # then indicators are the smaller, and products are far faster
            indicators = result.new_zeros(len(codes), levels, codes.shape[2]).scatter_(1, positions, 1.0)
            return _affine(result, self.effects, indicators)
        effects = self.effects.gather(2, positions.flatten(1)[:, None].expand(-1, outputs, -1))
        return result + effects.unflatten(2, codes.shape[1:]).sum(2)

    @property
    def terms(self) -> list[Tensor]:
        return [tensor for tensor in (self.bias, self.weight, self.effects) if tensor is not None]

    def assign(self, coefficients: Tensor) -> None:
        """Set the (nodes, outputs, 1 + inputs + effects) bias, weights and effects."""
        blocks = coefficients.split([term.shape[2] for term in self.terms], 2)
        for term, block in zip(self.terms, blocks, strict=True):
            term.copy_(block)

    def keep(self, nodes: Tensor) -> None:
        """Set the function to zero wherever the mask `nodes` is false."""
        for term in self.terms:
            term.masked_fill_(~nodes[:, None, None], 0)

    def randomise(self, weight: float, bias: float) -> "Linear":
        for tensor, scale in (self.weight, weight), (self.effects, weight), (self.bias, bias):
            if tensor is not None:
                nn.init.normal_(tensor, std=scale, generator=generator(tensor.device))
        return self


class Network(nn.Module):
    """For each node, a perceptron with two hidden layers. It starts very near zero.

    In a wide model it also reads each input piecewise linearly, as ramps over equal shares of a standard normal.
    """

    def __init__(self, shape: Shape, outputs: int, hidden: int | None = None) -> None:
        super().__init__()
        hidden = hidden or shape.width
        fan_in = max(1, shape.inputs + shape.parent_levels.shape[1])
        # Steep first-layer units, with their bends spread over the data, learn sharp links quickly. Ramps do so too.
        gain, ramps = (0.5, _RAMPS * shape.inputs) if shape.width >= WIDE else (2, 0)
        self.first = Linear.of(shape, hidden).randomise(gain / fan_in**0.5, gain)
        self.ramps = Linear(shape.nodes, ramps, hidden, None).randomise(gain / ramps**0.5, 0) if ramps else None
        self.second = Linear(shape.nodes, hidden, hidden, None).randomise(0.7 / hidden**0.5, 0.1)
        self.last = Linear(shape.nodes, hidden, outputs, None).randomise(1e-4, 0)

    def forward(self, given: Given) -> Tensor:
        # Bounded inputs give bounded outputs, however far out a parent lies.
        hidden = self.first(soft_clamp(given.inputs, 5), given.codes)
        if self.ramps is not None:
            middles = torch.arange(1 - _RAMPS, _RAMPS, 2, dtype=hidden.dtype, device=hidden.device)[:, None]
            ranks = (given.inputs * 0.5**0.5).erf()[:, :, None] * _RAMPS
            hidden = hidden + self.ramps((ranks - middles).clamp_(-1, 1).flatten(1, 2))
        # In place, a chunk reuses memory that is in the cache, and takes no fresh pages.
        is_spare = not hidden.requires_grad and self.first.weight is not None
        hidden = self.second(silu(hidden, inplace=is_spare))
        return self.last(silu(hidden, inplace=not hidden.requires_grad))


def _affine(offset: Tensor, weight: Tensor, inputs: Tensor) -> Tensor:
    """A lone output may be the mean of a very sharp density, so it must not round as a hidden unit can."""
    return offset + exact_product(weight, inputs) if weight.shape[1] == 1 else torch.baddbmm(offset, weight, inputs)


def soft_clamp(values: Tensor, bound: float) -> Tensor:
    return bound * torch.tanh(values / bound)
