"""Data frames and files: a thin layer that turns named, typed columns into the core's matrix, and back."""
