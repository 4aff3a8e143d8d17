"""Networks with several parents: beside pgmpy's and pyAgrum's hill climbing, the tree, and brute force."""

import gzip
import itertools
import logging
import multiprocessing
import warnings

import numpy as np
import pandas as pd
import torch

import tree_density as td

from .common import arguments, files, header, row, timed

PEER_SECONDS = 30


def draw(path, rows):
    """Ancestral samples of a BIF network as codes, and the levels of its variables."""
    from pgmpy.readwrite import BIFReader

    reader = BIFReader(string=gzip.decompress(path.read_bytes()).decode())
    number = {name: i for i, name in enumerate(reader.variable_names)}
    parents = [[number[parent] for parent in reader.variable_parents[name]] for name in number]
    levels = [len(reader.variable_states[name]) for name in number]
    random, x = np.random.default_rng(0), np.zeros((rows, len(number)), dtype=np.int64)
    for node in td.Structure(parents).order:
        given = parents[node]
        columns = np.ravel_multi_index(x[:, given].T, [levels[p] for p in given]) if given else np.zeros(rows, int)
        cumulative = np.cumsum(reader.variable_cpds[reader.variable_names[node]], 0)[:, columns]
        x[:, node] = (cumulative < random.random(rows) * cumulative[-1]).sum(0)
    return x, dict(enumerate(levels)), td.Structure(parents)


def pyagrum_edges(train, levels):
    import pyagrum

    template = pyagrum.BayesNet()
    for node, count in levels.items():
        template.add(pyagrum.RangeVariable(str(node), "", 0, count - 1))
    learner = pyagrum.BNLearner(pd.DataFrame(train).rename(columns=str), template)
    learner.useGreedyHillClimbing()
    learner.setNumberOfThreads(torch.get_num_threads())
    graph, seconds = timed(learner.learnDAG)
    return [(int(learner.nameFromId(a)), int(learner.nameFromId(b))) for a, b in graph.arcs()], seconds


def pgmpy_edges(train, levels):
    warnings.simplefilter("ignore")
    logging.disable()
    from pgmpy.estimators import HillClimbSearch

    search = HillClimbSearch(pd.DataFrame(train).rename(columns=str).astype("category"))
    graph, seconds = timed(lambda: search.estimate(scoring_method="bic-d", show_progress=False))
    return [(int(a), int(b)) for a, b in graph.edges()], seconds


def discrete(options):
    """held-out log-likelihood and seconds on 5,000 rows; peers search, and their structures get our tables"""
    header("network", "true structure", "ours", "seconds", "auto", "seconds", "pyAgrum", "seconds", "pgmpy", "seconds")
    for name, path in files(options, "networks", "*.bif.gz"):
        x, levels, truth = draw(path, 25_000)
        train, test = x[:5000], x[5000:]

        def score(structure):
            f = td.fit(train, discrete=levels, structure=structure, discrete_factor="table").requires_grad_(False)()
            return f"{f.log_prob(test).double().mean():.3f}"

        cells = [score(truth)]
        for limit in 8, "auto":
            model, seconds = timed(lambda: td.fit(train, discrete=levels, max_parents=limit, device=options.device), 2)
            cells += [score(model.structure), seconds]
        for peer in pyagrum_edges, pgmpy_edges:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                try:
                    edges, seconds = pool.apply_async(peer, (train, levels)).get(PEER_SECONDS + 5)
                    cells += [score(edges), seconds]
                except multiprocessing.TimeoutError:
                    cells += ["", f"over {PEER_SECONDS}"]
        row(name, *cells)


def planted_network(rows, size, parents, binary):
    """Each variable is a noisy weighted sum of `parents` random earlier ones, thresholded if `binary`."""
    columns = torch.randn(size, rows)
    for child in range(size):
        given = torch.randperm(child)[:parents]
        value = columns[child] + (0.4 + 0.4 * torch.rand(len(given))) * torch.randn(len(given)).sign() @ columns[given]
        columns[child] = value.sign() if binary else value / value.std()
    return (columns.T > 0).contiguous() if binary else columns.T.contiguous()


def wide(options):
    """seconds for `fit` on 1,000 variables, with 1 parent and with 4"""
    header("data", "rows", "tree", "4 parents", "ratio", "arrows")
    cases = [("binary", 5000), ("binary", 20_000), ("gaussian", 5000), ("gaussian", 20_000)]
    for kind, rows in cases:
        torch.manual_seed(0)
        x = planted_network(rows, 1000, 4, kind == "binary").to(options.device)
        (_, tree), (model, network) = (
            timed(lambda: td.fit(x, factor="gaussian", max_parents=limit), 3) for limit in (1, 4)
        )
        row(kind, rows, tree, network, network / tree, len(model.structure.edges))


def optimum(options):
    """our weight as a share of the best network's, on 200 random tables of 5 binary variables"""
    header("max_parents", "mean", "worst", "optimal in", "mean for the best tree")
    torch.manual_seed(0)
    tables = torch.distributions.Dirichlet(torch.ones(32).double()).sample((200,)).view(-1, 2, 2, 2, 2, 2).numpy()
    subsets = [frozenset(subset) for count in range(6) for subset in itertools.combinations(range(5), count)]
    for limit in 2, 3:
        shares = []
        for table in tables:
            margins = {subset: table.sum(tuple(set(range(5)) - subset)) for subset in subsets}
            entropy = {subset: -(margin * np.log(margin)).sum() for subset, margin in margins.items()}

            def weight(child, parents):
                return entropy[frozenset([child])] + entropy[frozenset(parents)] - entropy[frozenset([child, *parents])]

            best = {frozenset(): 0}  # over the last node of each subset, in turn
            for subset in subsets[1:]:
                best[subset] = max(
                    best[subset - {last}] + weight(last, parents)
                    for last in subset
                    for parents in itertools.combinations(subset - {last}, min(limit, len(subset) - 1))
                )
            found = [td.approximate(table, max_parents=count).structure for count in (limit, 1)]
            shares.append(
                [
                    sum(itertools.starmap(weight, enumerate(structure.parents))) / best[subsets[-1]]
                    for structure in found
                ]
            )
        ours, trees = np.array(shares).T
        row(limit, ours.mean(), ours.min(), (ours > 1 - 1e-9).mean(), trees.mean())


if __name__ == "__main__":
    arguments(__doc__, {"discrete": discrete, "wide": wide, "optimum": optimum})
