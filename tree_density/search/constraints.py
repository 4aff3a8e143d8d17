"""Limits on the structures that a search may return."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..schema import Schema
from ..structure import Edge, Structure, as_edge
from ..tensors import whole_number


@dataclass(frozen=True)
class Constraints:
    """What a learned structure must obey. An arrow is a `(parent, child)` pair.

    Args:
        required: Arrows that it must have.
        forbidden: Arrows that it must not have. Forbid both directions to keep two variables apart.
        order: Every variable once. Arrows may run only from earlier to later.
        max_complexity: The most free parameters that it may have, as counted by `complexity`.
        allow: Called as `allow(structure, parent, child)` before an arrow is added to `structure`.
    """

    required: Iterable[Edge] = ()
    forbidden: Iterable[Edge] = ()
    order: Sequence[int] | None = None
    max_complexity: int | None = None
    allow: Callable[[Structure, int, int], bool] | None = None

    def __post_init__(self) -> None:
        for name in "required", "forbidden":
            arrows = getattr(self, name)
            object.__setattr__(self, name, tuple(dict.fromkeys(map(as_edge, () if arrows is None else arrows))))
        if both := set(self.required) & set(self.forbidden):
            raise ValueError(f"the arrow {min(both)} is both required and forbidden")
        if self.required:
            try:
                Structure.from_edges(self.required)
            except ValueError as error:
                raise ValueError(f"the required arrows contradict each other: {error}") from None
        if self.order is not None:
            object.__setattr__(self, "order", tuple(whole_number(node, "a node in order") for node in self.order))
            place = {node: i for i, node in enumerate(self.order)}
            if len(place) < len(self.order):
                raise ValueError(f"order must list every variable once, but repeats one: {self.order}")
            for parent, child in self.required:
                if place.get(parent, -1) > place.get(child, math.inf):
                    raise ValueError(f"the required arrow {parent, child} runs against the order")
        if self.max_complexity is not None:
            whole_number(self.max_complexity, "max_complexity")
        if not (self.allow is None or callable(self.allow)):
            raise TypeError(f"allow must be a function of (structure, parent, child), not {self.allow!r}")

    @property
    def is_local(self) -> bool:
        """Whether each arrow can be judged without looking at the others."""
        return self.allow is None and self.max_complexity is None

    def under_rules(self, schema: Schema) -> "Constraints":
        """With the arrows that the schema's rules need, and no others into a variable that they determine."""
        if not schema.rules:
            return self
        required = {*self.required, *schema.arrows}
        useless = {(parent, child) for child in schema.determined for parent in range(len(schema))} - required
        return replace(self, required=(*self.required, *schema.arrows), forbidden=(*self.forbidden, *sorted(useless)))

    def smallest(self, schema: Schema, max_parents: int) -> Structure:
        """The structure of the required arrows, once they are known to suit the data and the other limits."""
        size = len(schema)
        for arrow in *self.required, *self.forbidden:
            if max(arrow) >= size:
                raise ValueError(f"the arrow {arrow} in the constraints is out of range for {size} variables")
        if self.order is not None and sorted(self.order) != list(range(size)):
            raise ValueError(f"order must list each of the variables 0..{size - 1} once, not {self.order}")
        structure = Structure.from_edges(self.required, size)
        for child, parents in enumerate(chosen_part(structure, schema).parents):
            if len(parents) > max_parents:
                raise ValueError(f"node {child} has {len(parents)} required parents, but max_parents is {max_parents}")
        if self.max_complexity is not None and (least := complexity(structure, schema)) > self.max_complexity:
            raise ValueError(
                f"max_complexity is {self.max_complexity}, but the variables and required arrows alone "
                f"have {least} free parameters"
            )
        if self.allow is not None:
            arrows = list(self.required)
            for count, arrow in enumerate(arrows):
                if not self.allow(Structure.from_edges(arrows[:count], size), *arrow):
                    raise ValueError(f"the arrow {arrow} is required, but allow refuses it")
        return structure

    def permitted(self, size: int) -> np.ndarray:
        """[child, parent]: whether `forbidden` and `order` leave the arrow open."""
        if self.order is None:
            mask = ~np.eye(size, dtype=bool)
        else:
            place = np.argsort(self.order)
            mask = place[:, None] > place
        parents, children = np.array(self.forbidden, dtype=np.int64).reshape(-1, 2).T
        mask[children, parents] = False
        return mask


def chosen_part(structure: Structure, schema: Schema) -> Structure:
    """The arrows that count against `max_parents`: all but those of the rules."""
    return Structure.from_edges({*structure.edges} - {*schema.arrows}, len(structure)) if schema.arrows else structure


def complexity(structure: Structure, schema: Schema) -> int:
    """The free parameters of tables and linear Gaussians: 2n - 1 for a tree of n binary nodes."""
    return sum(family_complexity(schema, child, parents) for child, parents in enumerate(structure.parents))


def family_complexity(schema: Schema, child: int, parents: Iterable[int]) -> int:
    levels = [schema.levels[parent] for parent in parents]
    slopes, counts = levels.count(0), [count for count in levels if count]
    if schema.levels[child]:
        return (schema.levels[child] - 1) * (math.prod(counts) + slopes)
    return 2 + slopes + 2 * sum(count - 1 for count in counts)  # a mean and a scale, which each level shifts
