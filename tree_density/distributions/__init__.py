"""The Pyro distributions: cheap views of a model's parameters."""

from . import divergence as divergence  # it registers our relative entropies with torch
