"""Discrete distributions whose marginals on any few variables are known exactly."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..factors.table import Table
from ..inference.marginals import TableForest
from ..randomness import generator
from ..schema import Schema
from ..tensors import index, per_chunk, spans
from .discrete_forest import DiscreteForest
from .factorisation import Factorisation
from .support import RowSupport

MAX_JOINT = 1 << 22
"""The most cells for which a network's whole joint table is made."""


class TableForm:
    """The index d stands for no variable. Tables are flat, and a member's code moves by its stride."""

    schema: Schema
    device: torch.device

    def marginals(self, members: np.ndarray, strides: np.ndarray, cells: int) -> Tensor:
        """(families, cells) probabilities in float64, for the variables in each row of `members`."""
        raise NotImplementedError

    def family_tables(self, model: Factorisation) -> Iterator[tuple[Table, Tensor]]:
        """For each factor of a model of tables, this distribution's marginals in the shape of its logits."""
        for term, nodes, parents in zip(model.terms, model.layout.groups, model.layout.parents, strict=True):
            assert isinstance(term.factor, Table)
            _, rows, size = term.factor.logits.shape
            strides = np.column_stack([np.ones_like(nodes), size * term.factor.strides[:, :, 0].long().cpu().numpy()])
            tables = self.marginals(np.column_stack([nodes, parents]), strides, rows * size)
            yield term.factor, tables.view(-1, rows, size)

    def cross_entropy_to(self, model: Factorisation) -> Tensor:
        terms = [expected_surprise(tables, factor.exact_log_tables) for factor, tables in self.family_tables(model)]
        return torch.stack(terms).sum()


def expected_surprise(probabilities: Tensor, log_densities: Tensor, dim: int | None = None) -> Tensor:
    """-sum p log f, where 0 log 0 is 0, and so is its gradient."""
    return -(probabilities * log_densities.where((probabilities > 0) | log_densities.isfinite(), 0)).sum(dim)


