"""Default fits of real tables: the probabilities of ranges and sets, and the odd cell of a row."""

import warnings

import numpy as np

import tree_density as td

from .common import QUIET, arguments, cpu_timed, header, row
from .real_tables import as_codes, capped, forest, inputs, is_category, roughly_filled, whole_tables

EVENTS, LEAST_ROWS, MOST_COLUMNS = 1000, 200, 5
DRAWS, ASKED = 300_000, 10  # one set of draws serves every event, where `probability` would take a second for each
ODD_ROWS = 200
warnings.simplefilter("ignore")


def random_event(data, random):
    """On 2 to 5 columns: a range between two rows' values, open on one side half of the time, or some rows' levels."""
    event = {}
    for name in random.choice(data.columns, random.integers(2, MOST_COLUMNS + 1), replace=False):
        values = data[name].dropna().sample(2, random_state=random).tolist()
        low, high = sorted(values)
        ranges = slice(low, high), slice(low, high), slice(None, values[0]), slice(values[0], None)
        event[str(name)] = values if is_category(data[name]) else ranges[random.integers(4)]
    return event


def count(data, event):
    is_inside = np.ones(len(data), bool)
    for name, wanted in event.items():
        if isinstance(wanted, slice):
            low, high = (
                -np.inf if wanted.start is None else wanted.start,
                np.inf if wanted.stop is None else wanted.stop,
            )
            is_inside &= data[name].between(low, high).to_numpy()
        else:
            is_inside &= data[name].isin(wanted).to_numpy()
    return is_inside.sum()


def ratios(first, second):
    return np.maximum(first / second, second / first)


def ranges(options):
    """the ratio, of the larger to the smaller, between an event's probability and its share of the held-out half"""
    header("data", "median", "99th percentile", "training rows: median", "99th", "asked: worst ratio", "seconds each")
    for name, data in whole_tables(options):
        if name not in ("adult", "diamonds"):
            continue
        data, random, events = data.dropna(), np.random.default_rng(0), []
        train, test = data[: len(data) // 2], data[len(data) // 2 :]
        while len(events) < EVENTS:
            if count(test, event := random_event(test, random)) >= LEAST_ROWS:
                events.append(event)
        table = td.fit_table(train, training=QUIET, device=options.device)
        ours, counted, truth = (
            np.array([count(rows, event) for event in events]) / len(rows)
            for rows in (table.sample(DRAWS, seed=0), train, test)
        )
        asked, seconds = cpu_timed(lambda: np.array([*map(table.probability, events[:ASKED])]))
        quantiles = np.quantile([ratios(ours, truth), ratios(counted, truth)], [0.5, 0.99], axis=1).T.flatten()
        row(name, *(f"{ratio:.3f}" for ratio in (*quantiles, ratios(asked, ours[:ASKED]).max())), seconds / ASKED)


def with_odd_cells(test, train, random):
    """Each row with one present cell replaced by a different value from a training row; and that cell's column."""
    odd, places = test.copy(), []
    for number in range(len(test)):
        places.append(place := random.choice(np.flatnonzero(test.iloc[number].notna())))
        others = train.iloc[:, place].dropna()
        odd.iloc[number, place] = others[others != test.iloc[number, place]].sample(random_state=random).item()
    return odd, np.array(places)


def forest_residuals(train, test):
    """For each cell, -log of the share of out-of-bag residuals that are as large. A level's is 1 - its probability."""
    known, asked = as_codes(train), as_codes(test)
    filled = roughly_filled(known, train), roughly_filled(asked, train)
    surprises = np.empty(test.shape)
    for target in range(train.shape[1]):
        is_seen, (x, new_x) = ~np.isnan(known[:, target]), (inputs(rows, train, target) for rows in filled)
        y, new_y = known[is_seen, target], filled[1][:, target]
        fitted = forest(train, target, oob_score=True).fit(x[is_seen], y)
        if is_category(train.iloc[:, target]):
            pairs = (fitted.oob_decision_function_, y), (fitted.predict_proba(new_x), new_y)
            usual, found = (1 - (shares * (fitted.classes_ == codes[:, None])).sum(1) for shares, codes in pairs)
        else:
            usual, found = abs(y - fitted.oob_prediction_), abs(new_y - fitted.predict(new_x))
        # The second term orders the residuals that are larger than all the usual ones.
        surprises[:, target] = -np.log(
            ((usual >= found[:, None]).sum(1) + 1 / (1 + found / (usual.std() + 1e-9))) / len(y)
        )
    return np.where(np.isnan(asked), np.nan, surprises)


def surprise(options):
    """how often the most surprising cell of a held-out row is the one that was replaced"""
    header("data", "ours", "forests", "chance")
    for name, whole in whole_tables(options):
        data = capped(whole)
        train, test = data[: len(data) * 4 // 5], data[len(data) * 4 // 5 :]
        train = train.loc[:, train.nunique() > 1]
        test = test[train.columns].iloc[np.arange(ODD_ROWS) % len(test)].reset_index(drop=True)
        odd, places = with_odd_cells(test, train, np.random.default_rng(0))
        ours = td.fit_table(train, training=QUIET, device=options.device).surprise(odd)
        found = (np.nanargmax(cells, 1) == places for cells in (ours.to_numpy(), forest_residuals(train, odd)))
        row(name, *(f"{each.mean():.3f}" for each in (*found, 1 / odd.count(axis=1))))


if __name__ == "__main__":
    arguments(__doc__, {"ranges": ranges, "surprise": surprise})
