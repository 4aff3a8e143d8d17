"""`Factor`: a whole family of conditionals in one module."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.special import log_ndtr

from ..randomness import foreign_draws, normal
from ..tensors import per_chunk

SMALLEST_SCALE = 1e-6
"""Of a standardised variable given its parents. It keeps constants and exact relations finite."""
NARROW, OPEN = 5e-3, 1e4
"""In noise: an interval whose probability is its width times a density, and a point that stands for infinity."""


@dataclass(frozen=True)
class Shape:
    """The sizes that a factor is built for. Nodes with fewer parents than the rest are padded."""

    nodes: int
    inputs: int
    """The slots for continuous parents, followed by the context."""
    context_size: int
    parent_levels: Tensor
    """(nodes, slots for discrete parents): each parent's number of levels, and 1 in an empty slot."""
    levels: Tensor
    """(nodes,): each node's own number of levels, and 0 if it is continuous."""
    components: int = 1
    """In a mixture, the component is one more discrete parent of every node, in the last slot."""
    width: int = 32
    """The hidden units that the rows can support, in each layer of a node's network."""


class Given(NamedTuple):
    """What the nodes of a factor are conditioned on. Empty slots hold zeros."""

    inputs: Tensor
    """(nodes, inputs, rows): the standardised continuous parents, then the standardised context."""
    codes: Tensor
    """(nodes, slots, rows): the codes of the discrete parents, as floats."""


class ScoredGiven(Given):
    """A `Given` that comes with its continuous parents' normal scores, found once for each variable."""

    scores: Tensor


class Batch(NamedTuple):
    """Training rows, as a factor sees them."""

    value: Tensor
    """(nodes, rows)."""
    given: Given
    weights: Tensor | None = None
    """(rows,) or (nodes, rows). Only closed-form fits see weights; other factors get rows drawn by weight."""


class Interval(NamedTuple):
    """(nodes, rows) intervals around some values. They keep their widths, however far below rounding those are."""

    value: Tensor
    below: Tensor
    above: Tensor
    is_open_below: Tensor
    is_open_above: Tensor
    """Where these are true, the interval goes on to infinity."""

    @property
    def edges(self) -> tuple[Tensor, Tensor]:
        return self.value - self.below, self.value + self.above


Statistic = Callable[[Batch, Tensor | None], tuple[Tensor, ...]]
"""Maps a batch and its covariance to new float64 tensors, each a sum over the batch's rows.

The covariance is None unless the batch holds the posterior means of missing Gaussian cells. Then it is
(nodes, slots + 1, slots + 1, rows), among each node's slots for continuous parents and last the node itself.
"""

Expectation = Callable[[Statistic], tuple[Tensor, ...]]
"""Sums a statistic over all batches and all processes. Each call is a pass over the same data."""


def weigh(values: Tensor, weights: Tensor | None) -> Tensor:
    """(nodes, rows) or (nodes, features, rows) values times the weights of a `Batch`."""
    if weights is None:
        return values
    return values * (weights if values.ndim == 2 else weights.unsqueeze(-2))


