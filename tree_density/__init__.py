"""Densities that factor over a tree, or over a network with a few parents a node, for PyTorch and Pyro."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so that the command starts
# without torch, and nothing loads an extra that it does not need.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
_NEED_EXTRAS = {"Reading", "TableModel", "TableNote", "TreeDensityEstimator", "fit_table", "plot"}
__all__ = [name for name in _names if name not in _NEED_EXTRAS]
