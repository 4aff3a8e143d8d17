"""Default fits of real tables with cells hidden at random: single and multiple imputation."""

import re
import warnings

import numpy as np
import pandas as pd
from scipy.stats import t

import tree_density as td

from .common import QUIET, arguments, cpu_timed, header, row
from .real_tables import as_codes, capped, hidden, miss_forest, whole_tables

SHARES = 0.1, 0.3
DRAWS, SCORED_ROWS = 10, 100
MOST_PREDICTORS, RAREST_LEVEL = 12, 0.05
warnings.simplefilter("ignore")


def errors(filled, data, is_hidden):
    """Of the hidden cells: the numbers' RMS error, in their columns' deviations, and the categories' error rate."""
    truth, is_hidden, are_levels = as_codes(data), is_hidden.to_numpy(), (data.dtypes == "category").to_numpy()
    squares = ((filled - truth) / np.nanstd(truth, 0))[is_hidden & ~are_levels] ** 2
    return squares.mean() ** 0.5, (filled != truth)[is_hidden & are_levels].mean()


def answered(call, rows):
    """The answer, its CPU seconds, and the share of the rows that meet the table's tolerance."""
    with warnings.catch_warnings(record=True, action="always") as notes:
        answer, seconds = cpu_timed(lambda: call(rows))
    counts = (re.match(r"([\d,]+) of the Monte Carlo", str(note.message)) for note in notes)
    return answer, seconds, 1 - sum(int(count[1].replace(",", "")) for count in counts if count) / len(rows)


def regression(data):
    """A function from rows to the least-squares coefficients of the last number of `data`, and their variances.

    The predictors are the first columns that are nearly complete, and the indicators of their levels that are not rare.
    """
    names = data.columns[data.notna().mean() > 0.95]
    is_whole, target = data[names].notna().all(axis=1), data[names].select_dtypes("number").columns[-1]

    def design(rows):
        return pd.get_dummies(rows.loc[is_whole, names.drop(target)], drop_first=True, dtype=float).astype(float)

    full, kept = design(data).assign(intercept=1.0), ["intercept"]
    for name in full.columns[:-1]:
        is_common = (full[name] != full[name].mode()[0]).mean() > RAREST_LEVEL
        if is_common and len(kept) <= MOST_PREDICTORS and np.linalg.matrix_rank(full[[*kept, name]]) > len(kept):
            kept.append(name)

    def coefficients(rows):
        x, y = design(rows).assign(intercept=1.0)[kept].to_numpy(), rows.loc[is_whole, target].to_numpy(float)
        found = (inverse := np.linalg.pinv(x)) @ y
        return found[1:], (inverse[1:] ** 2).sum(1) * ((y - x @ found) ** 2).sum() / (len(x) - len(kept))

    return coefficients


def covered(data, fillings):
    """Whether the 95% interval from Rubin's rules holds each coefficient of the full data."""
    coefficients = regression(data)
    estimates, variances = np.stack([*map(coefficients, fillings)], 1)
    within, between = variances.mean(0), (1 + 1 / len(fillings)) * estimates.var(0, ddof=1)
    reach = t.ppf(0.975, (len(fillings) - 1) * (1 + within / between) ** 2) * (within + between) ** 0.5
    return abs(estimates.mean(0) - coefficients(data)[0]) <= reach


def measured(data, share, device):
    holed = data.mask(is_hidden := hidden(data, share))
    table, fitting = cpu_timed(lambda: td.fit_table(holed, training=QUIET, device=device))
    filled, filling, fills_met = answered(table.impute, holed)
    scores_met = answered(table.score, holed.head(SCORED_ROWS))[2]
    peer, peer_seconds = cpu_timed(lambda: miss_forest(holed))
    ours, theirs = (errors(fills, data, is_hidden) for fills in (as_codes(filled), peer))
    inside = covered(data, table.impute(holed, draws=DRAWS))
    return {
        "numbers": ours[0],
        "forests' numbers": theirs[0],
        "categories": ours[1],
        "forests' categories": theirs[1],
        "seconds": fitting + filling,
        "forests' seconds": peer_seconds,
        "fill 1,000": 1000 * filling / len(data),
        "fills met": fills_met,
        "scores met": scores_met,
        "covered": inside.sum(),
        "of": len(inside),
    }


def accuracy(options):
    """the numbers' standardised RMS error, the categories' error rate, and CPU seconds to fit and fill"""
    for share in SHARES:
        results = []
        for name, whole in whole_tables(options):
            results.append(result := measured(capped(whole), share, options.device))
            if len(results) == 1:
                header(f"{share:.0%} hidden", *result)
            row(name, *(f"{value:.3g}" for value in result.values()))
        each = pd.DataFrame(results)
        numbers, levels, times = (each[key] / each[f"forests' {key}"] for key in ("numbers", "categories", "seconds"))
        print(f"\nOf {len(each)} tables, ahead on {sum(numbers < 1)} for numbers and {sum(levels < 1)} for categories.")
        print(f"Time over the forests': {times.median():.2f} at the median, and {times.max():.2f} at worst.")
        print(f"In tolerance: {each['fills met'].mean():.1%} of fills, {each['scores met'].mean():.1%} of scores.")
        print(f"Covered: {each.covered.sum() / each.of.sum():.1%} of {each.of.sum()} coefficients.\n")


if __name__ == "__main__":
    arguments(__doc__, {"accuracy": accuracy})
