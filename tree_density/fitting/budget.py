"""The defaults of gradient training. They follow from sizes alone, so that results repeat."""

from typing import NamedTuple

import torch

from ..data.rows import Rows
from ..data.supply import Supply
from ..evaluation.factorisation import Term
from .holdout import MAX_HELD_OUT
from .spec import Spec

_MOST_STEPS, _MOST_CELLS, _MOST_PRODUCTS = 5000, 200_000_000, 5e11  # unless reading every row once takes more
_MOST_PRODUCTS_IN_EM = 6e10  # with missing cells, since each round trains again
_LARGEST_BATCH, _LARGEST_BATCH_CELLS = 8192, 1 << 21
_BUSY_CELLS = 1 << 17  # a step of fewer takes a GPU no less time
_CHECKED_CELLS, _MOST_CHECKED_CELLS = 1 << 20, 1 << 22
_MANY_NODES = 256  # their steps are dear, so they get small batches and a high rate
_DRAFTS = 4  # take as many steps as one final model
_PROGRESS = 1e-3  # nats a row, with the usual number held out


class Budget(NamedTuple):
    """How long to train, and how finely to judge. More rows can support finer structure, so they get more of both."""

    batch_size: int
    """Over all processes."""
    steps: int
    rate: float
    held_out: int
    checked: int
    """How many of the held-out rows each check scores."""
    progress: float
    """The gain, in nats a row, that keeps a node's learning rate up."""

    @classmethod
    def of(cls, terms: list[Term], rows: Rows, supply: Supply, spec: Spec) -> "Budget":
        count, length = max(1, int(rows.resident_count)), len(rows) // rows.copies + supply.unseen
        nodes = sum(len(term.nodes) for term in terms)
        parameters = sum(each.numel() for term in terms for each in term.factor.parameters() if each.requires_grad)
        usual = 128 if count < 2000 or nodes > _MANY_NODES else 256 if count < 30_000 or spec.width > 32 else 512
        products = _MOST_PRODUCTS if rows.imputed is None else _MOST_PRODUCTS_IN_EM
        affordable = min(_MOST_CELLS / nodes, products / max(parameters, 1)) / usual
        # On very many rows each process keeps a whole batch, so that there are fewer exchanges of gradients.
        most = _MOST_STEPS // (supply.processes.size if length > usual * _MOST_STEPS else 1)
        batch_size = grown_batch(usual, length, nodes, rows.device, most)
        batch_size = min(count, spec.training.batch_size or batch_size)
        if (steps := spec.training.max_steps) is None:
            steps = int(max(min(most, 500 + count / 8, max(1000, affordable)), length / batch_size))
        steps = -(-steps // _DRAFTS) if spec.is_draft else steps
        held_out = max(MAX_HELD_OUT, min(length // 100, _MOST_CHECKED_CELLS // nodes))
        checked = min(2 * MAX_HELD_OUT, max(512, _CHECKED_CELLS // nodes)) if held_out == MAX_HELD_OUT else held_out
        rate = spec.training.learning_rate or (0.02 if nodes > _MANY_NODES else 0.01) * 32 / spec.width
        return cls(batch_size, steps, rate, held_out, checked, _PROGRESS * MAX_HELD_OUT / held_out)


def grown_batch(usual: int, length: int, width: int, device: torch.device, steps: int) -> int:
    """Large enough to read all `length` rows in `steps`, and to keep an accelerator busy."""
    busy = 0 if device.type == "cpu" else min(_BUSY_CELLS // width, length // 32)
    return max(usual, min(max(busy, -(-length // steps)), _LARGEST_BATCH, _LARGEST_BATCH_CELLS // width))