class Factor(nn.Module):
    """The conditional densities f(x_i | parents, context) of many nodes, as stacked tensors.

    A subclass defines `forward`. The first axis of each of its parameters and buffers must run over
    the nodes, which share nothing. That lets the library slice a factor to sample level by level,
    and stop each node's training on its own.
    """

    cost = 32
    """About how many floats one node needs for one row. It sets the size of chunks."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A user's own factor names no generator when it draws, yet must follow the seed of a call."""
        super().__init_subclass__(**options)
        if not cls.__module__.startswith(f"{__package__}."):
            for name in {"__init__", "start", "sample"} & vars(cls).keys():
                setattr(cls, name, foreign_draws()(vars(cls)[name]))

    def __init__(self, shape: Shape) -> None:
        super().__init__()

    def forward(self, given: Given) -> Distribution:
        """The distribution of the standardised values. Its batch shape broadcasts to (nodes, rows)."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(given)")

    @property
    def has_closed_form(self) -> bool:
        """Whether `maximise` fits this factor, in place of gradient steps."""
        return False

    def maximise(self, expect: Expectation, smoothing: float | None) -> None:
        """The M step, in place and without gradients. `smoothing` weighs the prior, and None chooses it."""
        raise NotImplementedError(f"{type(self).__name__} has no closed form")

    def start(self, batch: Batch) -> None:
        """Set the state in place from a sample of the training rows, before any gradient step."""

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        """The (nodes, rows) log-densities."""
        return self(given).log_prob(value)

    def prepare(self, value: Tensor, given: Given) -> tuple[Tensor, ...]:
        """The part of `log_prob` that uses no parameter, which training does once for many steps.

        Each tensor has the nodes on its first axis and the rows on its last.
        """
        return value, *given

    def prepared_log_prob(self, *prepared: Tensor) -> Tensor:
        """`log_prob`, from the result of `prepare`."""
        return self.log_prob(prepared[0], Given(*prepared[1:]))

    mass_parts = 7
    """How many tensors `prepare_mass` gives."""

    def prepare_mass(self, interval: Interval, given: Given) -> tuple[Tensor, ...]:
        """As `prepare`, for the probability of an interval."""
        return *interval, *given

    def prepared_log_mass(self, *prepared: Tensor) -> Tensor:
        """The (nodes, rows) log-probabilities of the intervals, from the distribution function."""
        interval, given = Interval(*prepared[:5]), Given(*prepared[5:])
        low, high = (self.to_noise(edge, given) for edge in interval.edges)
        is_narrow = (high - low < NARROW) & ~(interval.is_open_below | interval.is_open_above)
        low = low.masked_fill(interval.is_open_below | is_narrow, -OPEN)
        high = high.masked_fill(interval.is_open_above, OPEN)
        # Probabilities near 1 have no digits left, so the upper tail is reflected to the lower.
        bottom, top = log_ndtr(torch.minimum(low, -high)), log_ndtr(torch.minimum(high, -low))
        exact = top + (-(bottom - top).clamp(max=-1e-30).expm1()).log()
        middle = interval.value + (interval.above - interval.below) / 2
        return torch.where(is_narrow, self.log_prob(middle, given) + (interval.above + interval.below).log(), exact)

    def log_prob_by_component(self, value: Tensor, given: Given, components: int) -> Tensor:
        """(components, rows): the sum of `log_prob` over the nodes, with each code in turn in the last slot."""
        nodes, rows = value.shape
        labels = torch.arange(components, dtype=value.dtype, device=value.device)
        scores = []
        for chunk in labels.split(per_chunk(value.numel() * self.cost, value.device, 1 << 20)):
            inputs, codes = (tensor.repeat(1, 1, len(chunk)) for tensor in given)
            codes = torch.cat([codes[:, :-1], chunk.repeat_interleave(rows).expand(nodes, 1, -1)], 1)
            scores.append(self.log_prob(value.repeat(1, len(chunk)), Given(inputs, codes)).sum(0).view(-1, rows))
        return torch.cat(scores)

    def sample(self, given: Given) -> Tensor:
        """A (nodes, rows) draw, which need not be differentiable."""
        conditional = self(given).expand(given.inputs.shape[::2])
        if type(conditional) is torch.distributions.Normal:
            return conditional.loc.detach() + conditional.scale.detach() * normal(conditional.loc)
        with foreign_draws():
            return conditional.sample()

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        """Map standard normal noise to values: increasing in the noise, and differentiable."""
        conditional = self(given)
        if isinstance(conditional, torch.distributions.Normal):
            return conditional.loc + conditional.scale * noise
        return conditional.icdf(_inside(torch.special.ndtr(noise.double()))).to(noise.dtype)

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        """The inverse of `from_noise`."""
        conditional = self(given)
        if isinstance(conditional, torch.distributions.Normal):
            return (value - conditional.loc) / conditional.scale
        return torch.special.ndtri(_inside(conditional.cdf(value.double()))).to(value.dtype)

    def quantile(self, noise: Tensor, given: Given) -> Tensor:
        """`from_noise`, or for a distribution with no `icdf`, the inverse of `to_noise` by bisection."""
        with contextlib.suppress(NotImplementedError):
            return self.from_noise(noise, given)
        with torch.no_grad():
            position = torch.zeros_like(noise)
            for halving in range(48):  # on a scale that reaches any size
                position += (noise - self.to_noise(position.sinh(), given)).sign() * 16 / 2**halving
        root = position.sinh()
        miss = torch.special.ndtr(self.to_noise(root, given)) - torch.special.ndtr(noise)
        return root - (miss - miss.detach()) / self.log_prob(root, given).detach().exp().clamp(min=1e-30)

    def tensors(self) -> dict[str, Tensor]:
        """Every parameter and buffer, by name."""
        return _tensors(self, "")

    def view(self, tensors: Mapping[str, Tensor] | None = None) -> Self:
        """A cheap copy that shares this factor's tensors, except those named in `tensors`."""
        return _view(self, tensors or {}, "")

    def split(self, sizes: Sequence[int]) -> list[Self]:
        """Views of consecutive runs of nodes."""
        if len(sizes) == 1:
            return [self]
        # One split has one backward pass; a slice for each run would make it quadratic.
        pieces = {name: tensor.split(list(sizes)) for name, tensor in self.tensors().items()}
        return [self.view({name: split[i] for name, split in pieces.items()}) for i in range(len(sizes))]


_Module = TypeVar("_Module", bound=nn.Module)


def _tensors(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Several times as fast as `named_parameters` and `named_buffers`."""
    own = module._parameters | module._buffers
    found = {prefix + name: tensor for name, tensor in own.items() if tensor is not None}
    for name, child in module._modules.items():
        found |= {} if child is None else _tensors(child, f"{prefix}{name}.")
    return found


def _view(module: _Module, tensors: Mapping[str, Tensor], prefix: str) -> _Module:
    view = object.__new__(type(module))  # `copy.copy` is slower, and cannot be compiled
    view.__dict__.update(
        module.__dict__,
        _parameters={name: tensors.get(prefix + name, old) for name, old in module._parameters.items()},
        _buffers={name: tensors.get(prefix + name, old) for name, old in module._buffers.items()},
        _modules={
            name: None if child is None else _view(child, tensors, f"{prefix}{name}.")
            for name, child in module._modules.items()
        },
    )
    return view


def _inside(probability: Tensor) -> Tensor:
    margin = torch.finfo(probability.dtype).eps
    return probability.clamp(margin, 1 - margin)
