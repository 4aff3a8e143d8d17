"""Densities that factor over a tree, or over a network with a few parents a node, for PyTorch and Pyro."""

from .distributions.conditioned import ConditionedDistribution
from .distributions.divergence import cross_entropy, relative_entropy
from .distributions.tree import TreeDistribution
from .factors.base import Batch, Factor, Given, Shape
from .factors.layers import Linear, Network
from .fitting.approximate import approximate, project
from .fitting.fit import fit, learn_structure, trade_off
from .fitting.report import Report, report
from .fitting.training import Training
from .guide.auto_tree import AutoTree
from .information.pairs import mutual_information
from .models.density import TreeDensity, load
from .search.constraints import Constraints
from .search.spanning import chow_liu
from .structure import Structure

__all__ = [
    "AutoTree",
    "Batch",
    "ConditionedDistribution",
    "Constraints",
    "Factor",
    "Given",
    "Linear",
    "Network",
    "Report",
    "Shape",
    "Structure",
    "Training",
    "TreeDensity",
    "TreeDistribution",
    "approximate",
    "chow_liu",
    "cross_entropy",
    "fit",
    "learn_structure",
    "load",
    "mutual_information",
    "project",
    "relative_entropy",
    "report",
    "trade_off",
]
