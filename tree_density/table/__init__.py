"""Data frames and files: a thin layer that turns named, typed columns into the core's matrix, and back."""

from importlib.util import find_spec

if not (find_spec("pandas") and find_spec("pyarrow")):
    raise ImportError("tables need pandas and pyarrow: install tree-density with its `table` extra")
