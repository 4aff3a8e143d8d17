"""Dealing the nodes of a structure into factors of like kind and size."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..domain import Domain
from ..evaluation.factorisation import Term
from ..evaluation.layout import Layout
from ..factors.base import Factor, Shape
from ..factors.bounded import Bounded, Determined, Limits
from ..factors.flow import Flow
from ..factors.gaussian import LinearGaussian
from ..factors.logistic import Logistic
from ..factors.neural import NeuralGaussian
from ..factors.periodic import Periodic
from ..factors.recorded import Recorded
from ..factors.softmax import Softmax
from ..factors.table import Table
from ..schema import MAX_CELLS, Schema
from ..structure import Structure

FAMILIES: dict[str, type[Factor]] = {"flow": Flow, "neural": NeuralGaussian, "gaussian": LinearGaussian}


def continuous_family(factor: str | type[Factor]) -> type[Factor]:
    if isinstance(factor, type) and issubclass(factor, Factor):
        return factor
    if isinstance(factor, str) and factor in FAMILIES:
        return FAMILIES[factor]
    error = ValueError if isinstance(factor, str) else TypeError
    raise error(f'factor must be "flow", "neural", "gaussian" or a subclass of td.Factor, not {factor!r}')


class Group(nn.Module):
    """A factor, with the indices of its nodes and of their parents."""

    nodes: Tensor
    parents: Tensor

    def __init__(self, factor: Factor, nodes: np.ndarray, parents: np.ndarray, slots: int, is_mixed: bool) -> None:
        super().__init__()
        self.factor, self.slots, self.is_mixed = factor, slots, is_mixed
        self.register_buffer("nodes", torch.tensor(nodes), persistent=False)
        self.register_buffer("parents", torch.tensor(parents), persistent=False)
        for name, tensor in factor.tensors().items():
            if tensor.shape[:1] != (len(nodes),):
                raise ValueError(
                    f"{type(factor).__name__}.{name} has shape {tuple(tensor.shape)}, but the first axis of "
                    f"every parameter and buffer must run over the factor's {len(nodes)} nodes"
                )

    def term(self) -> Term:
        # A view holds on to today's tensors, which `torch.func.functional_call` swaps back on return.
        return Term(self.factor.view(), self.nodes, self.parents, self.slots, self.is_mixed)


def deal(
    structure: Structure,
    schema: Schema,
    context_size: int,
    family: type[Factor],
    components: int = 1,
    discrete_factor: str = "table",
    width: int = 32,
) -> tuple[Layout, list[Group]]:
    """Group the nodes so that there are few factors, and yet little padding in each."""
    size, levels, is_logistic = len(structure), schema.array.copy(), discrete_factor == "logistic"
    levels[schema.recorded] = 0  # factors read an ordered variable as a number
    child = np.repeat(np.arange(size), list(map(len, structure.parents)))
    parent = np.fromiter(itertools.chain.from_iterable(structure.parents), np.int64, len(child))
    is_code = levels[parent] > 0
    log_rows = np.bincount(child, np.log2(levels[parent].clip(min=1)), size) + np.log2(components)
    log_levels = np.log2(levels.clip(min=1))
    is_discrete = (levels > 0) & (np.bincount(child, ~is_code, size) == 0)  # and so are its parents
    is_table = is_discrete & (log_rows + log_levels <= np.log2(MAX_CELLS) + 1e-9)
    is_table &= not context_size and discrete_factor == "table"
    log_inputs = np.log2(np.bincount(child, levels[parent].clip(min=1), size).clip(min=1))

    # Sizes share a group if they round up to the same power of 8.
    log_sizes = np.stack([log_levels, np.where(is_table, np.maximum(log_rows, log_levels), log_inputs)])
    buckets = np.ceil(log_sizes / 3 - 1e-9).clip(min=1).astype(np.int64)
    kind = np.where(is_table, 0, np.where(levels > 0, np.where(is_discrete & is_logistic, 3, 1), 2))
    key = (kind * 100 + buckets[0]) * 100 + buckets[1]
    key[schema.recorded] += 10**5 * np.array([_kind(domain) for domain in schema.domains if domain], np.int64)
    key[list({rule.node for rule in schema.rules})] += 10**7
    key[list(schema.determined)] += 10**7
    for node in schema.periodic:
        key[node] += 10**8 * len(schema.domains[node].cycle.shares)  # type: ignore[union-attr]
    order = np.lexsort((structure.depths, key))
    groups = np.split(order, np.flatnonzero(np.diff(key[order])) + 1)

    modules, tables = [], []
    for nodes in groups:
        continuous, discrete = (_slots(nodes, child[mask], parent[mask], size) for mask in (~is_code, is_code))
        parent_levels = np.append(levels, 1)[discrete]
        if components > 1:
            parent_levels = np.column_stack([parent_levels, np.full(len(nodes), components)])
        shape = Shape(
            nodes=len(nodes),
            inputs=continuous.shape[1] + context_size,
            context_size=context_size,
            parent_levels=torch.tensor(parent_levels),
            levels=torch.tensor(levels[nodes]),
            components=components,
            width=width,
        )
        tables.append(np.hstack([continuous, discrete]))
        if schema.domains and schema.domains[nodes[0]]:
            factor: Factor = _recorded(shape, family, schema, nodes.tolist(), continuous.tolist())
        else:
            factor = (Table, Softmax, family, Logistic)[kind[nodes[0]]](shape)
        modules.append(Group(factor, nodes, tables[-1], continuous.shape[1], components > 1))
    return Layout(structure, schema, context_size, groups, tables, components), modules


def _recorded(
    shape: Shape, family: Callable[[Shape], Factor], schema: Schema, nodes: list[int], parents: list[list[int]]
) -> Recorded:
    """The factor of nodes that have domains. `parents` are their continuous ones, padded."""
    domains = [schema.domains[node] or Domain() for node in nodes]
    if nodes[0] in schema.periodic:
        cycles = [domain.cycle if domain else None for domain in (*schema.domains, None)]
        families = ((*slots, node) for node, slots in zip(nodes, parents, strict=True))
        family = partial(Periodic, family=family, cycles=[[cycles[node] for node in each] for each in families])
    if not any(rule.node == nodes[0] for rule in schema.rules):
        return Recorded(shape, family, domains)
    rules = [[rule for rule in schema.rules if rule.node == node] for node in nodes]
    for own, slots in zip(rules, parents, strict=True):
        if lacking := [arrow for rule in own for arrow in rule.arrows if arrow[0] not in slots]:
            raise ValueError(f"the structure lacks the arrow {lacking[0]}, which a rule needs")
    if nodes[0] in schema.determined:
        return Determined(shape, domains, Limits(rules, parents))
    return Bounded(shape, family, domains, Limits(rules, parents))


def _kind(domain: Domain) -> int:
    """From 1. Nodes share a `Recorded` factor if they agree in having a grid, and have about as many atoms."""
    return 1 + (domain.step is not None) + 2 * -(-len(domain.point_masses).bit_length() // 3)


def _slots(nodes: np.ndarray, child: np.ndarray, parent: np.ndarray, size: int) -> np.ndarray:
    """The parents of `nodes`, padded with `size`, from edges that are ordered by child."""
    first, count = child.searchsorted(nodes), np.bincount(child, minlength=size)[nodes]
    steps = np.arange(count.max())
    return np.append(parent, size)[np.where(steps < count[:, None], first[:, None] + steps, -1)]
