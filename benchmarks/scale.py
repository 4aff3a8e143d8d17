"""Data larger than memory, wide data, and a GPU. Each fit runs in a fresh process, and the data is generated."""

import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import torch

import tree_density as td

from .common import arguments, header, in_fresh_process, planted_codes, planted_values, row, timed


def long(options):
    """20,000,000 x 100, from a file: seconds, and the whole process's peak megabytes"""
    torch.manual_seed(0)
    header("source", "file, GB", "seconds", "peak")
    blocks = {"codes": planted_codes(250_000, 100).numpy(), "Gaussian": planted_values(250_000, 100)[0].numpy()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows"
        for kind, block in blocks.items():
            with path.open("wb") as file:
                for _ in range(80):
                    block.tofile(file)
            setup = f"import numpy; x = numpy.memmap({str(path)!r}, '{block.dtype}', 'r').reshape(-1, 100)"
            job = f"td.fit(x, factor='gaussian', device='{options.device}')"
            row(f"memory map of {kind}", path.stat().st_size / 1e9, *in_fresh_process(setup, job)[::2])
        path, table = (
            path.with_suffix(".parquet"),
            pa.Table.from_pandas(pd.DataFrame(blocks["codes"]).rename(columns=str)),
        )
        with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
            for _ in range(80):
                writer.write(table)
        job = f"main(['fit', {str(path)!r}, '-o', {folder + '/model'!r}, '--device', '{options.device}'])"
        row(
            "Parquet of codes, by the command",
            path.stat().st_size / 1e9,
            *in_fresh_process("from tree_density.cli import main", job)[::2],
        )


def wide(options):
    """a tree on 2,000 x 20,000: seconds, and the whole process's peak megabytes"""
    header("factors", "seconds", "peak")
    cases = {
        "tables": ("planted_codes(2000, 20_000)", ""),
        "tables, from a sparse matrix of 20,000 rows": (
            "__import__('scipy.sparse').sparse.random_array((20_000, 20_000), density=0.001, dtype='bool')",
            "",
        ),
        "Gaussians": ("planted_values(2000, 20_000)[0]", "factor='gaussian'"),
        "flows, 25 steps": ("planted_values(2000, 20_000)[0]", "training=td.Training(25, progress=False)"),
    }
    for name, (data, settings) in cases.items():
        setup = f"from benchmarks.common import *; x = {data}"
        row(name, *in_fresh_process(setup, f"td.fit(x, device='{options.device}', {settings})")[::2])


def gpu(options):
    """seconds on the device and on the CPU; the widest case on the device alone"""
    if options.device == "cpu":
        return print("This part needs --device cuda.")
    torch.manual_seed(0)
    header("job", options.device, "cpu")
    codes, values = planted_codes(20_000, 10_000), planted_values(100_000, 200, ("linear", "quadratic"))[0]
    steps = td.Training(max_steps=200, batch_size=1024, progress=False)
    large = codes.to(options.device).repeat(50, 1)
    row("binary tree, 1,000,000 x 10,000", timed(lambda: td.fit(large), 2)[1], "")
    jobs = {
        "binary tree, 20,000 x 10,000 from host memory": lambda device: td.fit(codes, device=device),
        "Gaussian tree, 100,000 x 200": lambda device: td.fit(values, factor="gaussian", device=device),
        "flows, 200 steps on 100,000 x 200": lambda device: td.fit(values, training=steps, device=device),
    }
    for name, job in jobs.items():
        row(name, timed(lambda: job(options.device), 2)[1], timed(lambda: job("cpu"))[1])
    return None


if __name__ == "__main__":
    arguments(__doc__, {"long": long, "wide": wide, "gpu": gpu}, data=False)
