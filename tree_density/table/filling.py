"""Putting values into the missing cells of a column, without changing its other cells."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Column, Number, is_numeric
from .frames import is_text


def with_fills(array: pa.Array, missing: np.ndarray, fills: pa.Array, column: Column) -> pa.Array:
    """In the type of `array`, if that can hold the `fills`."""
    if missing.all() and not is_text(array.type) and not (is_numeric(array.type) and is_numeric(fills.type)):
        return fills
    fills = fills.dictionary_decode() if pa.types.is_dictionary(fills.type) else fills
    if pa.types.is_dictionary(array.type):
        levels = pa.concat_arrays([array.dictionary, fills := fills.cast(array.type.value_type)]).unique()
        codes = pc.replace_with_mask(array.indices.cast(pa.int32()), pa.array(missing), pc.index_in(fills, levels))
        codes = codes.cast(array.type.index_type) if len(levels) == len(array.dictionary) else codes
        return pa.DictionaryArray.from_arrays(codes, levels, ordered=array.type.ordered)
    if is_text(array.type) and not is_text(fills.type):
        fills = _written_like(array, fills, column)
    try:
        fills = fills.cast(array.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        array = array.cast(fills.type)
    return pc.replace_with_mask(array, pa.array(missing), fills)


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
