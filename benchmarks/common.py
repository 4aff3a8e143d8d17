"""Timing, printing and generated data for the benchmarks."""

import argparse
import math
import subprocess
import sys
import time
from pathlib import Path

import torch

import tree_density as td

QUIET = td.Training(progress=False)


def arguments(description, parts, data=True):
    """Parse the command line. `parts` maps names to functions of the options; the chosen ones are run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--device", default="cpu")
    if data:
        parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md for its layout")
        parser.add_argument("--only", nargs="+", help="names of data sets")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {', '.join(unknown)}")
    for name in options.parts or parts:
        print(f"\n## {name}: {parts[name].__doc__}\n")
        parts[name](options)


def files(options, folder, pattern):
    """(name, path) for each chosen data set."""
    found = [(path.name.split(".")[0], path) for path in sorted((options.data / folder).glob(pattern))]
    if not found:
        raise SystemExit(f"no {pattern} files in {options.data / folder}")
    return [(name, path) for name, path in found if not options.only or name in options.only]


def timed(function, repeats=1):
    """The result of `function`, and its best time in seconds."""
    time.sleep(0.15)  # lets the last library's worker threads stop spinning
    best = math.inf
    for _ in range(repeats):
        began = time.perf_counter()
        result = function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - began)
    return result, best


def cpu_timed(function):
    """The result of `function`, and its CPU seconds, which other work on the machine disturbs less."""
    began = time.process_time()
    return function(), time.process_time() - began


def row(*cells):
    """Print one line of a Markdown table."""
    texts = (f"{cell:.{2 if abs(cell) >= 1 else 4}f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def random_parents(size):
    """A random recursive tree: each node after the first hangs from an earlier one."""
    return [int(torch.randint(node, ())) if node else None for node in range(size)]


def planted_codes(rows, size, levels=2):
    """Each column copies its parent half of the time, and is otherwise uniform."""
    columns = torch.randint(levels, (size, rows), dtype=torch.uint8)
    for child, parent in enumerate(random_parents(size)):
        if parent is not None:
            columns[child] = torch.where(torch.rand(rows) < 0.5, columns[parent], columns[child])
    return columns.T.contiguous()


LINKS = {
    "linear": lambda parent, noise: 0.8 * parent + 0.6 * noise,
    "quadratic": lambda parent, noise: parent.clamp(-4, 4) ** 2 + 0.7 * noise,
    "periodic": lambda parent, noise: torch.sin(3 * parent) + 0.5 * noise,
    "variance": lambda parent, noise: (0.2 + parent.abs()) * noise,
}


def planted_values(rows, size, links=("linear",)):
    """Standardised continuous columns on a random tree, and its undirected edges."""
    columns, parents = torch.randn(size, rows), random_parents(size)
    for child, parent in enumerate(parents):
        if parent is not None:
            value = LINKS[links[child % len(links)]](columns[parent], columns[child])
            columns[child] = (value - value.mean()) / value.std()
    return columns.T.contiguous(), {frozenset(edge) for edge in enumerate(parents) if edge[1] is not None}


def in_fresh_process(setup, job):
    """The seconds that the statement `job` takes after `setup`, and the peak megabytes before and after it (Linux)."""
    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024"
    lines = ["import time, torch, tree_density as td", "td.fit", setup, f"before, began = {peak}, time.perf_counter()"]
    script = "\n".join([*lines, job, f"print(time.perf_counter() - began, before, {peak})"])
    seconds, before, after = subprocess.check_output([sys.executable, "-c", script]).split()
    return float(seconds), int(before), int(after)


def added_megabytes(setup, job):
    _, before, after = in_fresh_process(setup, job)
    return after - before
