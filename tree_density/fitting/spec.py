"""What to fit: the options of `fit` as one frozen value."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from ..data.rows import Rows
from ..factors.base import Factor
from ..factors.gaussian import LinearGaussian
from ..information.penalties import Penalty, charge_for
from ..models.density import TreeDensity, checked_components
from ..models.grouping import continuous_family
from ..schema import Schema
from ..search.constraints import Constraints
from ..structure import Structure
from ..tensors import whole_number


@dataclass(frozen=True)
class Training:
    """Limits and settings for gradient training. Those left as `None` are chosen from the data.

    Args:
        max_steps: The most gradient steps. With 0, the model is its closed-form start.
        max_seconds: Once this long has passed since the fit began, every loop stops with the best that it has.
        batch_size: Rows in each step.
        learning_rate: Adam's first learning rate. Each node lowers its own as it converges.
        progress: Whether to show a progress bar. By default it appears after two seconds, on a terminal
            or in a notebook.
    """

    max_steps: int | None = None
    max_seconds: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        for name, least in ("max_steps", 0), ("batch_size", 1):
            if getattr(self, name) is not None:
                whole_number(getattr(self, name), name, least)
        if not (self.max_seconds is None or (isinstance(self.max_seconds, Real) and self.max_seconds >= 0)):
            raise ValueError(f"max_seconds must be a number that is not negative, not {self.max_seconds!r}")
        rate = self.learning_rate
        if not (rate is None or (isinstance(rate, Real) and 0 < rate < math.inf)):
            raise ValueError(f"learning_rate must be a positive number, not {rate!r}")


@dataclass(frozen=True)
class Spec:
    """A candidate model, and how to fit it. The selector replaces each `"auto"` by a choice."""

    family: type[Factor]
    training: Training
    seed: int
    deadline: float
    """On the clock of `time.monotonic`."""
    max_parents: Any = 1
    components: Any = 1
    discrete_factor: Literal["auto", "table", "logistic", "neural"] = "table"
    width: int = 32
    structure: Structure | None = None
    constraints: Constraints | None = None
    penalty: Penalty = "auto"
    smoothing: float | None = None
    infers_order: bool = False
    """Whether columns of codes may be given an ordered factor."""
    schema: Schema | None = None
    """The model's, if it has ordered variables. In the rows' schema those are numbers."""
    source: Callable[[int], Rows] | None = None
    """Gives fresh rows to train on, in place of the stored ones."""
    present: TreeDensity | None = None
    """A model whose parameters are the start, so that every factor is trained by gradient."""
    uses_available_cases: bool = False
    """Whether each node sees only the rows that show its family."""
    is_draft: bool = False
    """Whether the model only serves the next E step, so that brief training will do."""
    is_pilot: bool = False
    """Whether to leave out the arrows that have no closed form: from a continuous parent to a discrete child."""

    @classmethod
    def checked(cls, factor: str | type[Factor], training: Training | None, seed: int, **options: Any) -> "Spec":
        """From a user's options, before any work is done on the data. The clock starts here."""
        if not isinstance(training, Training | None):
            raise TypeError(f"training must be a td.Training, not {training!r}")
        training = training or Training()
        deadline = time.monotonic() + (math.inf if training.max_seconds is None else training.max_seconds)
        spec = cls(continuous_family(factor), training, whole_number(seed, "seed"), deadline, **options)
        for name, value in ("max_parents", spec.max_parents), ("components", spec.components):
            if not isinstance(value, str):
                checked_components(value) if name == "components" else whole_number(value, name)
            elif value != "auto":
                raise ValueError(f'{name} must be a whole number or "auto", not {value!r}')
        if spec.discrete_factor not in ("auto", "table", "logistic", "neural"):
            raise ValueError(
                f'discrete_factor must be "auto", "table", "logistic" or "neural", not {spec.discrete_factor!r}'
            )
        if not (spec.smoothing is None or (isinstance(spec.smoothing, Real) and 0 <= spec.smoothing < math.inf)):
            raise ValueError(f"smoothing must be a number that is not negative, not {spec.smoothing!r}")
        if not isinstance(spec.constraints, Constraints | None):
            raise TypeError(f"constraints must be a td.Constraints, not {spec.constraints!r}")
        if spec.structure is not None and spec.constraints is not None:
            raise ValueError("a given structure is used as it is, so pass structure or constraints, not both")
        charge_for(spec.penalty, 1)
        return spec

    @property
    def untrained(self) -> "Spec":
        """For the closed-form starts alone."""
        return replace(self, training=replace(self.training, max_steps=0))

    @property
    def on_available_cases(self) -> "Spec":
        # Without smoothing, a table could rule out for ever what only the incomplete rows show.
        return replace(self, uses_available_cases=True, smoothing=self.smoothing or None)

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self.deadline

    def is_all_logistic(self, rows: Rows) -> bool:
        """Whether every factor is logistic. Then they train together, and their mixture is a continuous one."""
        return self.discrete_factor == "logistic" and not len(rows.schema.continuous) and self.present is None

    def is_flexible(self, rows: Rows) -> bool:
        """Whether some numbers have factors that need not be linear."""
        return len(rows.schema.continuous) > 0 and self.family is not LinearGaussian

    def has_labels(self, rows: Rows) -> bool:
        """Whether the E step assigns components. A continuous mixture sums over its own within the M step."""
        return self.components != 1 and not self.is_all_logistic(rows)

    def fewest_parents(self, rows: Rows) -> int:
        """The least limit that is worth trying: a tree, unless the constraints require more."""
        size = len(rows.schema)
        return 1 if self.constraints is None else max(1, self.constraints.smallest(rows.schema, size).max_parents)
