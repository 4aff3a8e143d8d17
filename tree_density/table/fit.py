"""From a table to a `TableModel`."""

import os
import tempfile
import warnings
from collections.abc import Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from ..domain import Domain
from ..fitting.fit import fit
from ..information.pairs import mutual_information
from ..search.constraints import Constraints
from ..tensors import whole_number
from .clocks import with_patterns
from .codec import Codec
from .columns import Category, Column, Number, as_floats
from .frames import Frame, is_text
from .kinds import Inference, listed
from .missingness import Missingness
from .model import TableModel, TableNote
from .reading import Reading
from .rule_search import search_rules
from .rules import Rules, Stated, declared, named
from .streaming import encoded_on_disk, is_large, sampled
from .text import Text

_INFORMATION_ROWS = 5000
_GRAPH_OPTIONS = "structure", "constraints"


def fit_table(
    data: Any,
    *,
    max_parents: int | Literal["auto"] = "auto",
    categorical: Iterable[Hashable] = (),
    numeric: Iterable[Hashable] = (),
    ignore: Iterable[Hashable] = (),
    domains: Domain | Mapping[Any, Domain] | None = None,
    rules: Iterable[str] = (),
    find_rules: bool = True,
    min_count: int = 1,
    reading: Reading | None = None,
    stream: bool | None = None,
    **options: Any,
) -> TableModel:
    """Infer the kind of each column, and fit a density to the rows as they are, missing cells included.

    Args:
        data: A pandas, Polars or Arrow table, or the path of a CSV or Parquet file.
        max_parents: The most parents a column may have. `"auto"` chooses by held-out rows, and 1 is a tree.
        categorical: Columns to treat as categories, whatever they hold.
        numeric: Columns to treat as numbers, even if they look like IDs or take few values.
        ignore: Columns to leave out.
        domains: In place of those inferred: a mapping from columns to domains, or one for every column of numbers.
        rules: Linear orders and identities that every row obeys, such as `"taken <= seats"`.
        find_rules: Whether to add the orders of two columns and the sums of three that the rows show. None are
            sought if the options set the graph: `structure`, `constraints` or `max_parents=0`.
        min_count: Text levels seen fewer times than this are pooled as "(other)", and the model never holds them.
        reading: What the reader cannot tell of a file.
        stream: Whether to read a file in parts, and keep its rows on disk. By default, if it is large.
        options: Those of `fit`, with names in place of indices in `structure`, and in `constraints` if it is a
            mapping. `weights` may name a column, and `validation` is a table.
    """
    if unfit := {"discrete", "context", "distributed"} & set(options):
        raise TypeError(f"fit_table takes no {unfit.pop()}=; that option is for td.fit")
    min_count, domains = whole_number(min_count, "min_count", least=1), {} if domains is None else domains
    reading, weight_name, weights = reading or Reading(), options.get("weights"), []
    is_streamed = is_large(data) if stream is None else stream and isinstance(data, str | os.PathLike)
    frame = sampled(Frame.parts(data, reading)) if is_streamed else Frame.of(data, reading)
    categorical, numeric, ignore = map(_names, (categorical, numeric, ignore))

    def note_weights(chunk: Frame) -> None:
        if isinstance(weight_name, str):
            weights.append(_weights(chunk, weight_name, reading))

    if isinstance(weight_name, str) and weight_name in frame.names:
        ignore.append(weight_name)
    stated = declared(rules, frame.names)
    found = Inference(frame, reading, categorical, numeric, ignore, domains, min_count, bool(is_streamed))
    is_graph_set = max_parents == 0 or any(options.get(key) is not None for key in _GRAPH_OPTIONS)
    if find_rules and not is_graph_set:
        stated += _found_rules(found)
    found = _with_ruled_numbers(found, stated)
    for note in found.notes:
        warnings.warn(note, TableNote, stacklevel=2)
    values = None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) if is_streamed else nullcontext() as folder:
        if folder is not None:
            values = encoded_on_disk(
                Frame.parts(data, reading), found.columns, reading, Path(folder) / "rows", note_weights
            )
        codec = Codec(found.columns)
        resident = codec.encode(codec.checked(found.arrays)).values
        if values is None:
            note_weights(frame)
        ruling = Rules(stated, found.columns)
        ruling.check(resident if values is None else values, "row {row}")
        ruling = ruling.confirmed(resident if values is None else values)
        ruling.make_room(resident.isnan().any(0).tolist())
        if weights:
            options["weights"] = np.concatenate(weights)
        if options.get("validation") is not None:
            held_out = codec.typed(Frame.of(options["validation"], reading), reading)
            options["validation"] = ruling.solved(codec.encode(codec.checked(held_out)).values)
            ruling.check(options["validation"], "row {row} of validation")
        options |= {"discrete": codec.discrete, "domains": codec.domains, "rules": ruling.in_core_units()}
        options["max_parents"] = max_parents
        density = fit(ruling.solved(resident) if values is None else values, **_with_places(options, codec))
        missingness = Missingness.fit(resident if values is None else values, codec, options.get("weights"))
    information = _information(resident, codec, None if is_streamed else options.get("weights"))
    # How a file is laid out belongs to that file. How its cells are spelled belongs to the data.
    spelling = Reading(date_format=reading.date_format, missing=reading.missing)
    rows = len(resident if values is None else values)
    return TableModel(
        density, codec, frame.backend, rows, spelling, found.set_aside, information, missingness, ruling.stated
    )


