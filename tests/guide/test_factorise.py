"""From products with a Hessian to a covariance, against dense linear algebra."""

import numpy as np
import pytest
import torch
from scipy import sparse

from tree_density.guide.covariance import Covariance
from tree_density.guide.factorise import factorise
from tree_density.guide.hessian import sparse_hessian
from tree_density.guide.low_rank import stretch_extremes
from tree_density.inference.triangular import Arrows
from tree_density.randomness import seeded


class Product:
    """With a matrix plus `dense @ dense.T`, in float32. It counts the vectors."""

    def __init__(self, matrix, dense=None):
        self.matrix, self.count = matrix.astype(np.float32), 0
        self.dense = (np.zeros((matrix.shape[0], 0)) if dense is None else dense).astype(np.float32)

    def __call__(self, vectors):
        self.count += vectors.shape[1]
        single = vectors.cpu().numpy().astype(np.float32)
        return vectors.new_tensor(self.matrix @ single + self.dense @ (self.dense.T @ single))


def random(*shape):
    return np.random.default_rng(0).normal(size=shape)


def ones(matrix):
    return torch.ones(matrix.shape[0], dtype=torch.float64)


def chain(size, ridge=0.0):
    differences = sparse.diags([-1.0, 1.0], [0, 1], shape=(size - 1, size))
    return sparse.csr_array(differences.T @ differences + ridge * sparse.eye(size))


def lattice(side, ridge):
    return sparse.csr_array(sparse.kronsum(chain(side, ridge), chain(side)))


