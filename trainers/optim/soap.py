"""SOAP (Vyas et al., 2024): Adam in the eigenbases of the gradients' row and column covariances.

`step` has no host synchronization, so a CUDA graph can replay it. The eigenbases are computed on the host, in a
background thread, and take effect at the next refresh step, which keeps the result independent of timing.
"""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

BETA2 = 0.99
"""Decay of the squared gradients and of the covariances."""
_EPSILON = 1e-12
_AXES = ("rows", "columns")
_EARLY_REFRESH_STEPS = (2, 4, 8, 16, 32, 64, 128)
"""The covariances change fastest at the start."""


class Soap(torch.optim.Optimizer):
    """A filter bank is one matrix with a row for each filter. Banks of one shape are stacked and updated together."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], lr: Tensor, momentum: float, weight_decay: float, refresh_every: int
    ) -> None:
        self.momentum, self.refresh_every = momentum, refresh_every
        self._pending: Future[list[dict[str, Tensor]]] | None = None
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        defaults = {"lr": lr, "weight_decay": weight_decay, "capturable": True}
        super().__init__([{"params": group} for group in by_shape.values()], defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            gradients = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
            matrices = gradients.reshape(len(weights), *(weights[0].shape[:1] or [1]), -1)
            update = self._compute_update(self.state[weights[0]], matrices).view(gradients.shape)
            changes = rate * update.add_(torch.stack(weights), alpha=group["weight_decay"])
            if changes.ndim == 5 and not weights[0].is_contiguous():  # Equal strides select the fused kernel.
                changes = changes.flatten(0, 1).contiguous(memory_format=torch.channels_last).view(changes.shape)
            torch._foreach_sub_(weights, changes.unbind())

    def _compute_update(self, state: dict[str, Any], gradients: Tensor) -> Tensor:
        """The first gradients only initialize the state."""
        if not state:
            state.update(
                {name: torch.zeros_like(gradients) for name in ("mean", "square")}, step=gradients.new_zeros(())
            )
            for axis, covariance in zip(_AXES, (gradients @ gradients.mT, gradients.mT @ gradients), strict=True):
                state[axis] = covariance
                state[f"{axis}_basis"] = _compute_initial_basis(gradients if axis == "rows" else gradients.mT)
            return torch.zeros_like(gradients)

        step, left, right = state["step"].add_(1), state["rows_basis"], state["columns_basis"]
        rotated = left.mT @ gradients @ right
        mean = state["mean"].lerp_(rotated, 1 - self.momentum) / (1 - self.momentum**step)
        square = state["square"].lerp_(rotated.square(), 1 - BETA2) / (1 - BETA2**step)
        state["rows"].baddbmm_(gradients, gradients.mT, beta=BETA2)
        state["columns"].baddbmm_(gradients.mT, gradients, beta=BETA2)
        return left @ (mean / (square.sqrt() + _EPSILON)) @ right.mT

    @torch.no_grad()
    def refresh_bases(self, step: int) -> None:
        """Call after each `step`, counted from 1. At a refresh step, install the pending bases and start the next."""
        if step % self.refresh_every and not (step < self.refresh_every and step in _EARLY_REFRESH_STEPS):
            return
        self._collect_pending_bases()
        states = list(self.state.values())
        for state in states:
            if "next_rows_basis" in state:
                _install_bases(state)
        products = [{axis: _multiply_basis(s[axis], s[f"{axis}_basis"]).cpu() for axis in _AXES} for s in states]
        executor = ThreadPoolExecutor(1)
        self._pending = executor.submit(_orthonormalize, products)
        executor.shutdown(wait=False)

    def state_dict(self) -> dict[str, Any]:
        self._collect_pending_bases()
        return super().state_dict()

    def _collect_pending_bases(self) -> None:
        if self._pending:
            for state, bases in zip(self.state.values(), self._pending.result(), strict=True):
                state.update(bases)
            self._pending = None


def _compute_initial_basis(gradients: Tensor) -> Tensor:
    """The eigenvectors of `gradients @ gradients.mT`, by descending eigenvalue."""
    is_tall = gradients.shape[1] > gradients.shape[2]
    vectors = torch.linalg.svd(gradients.nan_to_num(0, 0, 0).cpu().double(), full_matrices=is_tall)[0]
    return vectors.to(gradients).contiguous()


def _multiply_basis(covariance: Tensor, basis: Tensor) -> Tensor:
    """Return `covariance @ basis`, with its columns normalized and ordered by descending Rayleigh quotient."""
    product = covariance @ basis
    order = (product * basis).sum(dim=1).argsort(dim=1, descending=True, stable=True)
    return nn.functional.normalize(product.take_along_dim(order[:, None], 2), dim=1, eps=1e-30)


def _orthonormalize(products: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Complete one step of orthogonal iteration."""
    return [{f"next_{axis}_basis": torch.linalg.qr(group[axis])[0] for axis in _AXES} for group in products]


def _install_bases(state: dict[str, Any]) -> None:
    """Change the bases in place, since a CUDA graph holds their addresses, and rotate Adam's moments with them."""
    rotations = []
    for axis in _AXES:
        basis = state[f"{axis}_basis"]
        next_basis = state.pop(f"next_{axis}_basis").contiguous().to(basis)
        rotations.append(basis.mT @ next_basis)
        basis.copy_(next_basis)
    left, right = rotations
    state["mean"].copy_(left.mT @ state["mean"] @ right)
    state["square"].copy_(left.square().mT @ state["square"] @ right.square())