class JointTable(dist.TorchDistribution, TableForm):
    """A tensor of joint probabilities, with one axis for each variable."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, table: Tensor) -> None:
        self.dtype = table.dtype if table.is_floating_point() else torch.get_default_dtype()
        self.dtype, self.device = torch.promote_types(self.dtype, torch.float32), table.device
        table = table.double()
        # A variable has at least two levels.
        padding = [side for count in reversed(table.shape) for side in (0, int(count == 1))]
        self.table = torch.nn.functional.pad(table / table.sum(), padding)
        self.schema = Schema.declared(table.ndim, dict(enumerate(self.table.shape)))
        super().__init__(event_shape=torch.Size([table.ndim]), validate_args=False)

    @classmethod
    def checked(cls, table: Tensor, name: str) -> "JointTable":
        if not table.ndim or not table.numel():
            raise ValueError(f"{name} needs an axis for each variable, but has shape {tuple(table.shape)}")
        if not (valid := table.isfinite() & (table >= 0)).all():
            cell = tuple((~valid).nonzero()[0].tolist())
            raise ValueError(f"probabilities must be finite and not negative, but {name}{list(cell)} is {table[cell]}")
        if abs((total := table.detach().double().sum().item()) - 1) > 1e-4:
            raise ValueError(f"{name} must sum to 1, but sums to {total:.6g}; for rows of data, use td.fit")
        return cls(table)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> RowSupport:
        return RowSupport(self.schema)

    @cached_property
    def _strides(self) -> Tensor:
        return index(self.table.numel() // self.schema.array.cumprod(), self.device)

    def rows(self, cells: Tensor) -> Tensor:
        """The codes of these cells of the flattened table."""
        return cells[..., None] // self._strides % index(self.schema.array, self.device)

    def chunks(self, cost: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Every possible row, with its probability."""
        flat = self.table.flatten()
        step = per_chunk(max(cost, self.table.ndim), self.device, 1 << 21)
        for span, probabilities in zip(spans(len(flat), step), flat.split(step), strict=True):
            yield self.rows(torch.arange(span.start, span.stop, device=self.device)), probabilities

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        cumulative = self.table.detach().flatten().cumsum(0)
        points = cumulative.new_empty(tuple(sample_shape)).uniform_(generator=generator(self.device)) * cumulative[-1]
        return self.rows(torch.searchsorted(cumulative[:-1], points, right=True)).to(self.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        probability = self.table.flatten()[(value.long() * self._strides).sum(-1)]
        return probability.where(probability > 0, 1).log().masked_fill(probability == 0, -math.inf)

    def entropy(self) -> Tensor:
        return expected_surprise(self.table, self.table.where(self.table > 0, 1).log())

    def marginals(self, members: np.ndarray, strides: np.ndarray, cells: int) -> Tensor:
        places = np.zeros((len(members), len(self.schema) + 1))
        np.add.at(places, (np.arange(len(members))[:, None], members), strides)
        weights = self.table.new_tensor(places[:, :-1])
        total = self.table.new_zeros(len(members), cells)
        for rows, probabilities in self.chunks(len(members)):
            total = total.scatter_add(1, (weights @ rows.T.double()).long(), probabilities.expand(len(members), -1))
        return total


class ForestForm(TableForm):
    """A model of tables with at most one parent a node, of any size."""

    def __init__(self, model: Factorisation) -> None:
        self.schema, self.device = model.layout.schema, model.loc.device
        terms = [term.select(torch.arange(len(term.nodes), device=self.device), torch.float64) for term in model.terms]
        self.potentials = DiscreteForest(replace(model, terms=terms, loc=model.loc.double()))
        is_level = self.potentials.codes < self.potentials.counts[:, None, None]
        self.forest = TableForest(*model.layout.forest, self.potentials.log_tables(None)[:, 0].exp() * is_level)

    def marginals(self, members: np.ndarray, strides: np.ndarray, cells: int) -> Tensor:
        levels = np.append(self.schema.array, 1)[members]
        sizes = levels.prod(1)
        family = np.repeat(np.arange(len(members)), sizes)
        rank = np.arange(len(family)) - (np.cumsum(sizes) - sizes)[family]
        codes = rank[:, None] // (levels.cumprod(1) // levels)[family] % levels[family]
        places = index(family * cells + (codes * strides[family]).sum(1), self.device)
        values = self._probabilities(members[family], codes)
        return values.new_zeros(len(members) * cells).index_add(0, places, values).view(-1, cells)

    def _probabilities(self, variables: np.ndarray, codes: np.ndarray) -> Tensor:
        """The probability that each row of `variables` takes its `codes`."""
        size, tables = len(self.schema), self.forest.tables
        # A lone node, or an edge of the forest, is read from the node marginals.
        padded = np.pad(variables, ((0, 0), (0, 1)), constant_values=size)
        first_two = np.argsort(padded == size, axis=1, kind="stable")[:, :2]
        a, b = np.take_along_axis(padded, first_two, 1).T
        i, j = np.take_along_axis(np.pad(codes, ((0, 0), (0, 1))), first_two, 1).T
        parent = np.append(self.forest.parent, size)
        a, b, i, j = np.where(parent[a] == b, (b, a, j, i), (a, b, i, j))
        is_node, is_edge = b == size, (parent[b] == a) & ((variables < size).sum(1) == 2)
        lone, edge, rest = (np.flatnonzero(mask) for mask in (is_node, is_edge, ~is_node & ~is_edge))
        nodes = self.forest.node_marginals()
        values = [nodes[a[lone], i[lone]], nodes[a[edge], i[edge]] * tables[b[edge], i[edge], j[edge]]]
        for span in spans(len(rest), per_chunk(tables[:, 0].numel(), self.device, 1 << 23)):
            observed, observed_codes = (index(array[rest[span]].T, self.device) for array in (variables, codes))
            evidence = tables.new_full((size + 1, observed_codes.shape[1]), math.nan).scatter_(
                0, observed, observed_codes.double()
            )
            values.append(self.potentials.given(evidence[:size], None).log_terms().view(size, -1).sum(0).exp())
        return torch.cat(values)[index(np.concatenate([lone, edge, rest]).argsort(), self.device)]


def holds_only_tables(model: Factorisation) -> bool:
    return model.layout.components == 1 and all(type(term.factor) is Table for term in model.terms)


def table_form(model: Factorisation) -> TableForm | None:
    """For a forest of tables, or any discrete model that is small enough to enumerate."""
    is_forest = holds_only_tables(model) and model.layout.structure.max_parents <= 1
    return ForestForm(model) if is_forest else joint_table(model)


def joint_table(model: Factorisation) -> JointTable | None:
    levels = model.layout.schema.levels
    has_context = model.layout.context_size or (model.layout.components > 1 and model.log_weights is None)
    if has_context or not 0 < math.prod(levels) <= MAX_JOINT:
        return None
    uniform = JointTable(model.loc.new_ones(levels))
    return JointTable(torch.cat([model.log_prob(rows, None) for rows, _ in uniform.chunks()]).exp().view(levels))
