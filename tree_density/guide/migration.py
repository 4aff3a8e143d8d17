"""The state that version 0.2 saved, which was one packed vector and one flat parameter, as today's named tensors."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..factors.base import Factor
from .frame import Frame, Start, Tensors


def unpacked(packed: Tensor, flat: Tensor, family: type[Factor] | None) -> tuple[Tensors, Tensors]:
    """The buffers and the parameters of the same distribution. It has no table of sites."""
    size, hubs, slots = (int(number) for number in packed[:3].tolist())
    nodes, none = size - hubs, packed.new_zeros(0)
    sizes = [3, size, nodes * slots, nodes, size, hubs * hubs, nodes, nodes, nodes, hubs * nodes]
    _, order, parents, _, loc, root, scales, slopes, spread, effects = map(torch.clone, packed.detach().split(sizes))
    parents = parents.long().view(nodes, slots)
    children, places = (parents != torch.arange(nodes, device=packed.device)[:, None]).nonzero(as_tuple=True)
    parents = parents[children, places]
    buffers = {
        "sites": none.byte(),
        "order": order.long(),
        "loc": loc,
        "root": root.view(hubs, hubs),
        "scales": scales,
        "effects": effects.view(hubs, nodes),
        "arrows": torch.stack([children, parents]),
        "slopes": slopes[children] * (places == 0),
        "slope_units": 0.3 * scales[children] / spread[parents],
        "directions": none.view(nodes, 0),
        "duals": none.view(nodes, 0),
        "stretches": none,
        "local_loc": none,
        "local_scales": none,
        "local_effects": none.view(hubs, 0),
    }
    frame = Frame(Start(buffers), family)
    of_factor = {name: shape for name, shape in frame.shapes.items() if name.startswith("factor_")}
    sizes = [(1 + hubs) * 2 * hubs, (1 + hubs) * 2 * nodes, slots * nodes, *map(math.prod, of_factor.values())]
    if len(flat) != sum(sizes):
        raise ValueError("the saved state is from another factor; if it is not wanted, call pyro.clear_param_store()")
    hub_weights, node_weights, slope_changes, *changes = map(torch.clone, flat.detach().split(sizes))
    hub_weights, node_weights = hub_weights.view(1 + hubs, 2, hubs), node_weights.view(1 + hubs, 2, nodes)
    root_hubs = math.sqrt(max(hubs, 1))
    hub_weights[0, 0] *= math.sqrt(size) / root_hubs
    hub_weights[1:] *= torch.ones_like(buffers["root"]).triu(1)[:, None] * 1.5 / root_hubs
    node_weights[1:] *= 0.3 / root_hubs
    # The nodes read the hubs from where they started, and now read them from where they are.
    node_weights[0] = torch.tensordot(pad(hub_weights[0, 0], (1, 0), value=0.5), node_weights, 1)
    parameters = {
        "hub_weights": frame.hub_units.parameters(hub_weights),
        "node_weights": frame.node_units.parameters(node_weights),
        "slope_changes": slope_changes.view(slots, nodes)[places, children],
        **dict(zip(of_factor, changes, strict=True)),
    }
    return buffers, {name: parameters[name].view(shape) for name, shape in frame.shapes.items()}
