"""Discrete nodes with many discrete parents, or many components: parameters that grow with the sum of their levels."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import pad, silu, softplus

from ..inference.states import IMPOSSIBLE
from ..randomness import generator
from ..tensors import per_chunk, spans
from .base import Batch, Factor, Given, Shape
from .softmax import draw_category

HIDDEN = 6
LARGEST_SHIFT = 10.0
"""Of a logit by a component. It lets the normalisers of eight nodes be multiplied in float32."""


class Logistic(Factor):
    """The logit of each level but the first is linear in the parents' levels and the context, plus a small network.

    A mixture's component shifts it. In a forest, that shift depends on the parent's level as well.
    """

    slot: Tensor
    level: Tensor
    centre: Tensor
    padding: Tensor
    shifts: Tensor | None

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.is_mixed = shape.components > 1
        parents = shape.parent_levels[:, : shape.parent_levels.shape[1] - self.is_mixed]
        self.logits, self.is_binary = int(shape.levels.max()) - 1, bool((parents <= 2).all())
        self.is_tabular = parents.shape[1] <= 1 and not shape.inputs
        hidden, self.slots = 0 if self.is_tabular else HIDDEN, parents.shape[1]
        # Each level of a parent but its first has a column.
        ends = (parents - 1).clamp(min=int(self.is_binary)).cumsum(1)
        steps = torch.arange(int(ends.max()) if self.slots else 0).repeat(shape.nodes, 1)
        slot = torch.searchsorted(ends, steps, right=True).clamp(max=self.slots - 1)
        self.register_buffer("slot", slot[:, :, None], persistent=False)
        self.register_buffer("level", (steps + 1 - pad(ends, (1, 0)).gather(1, slot))[:, :, None], persistent=False)
        self.register_buffer("padding", torch.arange(1, self.logits + 1)[:, None] >= shape.levels[:, None, None], False)
        width = steps.shape[1] + shape.inputs
        self.cost = 2 * width + 3 * (self.logits + hidden)
        self.register_buffer("centre", torch.zeros(shape.nodes, width, 1))
        hidden_weights = 0.3 * torch.randn(shape.nodes, hidden, width, generator=generator(None))
        self.weight = nn.Parameter(torch.cat([torch.zeros(shape.nodes, self.logits, width), hidden_weights], 1))
        self.bias = nn.Parameter(torch.zeros(shape.nodes, self.logits + hidden, 1))
        self.mix = nn.Parameter(1e-3 * torch.randn(shape.nodes, self.logits, hidden, generator=generator(None)))
        rows = int(parents.max()) if self.is_tabular and self.slots else 1
        shifts = nn.Parameter(
            0.1 * torch.randn(shape.nodes, self.logits, rows, shape.components, generator=generator(None))
        )
        self.register_parameter("shifts", shifts if self.is_mixed else None)

    def features(self, given: Given) -> Tensor:
        """(nodes, width, rows): the indicators of the parents' levels, and the context."""
        codes = given.codes[:, : self.slots]
        if not self.is_binary:
            codes = (codes.take_along_dim(self.slot, 1) == self.level).to(codes.dtype)
        return torch.cat([codes, given.inputs], 1) if given.inputs.shape[1] else codes

    def shared_logits(self, given: Given) -> Tensor:
        """(nodes, logits, rows), before the component's shift."""
        bias = torch.baddbmm(self.bias, self.weight, self.centre, alpha=-1)
        logits, hidden = torch.baddbmm(bias, self.weight, self.features(given)).split(
            [self.logits, self.mix.shape[2]], 1
        )
        logits = logits if self.is_tabular else torch.baddbmm(logits, self.mix, silu(hidden))
        return logits if self.logits == 1 else logits.masked_fill(self.padding, IMPOSSIBLE)

    def shift_rows(self, given: Given) -> Tensor:
        """(nodes, 1, rows): which row of the shifts applies."""
        if self.is_tabular and self.slots:
            return given.codes[:, :1].long()
        return self.slot.new_zeros(len(self.slot), 1, given.codes.shape[2])

    def _logits(self, given: Given) -> Tensor:
        logits = self.shared_logits(given)
        if self.shifts is None:
            return logits
        places = self.shift_rows(given) * self.shifts.shape[3] + given.codes[:, -1:].long()
        return logits + self.shifts.flatten(2).take_along_dim(places, 2).clamp(-LARGEST_SHIFT, LARGEST_SHIFT)

    def forward(self, given: Given) -> Categorical:
        return Categorical(logits=pad(self._logits(given), (0, 0, 1, 0)).mT, validate_args=False)

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        return log_prob_of(value, self._logits(given))

    def sample(self, given: Given) -> Tensor:
        return draw_category(pad(self._logits(given), (0, 0, 1, 0)).log_softmax(1))[:, 0].to(given.inputs.dtype)

    def start(self, batch: Batch) -> None:
        self.centre.copy_(self.features(batch.given).mean(2, keepdim=True))
        counts = self.bias.new_full((len(self.bias), self.logits + 1), 0.5)
        counts.scatter_add_(1, batch.value.long(), torch.ones_like(batch.value))
        self.bias[:, : self.logits, 0] = (counts[:, 1:] / counts[:, :1]).log()

    def log_prob_by_component(self, value: Tensor, given: Given, components: int) -> Tensor:
        assert self.shifts is not None
        return self.crossed(value, given, self.shared_logits(given), self.shifts)

    def _shared_by_level(self, rows: int) -> Tensor:
        codes = torch.arange(rows).to(self.bias).expand(len(self.bias), 1, -1)
        return self.shared_logits(Given(codes[:, :0], codes))[..., None]

    def log_tables(self, shifts: Tensor) -> Tensor:
        """In a forest: (nodes, level, parent's level, components)."""
        logits = self._shared_by_level(shifts.shape[2]) + shifts.clamp(-LARGEST_SHIFT, LARGEST_SHIFT)
        total = log_normaliser(logits)
        return torch.cat([-total, (logits - total).clamp(min=-1e4)], 1)

    def set_tables(self, tables: Tensor) -> None:
        """Set the shifts so that `log_tables` gives these probabilities, as nearly as it can."""
        assert self.shifts is not None
        logits = tables[:, 1:].clamp(min=1e-30).log() - tables[:, :1].clamp(min=1e-30).log()
        self.shifts.copy_((logits - self._shared_by_level(tables.shape[2])).clamp(-LARGEST_SHIFT, LARGEST_SHIFT))

    def cells(self, value: Tensor, given: Given) -> Tensor:
        """In a forest: (cells of `log_tables`, rows) indicators."""
        assert self.shifts is not None
        levels, above = (
            _indicators(value[:, None], self.logits + 1),
            _indicators(self.shift_rows(given), self.shifts.shape[2]),
        )
        return (levels[:, :, None] & above[:, None]).flatten(0, 2).to(value.dtype)

    def crossed(self, value: Tensor, given: Given, logits: Tensor, shifts: Tensor) -> Tensor:
        """(components, rows) sums over the nodes, from the `shared_logits` and any `shifts`, by matrix products."""
        if self.is_tabular:
            return self.log_tables(shifts).flatten(0, 2).T @ self.cells(value, given)
        shifts, levels = shifts.clamp(-LARGEST_SHIFT, LARGEST_SHIFT), self.logits + 1
        is_level = _indicators(value[:, None], levels).to(value.dtype)
        # With p and q the softmaxes of the logits and of the shifts, a level's probability is p q / sum(p q).
        shifts = shifts[:, :, 0]
        p, q = (
            torch.cat([-log_odds, log_odds], 1).sigmoid() if levels == 2 else pad(log_odds, (0, 0, 1, 0)).softmax(1)
            for log_odds in (logits, shifts)
        )
        total = shifts.flatten(0, 1).T @ is_level[:, 1:].flatten(0, 1) + log_prob_of(value, logits).sum(0)
        return total - log_normaliser(shifts).sum(0).T - _log_overlaps(q, p)


