"""Data and models that several test files share."""

import itertools

import torch
from hypothesis import strategies as st

import tree_density as td

BRIEF = td.Training(max_steps=30)
START = td.Training(max_steps=0)


def undirected(structure):
    return {tuple(sorted(edge)) for edge in structure.edges}


def chain(size):
    return [(node, node + 1) for node in range(size - 1)]


def gaussian_chain(rows, size, correlation=0.8, dtype=torch.float64):
    x = torch.randn(rows, size, dtype=dtype)
    for node in range(1, size):
        x[:, node] = correlation * x[:, node - 1] + (1 - correlation**2) ** 0.5 * x[:, node]
    return x


def code_chain(rows, levels, copy=0.6):
    x = torch.stack([torch.randint(count, (rows,)) for count in levels], 1)
    for node in range(1, len(levels)):
        x[:, node] = torch.where(torch.rand(rows) < copy, x[:, node - 1] % levels[node], x[:, node])
    return x


def mixed_rows(rows):
    """Columns 0 and 3 are discrete, and the true structure is the chain 0 - 1 - 2 - 3."""
    kind = torch.randint(3, (rows,)).double()
    first = 2 * kind + torch.randn_like(kind)
    second = first + torch.randn_like(kind)
    return torch.stack([kind, first, second, (torch.rand_like(kind) < (2 * second - 4).sigmoid()).double()], 1)


def with_gaps(x, share):
    return x.masked_fill(torch.rand(x.shape) < share, torch.nan)


def all_rows(levels):
    return torch.tensor(list(itertools.product(*map(range, levels))))


@torch.no_grad()
def shaken(model, amount=0.1):
    """`model` in float64, with random parameters."""
    for parameter in model.double().parameters():
        parameter += amount * torch.randn_like(parameter)
    return model


def mean_score(model, x, context=None):
    return model(context).log_prob(x).mean().item()


@st.composite
def structures(draw, smallest=1, largest=6, max_parents=3):
    order = draw(st.permutations(range(draw(st.integers(smallest, largest)))))
    parents = [()] * len(order)
    for place, node in list(enumerate(order))[1:]:
        parents[node] = draw(st.lists(st.sampled_from(order[:place]), max_size=max_parents, unique=True))
    return td.Structure(parents)
