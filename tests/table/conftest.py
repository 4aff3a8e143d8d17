import numpy as np
import pandas as pd
import pytest

import tree_density as td


@pytest.fixture(scope="session")
def people():
    """Every kind of column. `spend` is 0 for 90% of the "é" group and 30% of the others."""
    random, rows = np.random.default_rng(0), 2000
    group = random.choice(["é", "None", "NA"], rows, p=[0.5, 0.3, 0.2])
    height = np.round(160 + 20 * (group == "é") + 5 * random.normal(size=rows), 1)
    return pd.DataFrame(
        {
            "group": group,
            "height": height,
            "weight": (0.9 * height - 80 + 2 * random.normal(size=rows)).astype("float32"),
            "spend": np.round(random.lognormal(3, 1, rows), 2)
            * (random.random(rows) > np.where(group == "é", 0.9, 0.3)),
            "visits": random.poisson(3, rows).astype("uint8"),
            "share": random.beta(0.7, 0.7, rows),
            "member": height + 5 * random.normal(size=rows) > 170,
            "floor": random.choice([10, 20, 30], rows),
            "size": pd.Categorical(random.choice(["S", "L"], rows), ["S", "M", "L"], ordered=True),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900, rows), "D"),
            "country": "Peru",
        }
    )


@pytest.fixture(scope="session")
def table(people):
    return td.fit_table(people, max_parents=1, training=td.Training(max_steps=150))
