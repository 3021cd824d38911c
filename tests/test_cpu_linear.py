import copy
import platform

import pytest
import torch

from skyrl_verifiers.backends.local import cpu_linear

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86 only")


def outputs_and_gradients(layer, inputs):
    inputs = inputs.clone().requires_grad_()
    outputs = layer(inputs)
    return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *layer.parameters()])


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("processor", "replaced"), [("AMD EPYC 9R14", True), ("Intel Xeon 2.60GHz", False)])
def test_a_layer_gives_the_same_values_and_gradients_on_each_make_of_processor(monkeypatch, processor, replaced, bias):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": processor}, raising=False)
    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(256, 384, bias=bias), torch.randn(3, 5, 256)
    tuned = copy.deepcopy(plain)

    cpu_linear.speed_up(tuned)

    assert ("forward" in vars(tuned)) == replaced
    torch.testing.assert_close(outputs_and_gradients(tuned, inputs), outputs_and_gradients(plain, inputs))
