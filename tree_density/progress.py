"""Progress bars, shown only where someone is watching."""

import sys

from tqdm import tqdm

_DELAY = 2  # seconds: a shorter job needs no bar


def progress_bar(total: int | None, description: str, wanted: bool | None) -> tqdm:
    """If `wanted` is None, the bar shows only on a terminal or in a notebook, and only for a long job."""
    is_watched = sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))
    is_shown = is_watched if wanted is None else wanted
    return tqdm(
        total=total, desc=description, unit="step", leave=False, disable=not is_shown, delay=_DELAY * (not wanted)
    )
