import numpy as np
import pytest

from tree_density import Domain
from tree_density.table.domains import infer_domain


def inferred(*parts, **named):
    return Domain(*parts, **named, is_inferred=True)


@pytest.mark.parametrize("rows", [200, 20_000])
@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda rng, n: rng.normal(size=n), inferred()),
        (lambda rng, n: rng.normal(size=n).round(2), inferred(step=0.01)),
        (lambda rng, n: rng.lognormal(size=n) ** 0.3, inferred(0)),
        (lambda rng, n: -(rng.lognormal(size=n) ** 0.3), inferred(high=0)),
        (lambda rng, n: rng.geometric(0.2, n) - 1, inferred(0, step=1)),
        (lambda rng, n: rng.integers(18, 40, n), inferred(18, 39, 1)),
        (lambda rng, n: rng.normal(0, 9, n).round() * 5 + 2, inferred(step=5, origin=2)),
        (lambda rng, n: rng.poisson(6, n) * (rng.random(n) < 0.5), inferred(0, step=1, atoms=[0])),
        (lambda rng, n: rng.normal(size=n).clip(max=1), inferred(high=1, atoms=[1])),
    ],
)
def test_a_column_shows_its_domain(draw, expected, rows):
    values = np.append(draw(np.random.default_rng(0), rows), np.nan)
    assert infer_domain(values) == expected


def test_a_positive_column_never_gains_a_zero():
    prices = np.random.default_rng(0).lognormal(3, 0.3, 500).round(2)
    assert infer_domain(prices) == inferred(0.01, step=0.01)


def test_bounds_are_the_same_in_any_units():
    rng = np.random.default_rng(0)
    for values in rng.normal(80, 7, 30).clip(max=99), rng.random(500), rng.beta(0.5, 3, 500):
        assert infer_domain(7 * values).ends == pytest.approx(7 * np.array(infer_domain(values).ends), abs=0.05)


def test_a_sharp_end_leaves_room_for_new_values():
    values = np.random.default_rng(0).uniform(-3, 5, 1000)
    assert infer_domain(values) == inferred(-3, 5)
    assert infer_domain(values, follows_another=True) == inferred()
    assert infer_domain(np.tile(np.arange(1.0, 13), 10)) == inferred(1, 12, 1)


def test_a_bell_curve_seldom_gets_a_bound():
    columns = np.random.default_rng(0).normal(size=(200, 120))
    assert np.mean([infer_domain(values) != inferred() for values in columns]) < 0.05


def test_heaped_values_are_atoms():
    rng = np.random.default_rng(0)
    hours = rng.normal(40, 10, 5000).round()
    hours[:1500] = rng.choice([20, 40, 50], 1500)
    assert infer_domain(hours).atoms == (20, 40, 50)
    amounts, counts = rng.choice(99_999, 100, replace=False), np.geomspace(1, 300, 100).astype(int)
    assert set(infer_domain(np.repeat(amounts, counts) * 1.0).atoms) == set(amounts[-(counts.sum() // 150) :])


@pytest.mark.parametrize("decimals", [1, 2, 20])
def test_repeated_rows_make_no_atoms(decimals):
    rng = np.random.default_rng(0)
    values = rng.normal(size=100).round(decimals)
    assert infer_domain(np.tile(values, 10)) == infer_domain(values)
    assert not infer_domain(values).atoms
    assert decimals == 1 or not infer_domain(rng.choice(values, 1000)).atoms


def test_smooth_counts_have_no_atoms():
    rng = np.random.default_rng(0)
    for counts in rng.poisson(0.3, 9000), rng.geometric(0.7, 9000), rng.poisson(3, 9000), rng.integers(3000, size=9000):
        assert not infer_domain(counts * 1.0).atoms


def test_a_stray_value_does_not_hide_a_grid():
    degrees = np.random.default_rng(0).normal(0, 9, 5000).round()
    assert infer_domain(np.append(degrees, [14.666667, 0.5])) == inferred(step=1)
