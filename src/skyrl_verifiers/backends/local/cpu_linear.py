"""Linear layers through oneDNN. On AMD processors torch's default float32 kernels, MKL's, run at half its speed."""

import platform
from types import MethodType
from typing import Any

import torch

# oneDNN sets itself up for each new shape, which costs a small layer more than it saves.
LEAST_WEIGHTS = 1 << 16


def speed_up(model: torch.nn.Module) -> None:
    # On Intel's own processors MKL is the faster. Torch 2.10 cannot name the processor.
    intel = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    if platform.machine() == "x86_64" and torch.backends.mkldnn.is_available() and not intel:
        for module in model.modules():
            if type(module) is torch.nn.Linear and module.weight.numel() >= LEAST_WEIGHTS:
                module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.numel() == 0:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = _Product.apply(inputs.reshape(-1, layer.in_features), layer.weight)
    outputs = outputs.view(*inputs.shape[:-1], layer.out_features)
    return outputs if layer.bias is None else outputs + layer.bias


def _times_transposed(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Product(torch.autograd.Function):
    """The oneDNN operator has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _times_transposed(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        inputs, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        return (
            _times_transposed(gradient, weight.T) if ctx.needs_input_grad[0] else None,
            _times_transposed(gradient.T, inputs.contiguous().T) if ctx.needs_input_grad[1] else None,
        )
