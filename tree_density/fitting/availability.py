"""Fitting each node on the rows that show its family, where the other rows' cells are only stand-ins."""

import torch
from torch import Tensor

from ..evaluation.factorisation import Term
from ..factors.base import Batch, Given

_FEWEST_ROWS, _LEAST_SHARE = 20, 0.2


def needed_cells(term: Term, is_present: Tensor) -> Tensor:
    """(nodes, members): the variables that a row must show to count for each node.

    That is its whole family if enough rows show it, and otherwise the node alone. `is_present` is
    (variables + 1, rows), and true in its last row.
    """
    family = torch.cat([term.nodes[:, None], term.parents], 1)
    whole, own = usable_rows(family, is_present).sum(1), is_present[term.nodes].sum(1)
    is_enough = whole >= (_LEAST_SHARE * own).clamp(min=_FEWEST_ROWS)
    return torch.where(is_enough[:, None], family, family[:, :1])


def usable_rows(needed: Tensor, is_present: Tensor) -> Tensor:
    """(nodes, rows)."""
    return is_present[needed].all(1)


def start_on_usable_rows(term: Term, batch: Batch, usable: Tensor) -> None:
    """`Factor.start`, with each node's own rows. Nodes that have about as many share a call."""
    counts = usable.sum(1).clamp(min=1)
    rows = usable.byte().argsort(dim=1, descending=True, stable=True)
    bucket = (2 * counts.log2()).long()
    for number in bucket.unique():
        (places,) = (bucket == number).nonzero(as_tuple=True)
        size = int(counts[places].min())
        chosen = rows[places].gather(1, torch.arange(size, device=rows.device) * counts[places, None] // size)
        given = Given(*(part[places].take_along_dim(chosen[:, None], 2) for part in batch.given))
        factor = term.select(places).factor
        factor.start(Batch(batch.value[places].gather(1, chosen), given))
        for name, tensor in term.factor.tensors().items():
            tensor[places] = factor.tensors()[name]