def _found_rules(found: Inference) -> list[Stated]:
    """None is about a column that the user made a category."""
    places = [place for place, column in enumerate(found.columns) if column.name not in found.categorical]
    texts = search_rules([found.columns[place] for place in places], [found.arrays[place] for place in places])
    return [Stated(text, is_found=True) for text in texts]


def _with_ruled_numbers(found: Inference, stated: list[Stated]) -> Inference:
    """Columns that rules name become numbers, though they take few values or look like IDs. Dates get their cycles."""
    names = named(stated) - {str(name) for name in (*found.categorical, *found.ignore)}
    # Levels that are words stay levels, so that `Rules` refuses them by the rule's name.
    names -= {str(column.name) for column in found.columns if isinstance(column, Number) or _has_words(column)}
    wanted = [name for name in found.frame.names if str(name) in names]
    if wanted:
        numeric = [*found.numeric, *wanted]
        found = replace(found, numeric=numeric, columns=[], arrays=[], set_aside={}, notes=[])
    ruling = Rules(stated, found.columns)
    for place in ruling.members():
        ruling.numbers[place].is_ruled = True

    def keeps_rules(columns: list[Column]) -> bool:
        """When clocks change, a sum of elapsed time fails on them, and an order may."""
        if any(columns[place] is not found.columns[place] for place in ruling.members(identities_only=True)):
            return False
        if all(rule.is_found for rule in stated):
            return True
        return not Rules(stated, columns).breaks_declared(Codec(columns).encode(found.arrays).values).any()

    found.columns = with_patterns(found.columns, found.arrays, found.frame, keeps_rules)
    return found


def _has_words(column: Column) -> bool:
    return isinstance(column, Category) and not any(map(str.isdigit, "".join(map(str, column.levels))))


def _names(names: Any) -> list[Hashable]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def _weights(frame: Frame, name: str, reading: Reading) -> np.ndarray:
    if name not in frame.names:
        raise ValueError(f'weights names "{name}", but the columns are {listed(frame.names)}')
    array = frame.array(name)
    return as_floats(name, Text(name, array, reading, frame.is_text).numbers(None) if is_text(array.type) else array)


def _with_places(options: dict[str, Any], codec: Codec) -> dict[str, Any]:
    def edges(pairs: Any) -> list[tuple[int, ...]]:
        return [tuple(map(codec.place, pair)) for pair in pairs]

    structure, constraints = options.get("structure"), options.get("constraints")
    if structure is not None and not hasattr(structure, "parents"):
        options["structure"] = edges(getattr(structure, "edges", structure))
    if isinstance(constraints, Mapping):
        placed: dict[str, Any] = {
            key: edges(constraints[key]) for key in ("required", "forbidden") if key in constraints
        }
        if "order" in constraints:
            placed["order"] = [*map(codec.place, constraints["order"])]
        options["constraints"] = Constraints(**{**constraints, **placed})
    return options


def _information(values: torch.Tensor, codec: Codec, weights: Any) -> torch.Tensor:
    """On at most about 5,000 rows, which include one that shows each column."""
    if len(values) <= _INFORMATION_ROWS or weights is not None:
        return mutual_information(values, discrete=codec.discrete, weights=weights)
    sample = values[np.random.default_rng(0).choice(len(values), _INFORMATION_ROWS, replace=False)]
    unseen = values[:, sample.isnan().all(0)].isnan().byte().argmin(0)
    return mutual_information(torch.cat([sample, values[unseen]]), discrete=codec.discrete)
