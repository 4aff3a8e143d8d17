"""Models and loops that the guide's tests share."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO


def walk(size, spread=1.0):
    x = pyro.sample("x", dist.Normal(torch.zeros(size), 5.0).to_event(1))
    pyro.factor("links", -0.5 * (x.diff() / spread).square().sum(-1))


def from_energy(size, energy):
    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(size), 1.0).to_event(1).mask(False))
        pyro.factor("energy", -energy(z))

    return model


def gaussian(precision, mean):
    """Its energy, and the logarithm of its normaliser."""

    def energy(z):
        return 0.5 * (((z - mean) @ precision) * (z - mean)).sum(-1)

    return energy, 0.5 * (len(mean) * math.log(2 * math.pi) - precision.double().logdet().item())


def train(model, guide, steps, *args, elbo=None, rate=0.02):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": rate}), elbo or Trace_ELBO())
    return torch.tensor([svi.step(*args) for _ in range(steps)])


def shaken(guide, *args, amount=0.2):
    guide(*args)
    with torch.no_grad():
        for parameter in guide.parameters():
            parameter += amount * torch.randn_like(parameter)
    return guide


def particles(count, elbo=Trace_ELBO):
    return elbo(num_particles=count, vectorize_particles=True, max_plate_nesting=2)
