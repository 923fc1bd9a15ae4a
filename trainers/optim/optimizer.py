"""One network's optimizer and its learning rate schedule."""

import torch
from torch import Tensor, nn

from trainers.optim.soap import Soap
from trainers.options import OptimizerOptions


def get_lr_multiplier(options: OptimizerOptions, step: int, progress: float) -> float:
    """Return the fraction of the peak learning rate after `step` steps, which are `progress` of the schedule."""
    warmup = min(1.0, (step + 1) / (options.warmup_steps + 1))
    return warmup * (options.drop_factor ** (step // options.drop_every) if options.drop_every else 1 - progress)


class ScheduledOptimizer:
    """The learning rate is a tensor on the device, so `step` can be replayed from a CUDA graph."""

    def __init__(self, network: nn.Module, options: OptimizerOptions) -> None:
        self.options, self.parameters = options, [p for p in network.parameters() if p.requires_grad]
        self.rate = self.parameters[0].new_tensor(options.rate)
        self.method: torch.optim.Optimizer
        if options.method == "soap":
            momentum = 0.95 if options.momentum is None else options.momentum
            self.method = Soap(self.parameters, self.rate, momentum, options.weight_decay, options.refresh_every)
        else:
            betas = (0.9, 0.999) if options.momentum is None else (options.momentum, 0.99)
            is_cuda = self.rate.is_cuda
            self.method = torch.optim.AdamW(
                self.parameters, self.rate, betas, weight_decay=options.weight_decay, capturable=is_cuda, fused=is_cuda
            )

    def prepare_step(self, completed_steps: int, progress: float) -> None:
        """Do the host's work for the next step: set its learning rate, and refresh SOAP's bases when that is due."""
        self.rate.fill_(self.options.rate * get_lr_multiplier(self.options, completed_steps, progress))
        if completed_steps and isinstance(self.method, Soap):
            self.method.refresh_bases(completed_steps)

    def step(self) -> None:
        """Apply the gradients and clear them."""
        self.method.step()
        self.method.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        """Return the state as a flat mapping."""
        states = self.method.state_dict()["state"]
        return {f"{index}.{key}": tensor for index, entries in states.items() for key, tensor in entries.items()}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """Restore what `get_state` returned."""
        state_dict = self.method.state_dict()
        for path, tensor in tensors.items():
            index, key = path.split(".")
            if key.startswith("exp_avg"):  # Fused Adam needs the parameter's strides.
                tensor = torch.empty_like(self.parameters[int(index)]).copy_(tensor)
            state_dict["state"].setdefault(int(index), {})[key] = tensor
        self.method.load_state_dict(state_dict)
        for group in self.method.param_groups:  # load_state_dict has replaced the tensor with a copy.
            group["lr"] = self.rate
