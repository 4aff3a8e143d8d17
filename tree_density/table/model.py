"""`TableModel`: a density with the names and types of a table."""

import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from .. import io
from ..distributions.tree import TreeDistribution
from ..domain import Domain
from ..dot import to_dot
from ..models.density import TreeDensity
from ..queries.event import EmptyEvent
from ..queries.importance import Tolerance
from ..randomness import seeded
from ..tensors import whole_number
from . import showing
from .answers import Levels, of_number
from .codec import Codec
from .columns import Category, column_from
from .conditions import Conditions
from .filling import exactly_typed, with_fills
from .frames import Frame
from .kinds import listed
from .missingness import Missingness
from .reading import Reading
from .rules import Rules, Stated

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS_FOR_ONE_ROW = 1 << 18
"""The most importance draws for `given`, which is a single row."""


class TableNote(UserWarning):
    """Something that the table layer decided or estimated, and that the user should know."""


@dataclass(eq=False, repr=False)
class TableModel:
    """What `fit_table` returns. Its methods take a table or a path, and match columns by name."""

    density: TreeDensity
    """Its variables are `columns`, in order. A category's value is its level's position."""
    codec: Codec
    backend: str
    rows: int
    reading: Reading
    set_aside: dict[Hashable, str]
    """The columns that are not modelled, and why."""
    information: torch.Tensor
    missingness: Missingness | None = None
    """Which cells are missing, given the values. A file from an earlier version does not say."""
    stated_rules: list[Stated] = field(default_factory=list)
    tolerance: float = 0.02
    """What a Monte Carlo answer aims for, where no exact one exists. See `TreeDistribution.with_tolerance`."""
    error: float = field(default=0.0, init=False)
    """The Monte Carlo error of the last answer: 0 if it was exact, or by quadrature."""

    @property
    def columns(self) -> list[Hashable]:
        return list(self.codec.names)

    @property
    def kinds(self) -> dict[Hashable, str]:
        return {column.name: column.kind for column in self.codec.columns}

    @property
    def domains(self) -> dict[Hashable, Domain]:
        """Of each number, in its own units, and of each date or time, in seconds."""
        return {column.name: column.domain for column in self.codec.numbers.values()}

    @property
    def rules(self) -> list[str]:
        """Those that were declared, and then those that were found."""
        return [rule.text for rule in self.stated_rules]

    @cached_property
    def _ruling(self) -> Rules:
        return Rules(self.stated_rules, self.codec.columns)

    def _conditions(self, conditions: Any, is_event: bool = False, with_missing: bool = False) -> Conditions:
        sizes = (self.density.loc.abs() + self.density.scale).tolist()
        found = Conditions(conditions, self.codec, self.reading, sizes, is_event, with_missing)
        self._ruling.check(found.row[None], "given")
        return found

    def _given(self, f: TreeDistribution, given: Conditions) -> Any:
        """`f` under the conditions. The core's refusals are put in the table's terms."""
        if given.impossible:
            raise ValueError(f"given has probability zero: {given.impossible}")
        try:
            source: Any = f if given.row.isnan().all() else f.condition(given.row)
            return source if (event := given.event) is None else source.condition(event)
        except EmptyEvent as error:
            name = self.codec.names[error.variable]
            raise ValueError(f'given has probability zero: it leaves column "{name}" no possible value') from None
        except ValueError as error:
            if "probability zero" not in str(error):
                raise
            names = [self.codec.names[place] for place in given.missing]
            raise ValueError(f"given has probability zero: no row meets its conditions on {listed(names)}") from None

    @property
    def edges(self) -> list[tuple[Hashable, Hashable]]:
        """The `(parent, child)` names."""
        return [(self.codec.names[parent], self.codec.names[child]) for parent, child in self.density.structure.edges]

    def mutual_information(self) -> pd.DataFrame:
        """Of every pair of columns in the training rows, in nats."""
        return pd.DataFrame(self.information.double().numpy(), self.columns, self.columns)

    @contextmanager
    def _asking(self, seed: int | None, least_draws: int = 128) -> Iterator[TreeDistribution]:
        """The distribution, allowed to answer by Monte Carlo. A miss of the tolerance is reported afterwards."""
        reports = [self.density.loc.new_zeros(1)]
        stream = nullcontext() if seed is None else seeded(whole_number(seed, "seed"))
        with torch.no_grad(), stream:
            f = self.density().with_tolerance(self.tolerance)  # which checks it
            # An error falls with the root of the draws, so nearly every row meets the tolerance within this many.
            most = max(least_draws, round(min(self.tolerance**-2, _DRAWS_FOR_ONE_ROW)))
            f.tolerance = Tolerance(self.tolerance, most, lambda errors: reports.append(errors.flatten()))
            yield f
        errors = torch.cat(reports)
        self.error = worst = float(errors.max())  # another thread may overwrite the attribute
        if misses := int((errors > self.tolerance).sum()):
            note = f"{misses:,} of the Monte Carlo answers missed the tolerance of {self.tolerance:g}"
            warnings.warn(f"{note}; the worst error is {worst:.2g}", TableNote, stacklevel=4)

    @property
    def _log_unseen(self) -> float:
        """The log-probability of a level that training never saw: that of a hundredth of a row."""
        return math.log(0.01 / self.rows)

    def _frame(self, data: Any, reading: Reading | None) -> tuple[Frame, list[pa.Array]]:
        frame = Frame.of(data, reading or Reading(), every_row=True)
        reading = reading or self.reading
        if reading.missing is None:
            reading = replace(reading, missing=self.reading.missing)
        return frame, self.codec.typed(frame, reading)

    def score(self, data: Any, *, reading: Reading | None = None) -> np.ndarray:
        """The log-density of the cells that each row has. A level that training never saw counts as very rare."""
        _, arrays = self._frame(data, reading)
        values, log_jacobians, unknown = self.codec.encode(arrays)
        has_missing = values.sum(1).isnan().numpy()
        with self._asking(0) as f:
            scores = log_jacobians
            for rows in (~has_missing, has_missing) if has_missing.any() else (slice(None),):
                scores[rows] += f.log_prob(values[rows]).cpu().numpy()
        scores[self._ruling.breaks_declared(values)] = -math.inf
        return scores + unknown * self._log_unseen

    def surprise(self, data: Any, *, reading: Reading | None = None) -> Any:
        """A table like `data`: for each cell, -log P(a value at most as likely, given the rest of its row).

        It is missing where the cell is missing, or its column is not modelled.
        """
        frame, arrays = self._frame(data, reading)
        with self._asking(0) as f:
            cells = f.surprise(self.codec.encode(arrays).values).T.double().cpu().numpy()
        for place in self.codec.discrete:
            cells[place, self.codec.columns[place].encode(arrays[place]) < 0] = -self._log_unseen
        return frame.like(dict(zip(self.codec.name_in(frame), cells, strict=True)))

    def sample(
        self,
        n: int,
        given: Mapping[Hashable, Any] | None = None,
        seed: int | None = None,
        *,
        with_missing: bool = False,
    ) -> Any:
        """`n` new rows, which all meet `given`: for each of its columns a value, an inclusive slice, or a list.

        With `with_missing`, cells are missing as the data's are, and a cell may be given as None.
        """
        count, conditions = whole_number(n, "n"), self._conditions(given, with_missing=with_missing)
        cells = {place: cell for place, cell in conditions.cells.items() if not cell.null_count}
        with self._asking(seed, _DRAWS_FOR_ONE_ROW) as f:
            source = self._given(f, conditions)

            def draw(size: int) -> np.ndarray:
                return source.sample((size,)).T.cpu().numpy()

            draws, missing = self._with_missing(draw, count, conditions.missing) if with_missing else (draw(count), {})
        arrays = [
            cells[place].take(np.zeros(count, dtype=np.int32)) if place in cells else column.decode(draws[place])
            for place, column in enumerate(self.codec.columns)
        ]
        return self.codec.table(self.backend, arrays, missing)

    def _with_missing(
        self, draw: Callable[[int], np.ndarray], count: int, given: dict[int, bool]
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The draws, and the cells to blank in each column that can have any. `given` says which are given so."""
        if self.missingness is None:
            raise ValueError(
                "this model was saved by an earlier version, which did not record the cells that were missing; "
                "fit it again to sample with missing cells"
            )
        if (found := self.missingness.sample(draw, count, given)) is None:
            if absent := [self.codec.names[place] for place, is_missing in given.items() if is_missing]:
                raise ValueError(f"the data has next to no rows that lack {listed(absent)} and fit the rest of given")
            note = "the data has next to no rows in which all the given cells are present; these rows hold them anyway"
            warnings.warn(note, TableNote, stacklevel=3)
            found = (draws := draw(count)), self.missingness.pattern(draws, given)[0]
        return found[0], {place: found[1][place] for place in self.missingness.trees}

    def impute(
        self,
        data: Any,
        *,
        draws: int | None = None,
        seed: int | None = 0,
        reading: Reading | None = None,
        as_text: bool = False,
    ) -> Any:
        """`data` with its missing cells filled, and every other cell as it was.

        A missing cell gets its most probable level, or its mean at the column's precision. With `draws`, the
        result is a list of that many tables, each filled by one joint draw. With `as_text`, the cells of a CSV
        file stay text, as they were written.
        """
        frame, arrays = self._frame(data, reading)
        missing = np.stack([array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False) for array in arrays])
        rows, tables, names = missing.any(0), [], self.codec.name_in(frame)
        cells, converted = [*map(frame.array, names)], {}
        if frame.is_text and not as_text:
            cells = [*map(exactly_typed, cells, arrays, self.codec.columns)]
            converted = dict(zip(names, cells, strict=True))
        values = self.codec.encode(arrays).values[torch.from_numpy(rows)]
        self._ruling.check(values, "row {row}", np.flatnonzero(rows))
        for fills in self._fills(values, missing[:, rows], draws, seed):
            filled = {
                names[place]: with_fills(cells[place], missing[place], column_fills, self.codec.columns[place])
                for place, column_fills in fills.items()
            }
            tables.append(frame.replaced(converted | filled, dict(zip(names, missing, strict=True))))
        return tables[0] if draws is None else tables

    def _fills(
        self, values: torch.Tensor, missing: np.ndarray, draws: int | None, seed: int | None
    ) -> list[dict[int, pa.Array]]:
        """For each draw, the values for each column's missing cells."""
        with self._asking(seed) as f:
            query = f.condition(values).query.on_coarse_grids()
            if draws is None:
                tables = self._ruling.rounded(values, query.best_values()[0], self.density.structure.order)[None]
            else:
                tables = query.sample(whole_number(draws, "draws", least=1))
        columns = [(place, column) for place, column in enumerate(self.codec.columns) if missing[place].any()]
        return [
            {place: column.decode(table[missing[place], place]) for place, column in columns}
            for table in tables.cpu().numpy()
        ]

    def query(self, column: Hashable, given: Mapping[Hashable, Any] | None = None) -> dict[Any, Any]:
        """A category's probability of each level, or a number's `mean`, `std` and `quantiles`.

        Ratings and other ordered levels give both. `given` is as for `sample`.
        """
        place, conditions = self.codec.place(column), self._conditions(given)
        with self._asking(0, _DRAWS_FOR_ONE_ROW) as f:
            marginal, coded = self._given(f, conditions).marginal(place), self.codec.columns[place]
            if isinstance(coded, Category):
                return Levels(coded, marginal.probs.double().cpu().numpy())
            return of_number(self.codec.numbers[place], marginal, conditions.cells.get(place))

    def probability(self, event: Mapping[Hashable, Any], given: Mapping[Hashable, Any] | None = None) -> float:
        """That a row meets every condition of `event`, if it meets `given`. Both are as `given` is for `sample`."""
        asked, conditions = self._conditions(event, is_event=True), self._conditions(given)
        with self._asking(0, _DRAWS_FOR_ONE_ROW) as f:
            source = self._given(f, conditions)
            if asked.impossible or (bounds := asked.event) is None:
                return float(not asked.impossible)
            return float(source.log_prob_of(bounds).double().exp())

    def plot(self, kind: str = "structure", data: Any = None) -> "Figure":
        """A picture: `"structure"`, `"information"`, `"training"`, or `"samples"` beside `data`."""
        from .. import plot

        names = [*map(str, self.columns)]
        if kind == "structure":
            return plot.structure(self.density.structure, self.information, names)
        if kind == "information":
            return plot.information(self.information, names, self.density.structure)
        if kind == "training":
            return plot.training(self.density)
        if kind != "samples":
            raise ValueError(f'kind must be "structure", "information", "training" or "samples", not {kind!r}')
        if data is None:
            raise ValueError("a picture of samples needs the data to show beside them")
        drawn = self.sample(min(len((real := self._frame(data, None)[1])[0]), 2000), seed=0)
        shown, levels = showing.plottable(self.codec, real), showing.level_names(self.codec)
        beside = showing.plottable(self.codec, self._frame(drawn, None)[1])
        return plot.samples(shown, beside, names, levels, self.density.structure, self.information)

    def to_dot(self) -> str:
        """The structure in Graphviz's language."""
        return to_dot(self.density.structure, self.information, [*map(str, self.columns)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `td.load`. If the write fails, an earlier file at `path` stays as it was."""
        table = {
            "columns": [column.description() for column in self.codec.columns],
            "backend": self.backend,
            "rows": self.rows,
            "reading": asdict(self.reading),
            "set_aside": [[str(name), reason] for name, reason in self.set_aside.items()],
            "rules": self.stated_rules,
            "missingness": self.missingness and list(self.missingness.trees.items()),
        }
        tensors = {**self.density.state_dict(), "table.information": self.information}
        io.write(path, self.density.description() | {"table": table}, tensors)

    @classmethod
    def rebuild(cls, density: TreeDensity, table: dict[str, Any], information: torch.Tensor) -> "TableModel":
        codec = Codec([column_from(description) for description in table["columns"]])
        return cls(
            density,
            codec,
            table["backend"],
            table["rows"],
            Reading(**table["reading"]),
            dict(table["set_aside"]),
            information,
            None if table.get("missingness") is None else Missingness(dict(table["missingness"])),
            [Stated(*rule) for rule in table.get("rules", ())],
        )

    def _summary(self) -> showing.Summary:
        return showing.Summary(self.codec, self.density, self.information, self.set_aside, self.rows, self.stated_rules)

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()
