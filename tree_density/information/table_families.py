"""The conditional information of discrete children, from contingency tables."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..schema import MAX_CELLS, Schema
from ..tensors import index, per_chunk, spans
from .counts import Indicators, x_log_x
from .families import Family, Scorer, as_arrays
from .ranks import rank

_SCREEN_ROWS = 2000
_PROBES = 3


class TableScorer(Scorer):
    """Plug-in information from whatever `tables` a subclass can make.

    Args:
        levels: Of each variable, then 1 for "no variable", then those of a label that is always given.
        seen: Likewise, counting only the levels that occur.
    """

    def __init__(self, levels: np.ndarray, seen: np.ndarray, charge: float, device: torch.device) -> None:
        self.levels, self.seen, self.charge, self.device = levels, seen, charge, device
        self.size = len(levels) - 2
        self.baseline = np.full(self.size, np.nan)

    def tables(self, members: np.ndarray, candidates: np.ndarray, shape: tuple[int, int, int]) -> Tensor:
        """(families, slots, candidate level, child level, joint parent level) probabilities.

        The last three axes are padded to `shape`. The child is the first of each row of `members`.
        """
        raise NotImplementedError

    def __call__(self, families: Sequence[Family], candidates: np.ndarray) -> np.ndarray:
        children, parents = as_arrays(families, self.size)
        if np.isnan(self.baseline[0]):
            nodes, none = np.arange(self.size), np.full((self.size, 1), self.size)
            self.baseline = self._entropies(nodes, none[:, :0], none)[:, 0]
        seen, levels = self.seen.astype(np.float64), self.levels.astype(np.float64)
        freedom = (seen[parents].prod(1)[:, None] * seen[candidates] - 1) * (seen[children, None] - 1) * seen[-1]
        cells = (levels[parents].prod(1) * levels[children] * levels[-1])[:, None] * levels[candidates]
        charge = np.where(cells <= MAX_CELLS, self.charge * freedom, np.inf)
        # A table that could not pay even if it left no doubt about the child is not worth making.
        is_worthwhile = charge <= self.baseline[children, None] + 1e-9
        is_worthwhile &= (candidates[:, :, None] != parents[:, None]).all(2)
        is_worthwhile |= (candidates == self.size) & (cells <= MAX_CELLS)
        information = np.zeros(candidates.shape)
        chosen = is_worthwhile.any(1)
        asked = np.where(is_worthwhile, candidates, self.size)[chosen]
        entropies = self._entropies(children[chosen], parents[chosen], asked)
        information[chosen] = self.baseline[children[chosen], None] - entropies
        return np.stack([information, np.where(is_worthwhile, charge, np.inf)])

    def _entropies(self, children: np.ndarray, parents: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """H(child | parents, label, candidate), in batches of tables of like size."""
        members = self.members(children, parents)
        shapes = np.column_stack(
            [self.levels[candidates].max(1, initial=1), self.levels[children], self.levels[members[:, 1:]].prod(1)]
        )
        bucket = np.ceil(np.log2(shapes.prod(1)) / 2).clip(min=4)
        result = np.empty(candidates.shape)
        for key in np.unique(bucket):
            (alike,) = np.nonzero(bucket == key)
            padded = int(shapes[alike].max(0).prod())
            cost = candidates.shape[1] * max(padded, min(int(min(self.count, 1 << 16)) // 4, 1 << 14))
            for span in spans(len(alike), per_chunk(cost, self.device, 1 << 20)):
                chosen = alike[span]
                tables = self.tables(members[chosen], candidates[chosen], tuple(shapes[chosen].max(0).tolist()))
                entropies = x_log_x(tables.sum(3)).sum((2, 3)) - x_log_x(tables).sum((2, 3, 4))
                result[chosen] = entropies.cpu().numpy()
        return result

    def members(self, children: np.ndarray, parents: np.ndarray) -> np.ndarray:
        label = np.full((len(children), int(self.levels[-1] > 1)), self.size + 1)
        return np.column_stack([children, parents, label])

    def strides(self, members: np.ndarray, joint_levels: int) -> np.ndarray:
        """The stride of each member's code in a (child level, joint parent level) table."""
        levels = self.levels[members[:, 1:]]
        return np.column_stack([np.full(len(members), joint_levels), levels.cumprod(1) // levels])


class CountScorer(TableScorer):
    """Counts the rows. A continuous parent counts as its quantile bin; `labels` are given to every family."""

    def __init__(self, rows: Rows, charge: float, labels: Tensor | None = None) -> None:
        schema, device, charge, rows = (
            rows.schema,
            rows.device,
            charge * rows.count / rows.resident_count,
            rows.resident,
        )
        bins = int(np.clip(rows.count ** (1 / 3) / 3, 2, 6))
        levels = np.array(
            [count or bins for count in schema.levels] + [1, 1 if labels is None else int(labels.max()) + 1]
        )
        self.codes = rows.values.new_zeros(
            len(levels), len(rows), dtype=torch.uint8 if levels.max() <= 256 else torch.int16
        )
        discrete = index(schema.discrete, device)
        for span in spans(len(rows), per_chunk(len(schema), device, least=256)):
            self.codes[discrete, span] = rows[span].columns(schema.discrete).to(self.codes.dtype).T
        for span in spans(len(schema.continuous), per_chunk(len(rows), device)):
            columns = schema.continuous[span]
            self.codes[columns] = (rank(rows.columns(columns).T.contiguous()).levels * bins).to(self.codes.dtype)
        if labels is not None:
            self.codes[-1] = labels
        self.weights, self.count = rows.weights, rows.count
        self.breadth = max(24, int(1.2e8 // (len(rows) * len(schema))))
        super().__init__(levels, levels.copy(), charge, device)
        nodes = np.arange(len(schema))[:, None]
        for span in spans(len(schema), per_chunk(min(len(rows), 1 << 16), device)):
            margins = self.tables(nodes[span], np.full_like(nodes[span], len(schema)), (1, int(levels[span].max()), 1))
            self.seen[span] = (margins > 0).flatten(1).sum(1).cpu().numpy()

    def tables(self, members: np.ndarray, candidates: np.ndarray, shape: tuple[int, int, int]) -> Tensor:
        (batch, slots), width, cells = candidates.shape, shape[0], shape[1] * shape[2]
        # Scattering is the slow step, so several small codes share one, and are separated afterwards.
        digits = 1
        while digits < slots and 1 < width ** (digits + 1) <= min(256, self.codes.shape[1] // (4 * cells)):
            digits += 1
        groups, span_width = -(-slots // digits), width**digits
        padded = np.pad(candidates, ((0, 0), (0, groups * digits - slots)), constant_values=self.size)
        readers = index(padded.reshape(batch * groups, digits).T, self.device)
        family, strides = index(members.T, self.device), index(self.strides(members, shape[2]).T, self.device)
        dtype = torch.float64 if self.weights is not None else torch.int32
        counts = self.codes.new_zeros(batch, groups, span_width * cells, dtype=dtype)
        for span in spans(self.codes.shape[1], 1 << 16):
            codes = self.codes[:, span]
            packed = codes.index_select(0, readers[0])
            for reader in readers[1:]:
                packed = codes.index_select(0, reader).add_(packed, alpha=width)
            cell = _cells(codes, family, strides)[:, None]
            position = packed.view(batch, groups, -1).int().mul_(cells).add_(cell).long()
            weights = counts.new_ones(()) if self.weights is None else self.weights[span]
            counts.scatter_add_(2, position, weights.expand(position.shape))
        tables = counts.view(batch * groups, span_width, cells).double()
        if digits > 1:
            code = torch.arange(span_width, device=self.device)
            digit = code // width ** torch.arange(digits - 1, -1, -1, device=self.device)[:, None] % width
            tables = (digit[:, None] == code[:width, None]).flatten(0, 1).double() @ tables
        return tables.view(batch, groups * digits, *shape)[:, :slots] * (1 / self.count)

    def screen(self, families: Sequence[Family], size: int) -> np.ndarray:
        """Correlate every variable with a few random functions of what the child's parents leave unexplained.

        That is one matrix product, and it sees parents that matter only in combination with the others.
        """
        generator = torch.Generator(self.device).manual_seed(len(families))
        stored = Rows(self.codes.T, Schema(()), torch.float32, self.weights)
        codes = stored.sample(_SCREEN_ROWS).values.T.contiguous()
        indicators = Indicators(self.levels[:size], self.device)
        features = indicators.encode(codes[:size].T, torch.float32)
        features = (features - features.mean(0)) / (features.std(0, correction=0) + 1e-3)
        members = self.members(*as_arrays(families, size))
        strengths = []
        for span in spans(len(members), per_chunk(_PROBES * codes.shape[1], self.device, 1 << 20)):
            chunk = members[span]
            rows = min(int(self.levels[chunk[:, 1:]].prod(1).max()), _SCREEN_ROWS)  # rarer joint levels may collide
            family, strides = index(chunk.T, self.device), index(self.strides(chunk, rows).T, self.device)
            parent = _cells(codes, family[1:], strides[1:]).long() % rows
            cell = codes[family[0]].long() * rows + parent
            effects = features.new_empty(len(chunk), _PROBES, int(self.levels[chunk[:, 0]].max()), rows)
            effects.normal_(generator=generator)
            effects[:, 0] = effects[:, 0, :, :1].clone()  # the first probe is the same whatever the parents
            counts = effects.new_zeros(effects[:, :1].shape)
            counts.flatten(1).scatter_add_(1, cell, effects.new_ones(()).expand(cell.shape))
            effects -= (effects * counts).sum(2, keepdim=True) / counts.sum(2, keepdim=True).clamp(min=1)
            effects /= (effects.square() * counts).sum((2, 3), keepdim=True).sqrt() + 1e-3
            probes = effects.flatten(2).gather(2, cell[:, None].expand(-1, _PROBES, -1))
            strengths.append(indicators.sum((probes @ features).square_().sum(1) - _PROBES, 1))
        return torch.cat(strengths).cpu().numpy()


def _cells(codes: Tensor, members: Tensor, strides: Tensor) -> Tensor:
    """(families, rows) sums of codes times strides, from (members, families) tensors."""
    total = codes.new_zeros(members.shape[1], codes.shape[1], dtype=torch.int32)
    for member, stride in zip(members, strides.int(), strict=True):
        total += codes.index_select(0, member).int().mul_(stride[:, None])
    return total
