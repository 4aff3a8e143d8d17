"""Queries about incomplete rows, beside pgmpy, pyAgrum and deeprob-kit; and fitting to them."""

import logging
import time

import numpy as np
import torch

import tree_density as td
from tree_density.queries.errors import Tolerance
from tree_density.queries.query import Query
from tree_density.table.frames import Frame

from .common import QUIET, arguments, files, header, planted_codes, planted_values, row, timed

ROWS, CHECKED_ROWS = 10_000, 250


def with_missing(x, share=0.3):
    return x.float().masked_fill(torch.rand(x.shape, device=x.device) < share, torch.nan)


def tables_of(model):
    """(node, parents, probabilities with an axis for each parent and then the node)."""
    levels, terms = model.layout.schema.levels, model.factorisation().node_terms()
    for node, parents in enumerate(model.structure.parents):
        shape = [levels[member] for member in (*parents, node)]
        table = terms[node].factor.exact_log_tables[0].exp()[: int(np.prod(shape[:-1])), : shape[-1]]
        yield node, parents, table.reshape(shape).detach().cpu().numpy()


def agrum_marginals(model):
    import pyagrum as gum

    network = gum.BayesNet()
    for node, count in model.discrete.items():
        network.add(gum.LabelizedVariable(str(node), "", count))
    for node, parents, table in tables_of(model):
        for parent in reversed(parents):
            network.addArc(parent, node)
        network.cpt(node).fillWith(table.ravel().tolist())
    engine = gum.LazyPropagation(network)

    def marginals(cells):
        engine.setEvidence({node: int(cell) for node, cell in enumerate(cells) if cell == cell})
        engine.makeInference()
        return [engine.posterior(node).toarray()[0] for node in np.flatnonzero(np.isnan(cells)).tolist()]

    return marginals


def pgmpy_marginals(model):
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.inference import VariableElimination
    from pgmpy.models import DiscreteBayesianNetwork

    logging.getLogger("pgmpy").setLevel(logging.ERROR)
    network = DiscreteBayesianNetwork()
    network.add_nodes_from(map(str, model.discrete))
    network.add_edges_from((str(parent), str(child)) for parent, child in model.structure.edges)
    for node, parents, table in tables_of(model):
        values, given = table.reshape(-1, table.shape[-1]).T, [*map(str, parents)] or None
        network.add_cpds(TabularCPD(str(node), len(values), values, given, table.shape[:-1] or None))
    engine = VariableElimination(network)

    def marginals(cells):
        evidence = {str(node): int(cell) for node, cell in enumerate(cells) if cell == cell}
        missing = map(str, np.flatnonzero(np.isnan(cells)))
        return [engine.query([node], evidence, show_progress=False).values[0] for node in missing]

    return marginals


def marginals(options):
    """microseconds a row for every missing cell's posterior, with 30% missing; and the largest difference"""
    torch.manual_seed(0)
    header("variables", "levels", "max_parents", "ours", "pyAgrum", "ratio", "pgmpy", "ratio", "difference")
    for size, levels, parents in (16, 2, 1), (100, 2, 1), (100, 5, 1), (30, 3, 2):
        codes = planted_codes(ROWS, size, levels).to(options.device)
        structure = None if parents == 1 else [(a, b) for b in range(size) for a in range(max(0, b - 2), b)]
        model, x = td.fit(codes, structure=structure), with_missing(codes)

        def ask():
            conditional = model().condition(x)
            return [conditional.marginal(node).probs for node in range(size)]

        found, ours = timed(ask, 3)
        first = torch.stack(found, 1)[:, :, 0].detach().cpu().numpy()
        cells, difference, x = [size, levels, parents, 1e6 * ours / ROWS], 0, x.cpu().numpy()
        for make, count in (agrum_marginals, 300), (pgmpy_marginals, 5):
            peer = make(model)
            answers, seconds = timed(lambda: np.concatenate([peer(cells) for cells in x[:count]]))
            difference = max(difference, abs(answers - first[:count][np.isnan(x[:count])]).max())
            cells += [1e6 * seconds / count, round(seconds / count / ours * ROWS)]
        row(*cells, f"{difference:.0e}")


