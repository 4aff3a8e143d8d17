"""Closed-form fits beside the bare matrix product that they need, and the memory that they add."""

import torch

import tree_density as td

from .common import added_megabytes, arguments, header, planted_codes, planted_values, row, timed


def make(kind, rows, size):
    torch.manual_seed(0)
    return planted_values(rows, size)[0] if kind == "Gaussian" else planted_codes(rows, size, kind)


def speed(options):
    """seconds for the whole fit, and for float32 `x.T @ x` on columns that are already encoded"""
    header("levels", "rows", "variables", "fit", "product", "ratio")
    sizes = [(2, 20_000, 1000), (2, 5000, 5000), (5, 10_000, 1000), (12, 5000, 1000)]
    for kind, rows, size in [*sizes, ("Gaussian", 20_000, 1000), ("Gaussian", 50_000, 2000), ("Gaussian", 5000, 5000)]:
        x = encoded = make(kind, rows, size).to(options.device)
        if kind != "Gaussian":  # the first level needs no column
            encoded = torch.nn.functional.one_hot(x.long(), kind)[:, :, 1:].flatten(1).float()
        fit = timed(lambda: td.fit(x, factor="gaussian"), 3)[1]
        product = timed(lambda: encoded.T @ encoded, 2)[1]
        row(kind, rows, size, fit, product, fit / product)


def memory(options):
    """megabytes that a fit adds to the peak of a fresh process (Linux)"""
    header("levels", "variables", "20,000 rows", "200,000 rows")
    for kind, size in (2, 1000), (2, 3000), (3, 1000), ("Gaussian", 1000):
        setup = f"from benchmarks.products import make; x = make({kind!r}, 1000, {size}).repeat({{}}, 1)"
        row(kind, size, *(added_megabytes(setup.format(times), "td.fit(x, factor='gaussian')") for times in (20, 200)))


if __name__ == "__main__":
    arguments(__doc__, {"memory": memory, "speed": speed}, data=False)