def crossed(size, neighbours):
    count = size * neighbours // 2
    levels = np.random.default_rng(0).integers(size // 2, size=(count, 2)) + np.array([0, size // 2])
    design = sparse.csr_array((np.ones(2 * count), (np.arange(count).repeat(2), levels.ravel())), shape=(count, size))
    return sparse.csr_array(design.T @ design + sparse.eye(size))


def with_hubs(size):
    links = sparse.csr_array(0.1 * random(3, size))
    return sparse.csr_array(sparse.bmat([[0.1 * size * sparse.eye(3), links], [links.T, chain(size, 1)]]))


def regression(design):
    return np.eye(design.shape[1]) + design.T @ design


def gaussian_process(size):
    x = np.linspace(0, 10, size)
    return np.linalg.inv(np.exp(-((x[:, None] - x) ** 2)) + 1e-3 * np.eye(size)) + np.eye(size)


def fit(matrix, max_parents="auto", dense=None, arrows=None):
    return factorise(Product(matrix, dense), ones(matrix), max_parents, arrows)


def root(covariance):
    return covariance.root(covariance.scales.new_ones(len(covariance.scales)).diag()).cpu().numpy()


def divergence(matrix, covariance):
    whitened = root(covariance).T @ (matrix @ root(covariance))
    return (np.trace(whitened) - len(whitened) - np.linalg.slogdet(whitened)[1]) / 2


def mean_field(matrix):
    return Covariance.diagonal(torch.tensor(matrix.diagonal() ** -0.5))


@pytest.mark.parametrize(
    ("matrix", "most"),
    [
        (chain(20, 1), 40),
        (sparse.eye(20_000).tocsr(), 40),
        (chain(20_000, 0.1), 150),
        (lattice(50, 0.1), 150),
        (with_hubs(3000), 200),
        (crossed(4000, 50), 400),
    ],
)
def test_few_products_recover_a_sparse_matrix(matrix, most):
    scales = np.exp(3 * random(matrix.shape[0]))
    product = Product(sparse.diags(1 / scales) @ matrix @ sparse.diags(1 / scales))
    rough = torch.tensor(scales * matrix.diagonal() ** -0.5) * (0.5 + torch.rand(len(scales)))
    found = sparse_hessian(product, rough)
    assert (found != found.T).nnz == 0 and product.count <= most
    assert abs(sparse.diags(scales) @ found @ sparse.diags(scales) - matrix).max() < 1e-3 * matrix.max()


@pytest.mark.parametrize(("side", "ridge", "blocks"), [(10, 0, 1), (30, 0.05, 1), (30, 0.05, 2)])
def test_sum_to_zero_constraints_are_seen_through_and_put_back(side, ridge, blocks):
    matrix, dense = lattice(side, ridge), np.eye(blocks).repeat(side**2 // blocks, 0) * 1000 / side**2
    assert abs(sparse_hessian(Product(matrix, dense), ones(matrix)) - matrix).max() < 0.02
    assert divergence(matrix + dense @ dense.T, fit(matrix, dense=dense)) < 0.5


def test_heavy_entries_stand_out_of_a_large_dense_matrix():
    matrix = chain(5000, 0.1)
    found = sparse_hessian(Product(matrix, 0.003 * random(5000, 20)), ones(matrix))
    assert abs(found - matrix).sum() < 0.05 * abs(matrix).sum()


@pytest.mark.parametrize("ridge", [0.1, 0.01])
def test_a_lattice_is_nearly_exact_and_shallow(ridge):
    covariance = fit(lattice(30, ridge))
    assert divergence(lattice(30, ridge), covariance) < 0.3
    assert covariance.arrows.depths.max() < 50


@pytest.mark.parametrize("neighbours", [10, 50])
def test_crossed_effects_have_a_fifth_of_the_divergence_of_mean_field(neighbours):
    matrix = crossed(400, neighbours)
    assert divergence(matrix, fit(matrix)) < divergence(matrix, mean_field(matrix)) / 5


@pytest.mark.parametrize(
    ("matrix", "share"),
    [
        (regression(random(300, 200)), 0.3),
        (regression(random(20, 200)), 0.05),
        (regression(10 * np.tri(200)), 0.05),
        (regression(np.tri(600)), 0.5),
        (gaussian_process(200), 0.05),
    ],
)
def test_dense_matrices_beat_mean_field(matrix, share):
    plain, full = divergence(matrix, mean_field(matrix)), fit(matrix)
    assert divergence(matrix, fit(matrix, 32)) < plain + 0.01
    assert divergence(matrix, full) < share * plain
    assert float(full.log_volume) == pytest.approx(np.linalg.slogdet(root(full))[1])


def test_max_parents_is_a_hard_cap_and_more_fit_better():
    matrix, divergences = lattice(12, 0.1), []
    for most in 0, 1, 2, 4, 8:
        covariance = fit(matrix, most)
        assert covariance.arrows.max_parents == most
        divergences.append(divergence(matrix, covariance))
    assert divergences[0] == pytest.approx(divergence(matrix, mean_field(matrix)), abs=1e-3)
    assert divergences == sorted(divergences, reverse=True)


def test_given_arrows_are_kept_in_their_order():
    pairs = np.random.default_rng(0).permutation([(i, j) for i in range(40) for j in range(max(i - 3, 0), i)])
    arrows, matrix = Arrows(40, *pairs.T, torch.empty(0).device), chain(40, 0.3) @ chain(40, 0.3)
    covariance = fit(matrix, arrows=arrows)
    assert covariance.arrows is arrows
    assert divergence(matrix, covariance) < 1e-4


def test_an_exact_covariance_gets_no_directions_and_costs_few_products():
    matrix = chain(500, 0.1)
    product = Product(matrix)
    assert len(stretch_extremes(product, fit(matrix)).covariance.stretches) == 0 and product.count <= 8


def test_stiff_and_soft_directions_are_found():
    directions, values = np.linalg.qr(random(300, 4))[0], np.array([1e3, 20, 0.1, 0.01])
    matrix = np.eye(300) + directions * (values - 1) @ directions.T
    covariance = stretch_extremes(Product(matrix), Covariance.diagonal(ones(matrix))).covariance
    assert sorted((-2 * covariance.stretches).exp().tolist()) == pytest.approx(sorted(values), rel=0.01)
    assert divergence(matrix, covariance) < 0.01
    assert len(stretch_extremes(Product(matrix), covariance, most=2).covariance.stretches) == 2


@pytest.mark.parametrize(
    "matrix",
    [
        np.zeros((0, 0)),
        np.zeros((1, 1)),
        np.zeros((300, 300)),
        np.full((5, 5), np.nan),
        np.ones((2, 2)),
        np.ones((50, 50)),
        -np.eye(50),
        np.array([[1.0, 100], [100, 1]]),
        np.eye(100) + 0.05 * (random(100, 100) + random(100, 100).T),
        random(10, 100).T @ random(10, 100) / 10,
        random(29, 30).T @ random(29, 30) / 29,
        lattice(20, 0),
        lattice(20, -0.05),
        lattice(20, -2),
        chain(300, -0.01),
    ],
)
def test_scales_stay_modest_where_the_matrix_is_not_positive(matrix):
    for covariance in fit(matrix, 32), fit(matrix):
        assert (np.linalg.norm(root(covariance), axis=1) < 5).all()


def test_a_seed_fixes_the_result_and_spares_the_global_stream():
    state, roots = torch.get_rng_state(), []
    for _ in range(2):
        with seeded(1):
            roots.append(root(fit(crossed(300, 10))))
    assert np.array_equal(*roots) and torch.equal(state, torch.get_rng_state())
