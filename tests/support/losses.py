"""A small loss for AdaCubic's oracles, and a way to see its probes."""

import torch

from tests.support.helpers import noise


def network(x, k):
    """A tanh network on batch k, whose Hessian is dense and indefinite."""
    inputs = noise(x.new_empty(16, 4), k)
    outputs = (inputs @ x[:24].view(4, 6)).tanh() @ x[24:]
    return (outputs - inputs.prod(1).tanh()).square().mean()


def flat(tensors):
    return torch.cat([t.detach().cpu().double().flatten() for t in tensors])


def observed(loss, params, probes):
    """The loss, which adds to `probes` each vector that its Hessian is multiplied by."""

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.clone()
            if gradient.requires_grad:
                gradient.register_hook(lambda z: probes.append(flat([z])))
            return gradient

    return loss(Spy.apply(torch.cat([p.flatten() for p in params]).double()))
