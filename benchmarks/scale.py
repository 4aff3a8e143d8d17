"""Data larger than memory, wide data, and a GPU. Each fit runs in a fresh process, and the data is generated."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import torch

import tree_density as td

from .common import added_megabytes, arguments, header, in_fresh_process, planted_codes, planted_values, row, timed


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


def rare_rows(count, size=10):
    """A chain whose links turn round wherever the parent is over 3.3 of its deviations, as 1 in 2,000 is."""
    columns = torch.randn(size, count)
    for child in range(1, size):
        parent = columns[child - 1]
        usual = 0.8 * parent + 0.6 * columns[child]
        columns[child] = torch.where(parent > 3.3, -2 + 0.05 * columns[child], usual)
    return columns.T.contiguous()


def streamed(options):
    """flows on 10,000,000 x 10 from a file: seconds, the whole process's peak megabytes, and held-out nats a row"""
    torch.manual_seed(0)
    header("rows", "seconds", "peak", "held out")
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/rows.npy", rare_rows(10_000_000).numpy())
        setup, test = f"import numpy; x = numpy.load('{folder}/rows.npy', mmap_mode='r')", rare_rows(2_000_000)
        for name, rows in {"as many as the sample": "numpy.array(x[: 1 << 20])", "all": "x"}.items():
            job = f"td.fit({rows}, device='{options.device}').save('{folder}/model')"
            costs = in_fresh_process(setup, job)[::2]
            row(name, *costs, f"{td.load(f'{folder}/model')().log_prob(test).double().mean():.4f}")


_RANK = """
import os, sys, time, numpy, torch, tree_density as td
torch.set_num_threads(1)
x, rank, size = numpy.load(sys.argv[1], mmap_mode="r"), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.distributed.init_process_group("gloo")
fit, began = td.fit, time.perf_counter()
fit(x[len(x) * rank // size : len(x) * (rank + 1) // size], distributed=True, {})
if rank == 0:
    print(time.perf_counter() - began)
"""


def processes(options):
    """seconds under torchrun, with one thread for each process"""
    torch.manual_seed(0)
    header("job", "one process", "two", "ratio")
    x = rare_rows(10_000_000)
    cases = {
        "flows, 10,000,000 x 10": (x, ""),
        "4 Gaussian trees, the same rows": (x, "factor='gaussian', components=4"),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (x, settings) in cases.items():
            np.save(f"{folder}/rows.npy", x.numpy())
            Path(folder, "rank.py").write_text(_RANK.format(settings))
            run = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            one, two = (
                float(
                    subprocess.check_output(
                        [*run, f"--nproc-per-node={size}", f"{folder}/rank.py", f"{folder}/rows.npy"]
                    )
                )
                for size in (1, 2)
            )
            row(name, one, two, one / two)


def memory(options):
    """what a call adds to the process's peak, as a multiple of its data"""
    header("call", "data, MB", "added, MB", "ratio")
    flows = "x = planted_values(250_000, 100)[0]; f = td.fit(x[:2000], training=td.Training(0))"
    cases = {
        "flow `log_prob`, gradients on": (flows, "f().log_prob(x)", 100),
        "with its backward pass": (flows, "f().log_prob(x).sum().backward()", 100),
        "counting three levels": ("x = planted_codes(10_000, 500, 3).repeat(100, 1)", "td.fit(x)", 500),
    }
    for name, (setup, job, size) in cases.items():
        added = added_megabytes(f"from benchmarks.common import *; {setup}", job)
        row(name, size, added, added / size)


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
    arguments(
        __doc__,
        {"long": long, "wide": wide, "streamed": streamed, "processes": processes, "memory": memory, "gpu": gpu},
        data=False,
    )
