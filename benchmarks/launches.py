"""What bounds an accelerator's speed on small work, counted on the tests' simulated device. Nothing is timed."""

import torch

import tree_density as td
from tests.device import simulation
from tests.helpers import code_chain, gaussian_chain, with_gaps

from .common import arguments, header, row


def counts(options):
    """kernel launches, and waits of the host, on chains of 10,000 rows x 100 variables, with 50 training steps"""
    torch.manual_seed(0)
    x, codes = gaussian_chain(10_000, 100, dtype=torch.float32), code_chain(10_000, [2] * 100).byte()
    flow, incomplete, brief = td.fit(x, training=td.Training(0)), with_gaps(x, 0.1), td.Training(50)
    device = simulation.install()
    f, (x, codes, incomplete) = flow.to(device)(), (tensor.to(device) for tensor in (x, codes, incomplete))
    jobs = {
        "fit, binary": lambda: td.fit(codes),
        "fit, flow": lambda: td.fit(x, training=brief),
        "fit, flow, 4 components": lambda: td.fit(x, components=4, training=brief),
        "fit, flow, a tenth missing": lambda: td.fit(incomplete, training=brief),
        "flow `log_prob`": lambda: f.log_prob(x),
        "flow `rsample`, and backward": lambda: f.rsample((256,)).sum().backward(),
        "flow `condition(x).mean`, 16 rows": lambda: f.condition(incomplete[:16]).mean,
    }
    header("call", "launches", "waits")
    for name, job in jobs.items():
        simulation.counts.clear()
        job()
        row(name, simulation.counts["launches"], simulation.counts["waits"])


if __name__ == "__main__":
    arguments(__doc__, {"counts": counts}, data=False)
