"""Putting values into the missing cells of a column, without changing its other cells."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Column, Number, is_numeric
from .frames import is_text
from .text import has_mixed_offsets, without_escapes


def exactly_typed(text: pa.Array, typed: pa.Array, column: Column) -> pa.Array:
    """A CSV file's column as `typed`, unless only its `text` holds all that the cells say."""
    if is_text(typed.type) or (pa.types.is_timestamp(typed.type) and has_mixed_offsets(text)):
        return without_escapes(text)
    if pa.types.is_integer(typed.type) and pa.types.is_floating(column.template.type):
        with suppress(pa.ArrowInvalid):  # so that the parts of a file agree, though one has only whole numbers
            return typed.cast(pa.float64())
    return typed


def with_fills(array: pa.Array, missing: np.ndarray, fills: pa.Array, column: Column) -> pa.Array:
    """In the type of `array`, if that can hold the `fills`."""
    if missing.all() and not is_text(array.type) and not (is_numeric(array.type) and is_numeric(fills.type)):
        return fills
    fills = fills.dictionary_decode() if pa.types.is_dictionary(fills.type) else fills
    if pa.types.is_dictionary(array.type):
        levels = pa.concat_arrays([array.dictionary, fills := fills.cast(array.type.value_type)]).unique()
        codes = pc.replace_with_mask(array.indices.cast(pa.int32()), pa.array(missing), pc.index_in(fills, levels))
        with suppress(pa.ArrowInvalid):  # new levels may need wider codes
            codes = codes.cast(array.type.index_type)
        return pa.DictionaryArray.from_arrays(codes, levels, ordered=array.type.ordered)
    if is_text(array.type) and not is_text(fills.type):
        fills = _written_like(array, fills, column)
    try:
        fills = fills.cast(array.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        array = _widened(array, fills.type, column)
        fills = fills.cast(array.type)
    places = np.where(missing, len(array) + missing.cumsum() - 1, np.arange(len(array)))
    return pa.concat_arrays([array, fills]).take(places)


def _widened(array: pa.Array, kind: pa.DataType, column: Column) -> pa.Array:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        wider = array.cast(pa.float64() if pa.types.is_floating(kind) else kind)
        if wider.cast(array.type).equals(array):
            return wider
    raise ValueError(f'column "{column.name}" holds {array.type}, which cannot take the {kind} that the model gives')


def _written_like(array: pa.Array, fills: pa.Array, column: Column) -> pa.Array:
    if isinstance(column, Number) and column.date_format not in (None, "ISO8601"):
        return pa.array(fills.to_pandas().dt.strftime(column.date_format))
    if is_numeric(fills.type):
        has_commas = pc.any(pc.match_substring_regex(array, r",(\d{1,2}|\d{4,})$")).as_py()
        uses_commas = has_commas or (
            getattr(column, "decimal", None) == "," and not pc.any(pc.match_substring(array, ".")).as_py()
        )
        return pc.replace_substring(fills.cast(pa.string()), ".", "," if uses_commas else ".")
    return pa.array(fills.to_pandas().astype(str))
