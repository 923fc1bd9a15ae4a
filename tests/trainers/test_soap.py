import numpy as np
import torch
from torch import nn

from trainers.optim.soap import BETA2, Soap

MOMENTUM = 0.95


def soap_reference_impl(weight, gradients, rate, decay):
    """One matrix, with Adam's first moment unrotated as in Vyas et al., and each basis delayed by one refresh."""
    first, *rest = gradients
    covariances = [first @ first.T, first.T @ first]
    bases, next_bases = [np.linalg.eigh(matrix)[1][:, ::-1] for matrix in covariances], None
    mean, square, weight = 0 * weight, 0 * weight, weight * (1 - rate * decay)
    for count, gradient in enumerate(rest, 1):
        left, right = bases
        mean = MOMENTUM * mean + (1 - MOMENTUM) * gradient
        square = BETA2 * square + (1 - BETA2) * (left.T @ gradient @ right) ** 2
        adam = left.T @ mean @ right / (1 - MOMENTUM**count) / np.sqrt(square / (1 - BETA2**count))
        weight = weight * (1 - rate * decay) - rate * left @ adam @ right.T
        covariances = [BETA2 * covariances[0] + gradient @ gradient.T, BETA2 * covariances[1] + gradient.T @ gradient]
        if count + 1 in (2, 4, 6, 12):
            if next_bases:
                square = ((left.T @ next_bases[0]) ** 2).T @ square @ (right.T @ next_bases[1]) ** 2
                bases = next_bases
            orders = [np.argsort(-np.diag(b.T @ c @ b)) for b, c in zip(bases, covariances, strict=True)]
            next_bases = [np.linalg.qr(c @ b[:, o])[0] for b, c, o in zip(bases, covariances, orders, strict=True)]
    return weight


def test_soap_updates_stacked_filters_like_reference(rng):
    start, gradients = rng.normal(size=(2, 4, 4)), rng.normal(size=(14, 2, 4, 4))
    weights = [nn.Parameter(torch.tensor(matrix).float().view(4, 1, 2, 2)) for matrix in start]
    optimizer = Soap(weights, torch.tensor(0.1), MOMENTUM, weight_decay=0.2, refresh_every=6)
    for step, pair in enumerate(gradients, 1):
        for weight, gradient in zip(weights, pair, strict=True):
            weight.grad = torch.tensor(gradient).float().view_as(weight)
        optimizer.step()
        optimizer.refresh_bases(step)
    for index, weight in enumerate(weights):
        expected = soap_reference_impl(start[index], gradients[:, index], 0.1, 0.2)
        np.testing.assert_allclose(weight.detach().view(4, 4), expected, atol=1e-3)


def test_soap_leaves_weights_without_gradient_unchanged():
    weights = [nn.Parameter(torch.ones(3, 5)), nn.Parameter(torch.ones(()))]
    optimizer = Soap(weights, torch.tensor(0.1), MOMENTUM, weight_decay=0, refresh_every=2)
    for step in range(1, 7):
        weights[0].grad = torch.zeros_like(weights[0])
        optimizer.step()
        optimizer.refresh_bases(step)
    assert all((weight == 1).all() for weight in weights)
