import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.helpers import structures
from tree_density.inference.triangular import Arrows


@given(
    st.sampled_from([1, 4]).flatmap(lambda limit: structures(largest=12, max_parents=limit)),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_solve_inverts_the_matrix_with_exact_derivatives(structure, rows, transposed):
    size = len(structure)
    parents, children = np.random.default_rng(0).permutation(np.array(structure.edges, np.int64).reshape(-1, 2)).T
    slopes, offset = torch.randn(len(parents)).double().requires_grad_(), torch.randn(size, rows).double()
    arrows = Arrows(size, children, parents, offset.device)
    matrix = offset.new_zeros(size, size).index_put((arrows.children, arrows.parents), slopes)
    matrix = matrix.T if transposed else matrix

    def solve(slopes, offset):
        return arrows.solve(slopes, offset, transposed) + 0 * slopes.sum()

    assert arrows.depths.tolist() == list(structure.depths)
    assert_close(arrows.apply(slopes, offset, transposed), matrix @ offset)
    assert_close(solve(slopes, offset), torch.linalg.solve(torch.eye(size) - matrix, offset))
    if structure.edges:
        assert torch.autograd.gradcheck(solve, (slopes, offset.requires_grad_()), fast_mode=True)
        assert torch.autograd.gradgradcheck(solve, (slopes, offset), fast_mode=True)
