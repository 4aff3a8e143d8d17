r"""Variable elimination on discrete potentials, for many rows at once.

Each step replaces some potentials by :math:`\sum_{x_S} \prod_j \psi_j`, over the variables S that no other holds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import opt_einsum
import torch
from torch import Tensor

from .states import draw_states

Scope = tuple[int, ...]
"""Variables in increasing order."""


class Step(NamedTuple):
    """Add some earlier tables, and sum some variables out of the result."""

    operands: tuple[int, ...]
    scope: Scope
    kept: Scope


class Elimination:
    """A plan for log-potentials that have an axis for each variable of their scope, and then one for the rows."""

    def __init__(self, scopes: Sequence[Scope], levels: Mapping[int, int]) -> None:
        self.scopes, self.levels = list(scopes), levels
        formula = ",".join("".join(map(opt_einsum.get_symbol, scope)) for scope in scopes) + "->"
        shapes = [[levels[variable] for variable in scope] for scope in scopes]
        path, _ = opt_einsum.contract_path(formula, *shapes, shapes=True, optimize="greedy", use_blas=False)
        waiting, self.steps = list(range(len(scopes))), []
        uses = dict.fromkeys(levels, 0)
        for scope in scopes:
            uses.update((variable, uses[variable] + 1) for variable in scope)
        for places in path:
            operands = tuple(waiting.pop(place) for place in sorted(places, reverse=True))
            members = [variable for operand in operands for variable in self.scopes[operand]]
            uses.update((variable, uses[variable] - members.count(variable) + 1) for variable in set(members))
            scope = tuple(sorted(set(members)))
            self.steps.append(Step(operands, scope, tuple(variable for variable in scope if uses[variable] > 1)))
            waiting.append(len(self.scopes))
            self.scopes.append(self.steps[-1].kept)
        self.cells = sum(math.prod(levels[variable] for variable in step.scope) for step in self.steps)

    def _aligned(self, table: Tensor, scope: Scope, within: Scope) -> Tensor:
        return table.reshape(*(self.levels[variable] if variable in scope else 1 for variable in within), -1)

    def _forward(self, potentials: Sequence[Tensor], reduce: Callable[..., Tensor]) -> tuple[list[Tensor], Tensor]:
        """Each step's joint table, and the (rows,) total."""
        tables, joints = list(potentials), []
        for step in self.steps:
            first, *rest = (
                self._aligned(tables[operand], self.scopes[operand], step.scope) for operand in step.operands
            )
            joints.append(sum(rest, first))
            tables.append(reduce(joints[-1], axes) if (axes := _outside(step.scope, step.kept)) else joints[-1])
        return joints, tables[-1]

    def log_total(self, potentials: Sequence[Tensor]) -> Tensor:
        return self._forward(potentials, torch.logsumexp)[1]

    def marginals(self, potentials: Sequence[Tensor]) -> dict[int, Tensor]:
        """Each variable's (levels, rows) probabilities."""
        joints, total = self._forward(potentials, torch.logsumexp)
        beliefs = {len(self.scopes) - 1: torch.ones_like(total)}
        found: dict[int, Tensor] = {}
        for number, step in reversed(list(enumerate(self.steps, len(potentials)))):
            belief, joint = self._aligned(beliefs.pop(number), step.kept, step.scope), joints.pop()
            if axes := _outside(step.scope, step.kept):
                weights = (joint - joint.detach().amax(axes, keepdim=True)).exp()
                belief = weights * (belief / weights.sum(axes, keepdim=True))
            for operand in step.operands:
                if operand >= len(potentials):
                    beliefs[operand] = _summed(belief, step.scope, self.scopes[operand])
            found.update((step.scope[axis], _summed(belief, step.scope, (step.scope[axis],))) for axis in axes)
        return found

    def sample(self, potentials: Sequence[Tensor], count: int) -> dict[int, Tensor]:
        """Each variable's (rows, count) codes."""
        return self._trace(*self._forward(potentials, torch.logsumexp), count, lambda w: draw_states(w, 1)[..., 0])

    def mode(self, potentials: Sequence[Tensor]) -> dict[int, Tensor]:
        return self._trace(*self._forward(potentials, torch.amax), 1, lambda weights: weights.argmax(-1))

    def _trace(
        self, joints: list[Tensor], total: Tensor, count: int, choose: Callable[[Tensor], Tensor]
    ) -> dict[int, Tensor]:
        rows = torch.arange(len(total), device=total.device)[:, None].expand(-1, count)
        codes: dict[int, Tensor] = {}
        for step, joint in zip(reversed(self.steps), reversed(joints), strict=True):
            if axes := _outside(step.scope, step.kept):
                last = list(range(-len(axes), 0))
                weights = joint.expand(*joint.shape[:-1], len(total)).movedim(axes, last)
                chosen = choose(weights[(*(codes[variable] for variable in step.kept), rows)].flatten(2))
                for axis in reversed(axes):
                    codes[step.scope[axis]], chosen = chosen % joint.shape[axis], chosen // joint.shape[axis]
        return codes


def _outside(scope: Scope, kept: Scope) -> list[int]:
    return [axis for axis, variable in enumerate(scope) if variable not in kept]


def _summed(table: Tensor, scope: Scope, kept: Scope) -> Tensor:
    return table.sum(axes) if (axes := _outside(scope, kept)) else table