def scores(options):
    """milliseconds to score 10,000 rows with 30% of cells missing"""
    from .binary import deeprob_fit

    torch.manual_seed(0)
    header("variables", "ours", "deeprob-kit", "ratio")
    for size in 16, 100, 1000:
        codes = planted_codes(ROWS, size)
        model, peer, x = td.fit(codes.to(options.device)), deeprob_fit(codes.float().numpy()), with_missing(codes)
        with torch.no_grad():
            ours = timed(lambda: model().log_prob(x), 5)[1]
        peer_seconds = timed(lambda: peer.log_likelihood(x.numpy()), 3)[1]
        row(size, 1000 * ours, 1000 * peer_seconds, peer_seconds / ours)


@torch.no_grad()
def growth(options):
    """seconds on chains with 30% of cells missing"""
    header("factors", "variables", "rows", "log_prob", "mean", "sample")
    kinds = {"tables": {"factor": "gaussian"}, "gaussian": {"factor": "gaussian"}, "flow": {}}
    for kind, settings in kinds.items():
        sizes = [(100, 1000), (100, 10_000), (1000, 10_000), (10_000, 1000)]
        for size, count in [(10, 1000), (10, 10_000), (100, 1000)] if kind == "flow" else sizes:
            edges, discrete = [(node, node + 1) for node in range(size - 1)], range(size * (kind == "tables"))
            f = td.TreeDensity(edges, discrete=discrete, **settings).to(options.device)()
            x = with_missing(f.sample((count,)))
            jobs = lambda: f.log_prob(x), lambda: f.condition(x).mean, lambda: f.condition(x).sample()
            row(kind, size, count, *(timed(job)[1] for job in jobs))


def fitting(options):
    """held-out gain over independence, fitted on 10,000 rows: complete, and with 30% of cells missing"""
    torch.manual_seed(0)
    cases = {
        "planted, 2 levels": (planted_codes(20_000, 100), "flow"),
        "planted, 5 levels": (planted_codes(20_000, 100, 5), "flow"),
        "planted, Gaussian": (planted_values(20_000, 100)[0], "gaussian"),
        "planted, flows": (planted_values(20_000, 10, ("quadratic", "periodic", "variance"))[0], "flow"),
    }
    for name, path in files(options, "binary", "*.npz"):
        if name in ("nltcs", "plants", "baudio", "accidents", "pumsb_star"):
            cases[name] = torch.tensor(np.concatenate([np.load(path)["train"][:ROWS], np.load(path)["test"]])), "flow"
    header("data", "complete", "incomplete", "loss, %", "seconds", "incomplete")
    for name, (x, factor) in cases.items():
        train, test = x.to(options.device).tensor_split([ROWS])
        incomplete, settings = with_missing(train), {"factor": factor, "training": QUIET}
        base = td.fit(train, structure=[], **settings)().log_prob(test).mean().item()
        fits = [timed(lambda: td.fit(rows, **settings)) for rows in (train, incomplete)]
        full, ours = (model().log_prob(test).mean().item() - base for model, _ in fits)
        row(name, full, ours, 100 * (1 - ours / full), fits[0][1], fits[1][1])


def scores_and_errors(model, x, error, most):
    """Each row's score, the error stated for it, and the CPU seconds."""
    stated, began = [], time.process_time()
    query = Query(model.factorisation(), x, None, Tolerance(error, most, stated.append))
    found = torch.cat([query.engine.log_evidence(block) for block in query.blocks()])
    return found, torch.cat(stated) if stated else torch.zeros_like(found), time.process_time() - began


@torch.no_grad()
def errors(options):
    """scores of real tables' rows on the default network: the stated errors, and those against many more draws"""
    from .real_tables import capped, hidden, whole_tables

    header("table", "hidden", "CPU seconds", "stated within 0.02", "truly within 0.02", "covered")
    for name, whole in whole_tables(options):
        data = capped(whole)
        table = td.fit_table(data.mask(hidden(data, 0.1)), training=QUIET, device=options.device)
        for share in 0.1, 0.3:
            rows = data.mask(hidden(data, share))[:CHECKED_ROWS]
            x = table.codec.encode(table.codec.typed(Frame.of(rows, table.reading), table.reading)).values
            (found, stated, seconds), (truth, doubt, _) = (
                scores_and_errors(table.density, x, *limits) for limits in ((0.02, 2048), (0.005, 8192))
            )
            miss, is_sampled = (found - truth).abs(), stated > 0
            shares = stated <= 0.02, miss <= 0.02, (miss <= stated.hypot(doubt))[is_sampled]
            row(name, f"{share:.0%}", seconds, *(f"{each.float().mean():.1%}" for each in shares))


if __name__ == "__main__":
    arguments(__doc__, {part.__name__: part for part in (marginals, scores, growth, errors, fitting)})