def _indicators(codes: Tensor, levels: int) -> Tensor:
    return codes == torch.arange(levels, dtype=codes.dtype, device=codes.device)[:, None]


def log_normaliser(logits: Tensor) -> Tensor:
    """Along the second axis, with a logit of 0 for the first level."""
    return softplus(logits if logits.shape[1] == 1 else logits.logsumexp(1, keepdim=True))


def log_prob_of(value: Tensor, logits: Tensor) -> Tensor:
    """(nodes, rows), from (nodes, logits, rows)."""
    if logits.shape[1] == 1:
        return -softplus((1 - 2 * value) * logits[:, 0])
    return (pad(logits, (0, 0, 1, 0)).take_along_dim(value.long()[:, None], 1) - log_normaliser(logits))[:, 0]


def _log_overlaps(q: Tensor, p: Tensor) -> Tensor:
    """The sum over the nodes of log(q.T @ p), for (nodes, levels, components) and (nodes, levels, rows).

    Logarithms and memory are the cost. So the product of four binary nodes is taken as one of 16 levels,
    and two such products share a logarithm.
    """
    merges = 2 if p.shape[1] == 2 else int(p.shape[1] <= 4)
    spare = -len(p) % (2 << merges)
    q, p = pad(q, (0, 0, 0, 0, 0, spare), value=1.0), pad(p, (0, 0, 0, 0, 0, spare), value=1 / p.shape[1])
    for _ in range(merges):
        q, p = ((probs[::2, :, None] * probs[1::2, None]).flatten(1, 2) for probs in (q, p))
    totals = []
    for block in q.split(512, 2):
        total = p.new_zeros(block.shape[2], p.shape[2])
        for span in spans(len(p), 2 * per_chunk(total.numel(), p.device, 1 << 17)):
            first, second = (block[span].mT @ p[span]).chunk(2)
            total = total + (first * second).log().sum(0)
        totals.append(total)
    return torch.cat(totals)
