"""A transformer layer's forward and backward pass on the CPU and on the Ascend simulator, beside eager."""

import torch

from tilewright.torch_backend import record

layer = torch.nn.TransformerEncoderLayer(32, nhead=2, dim_feedforward=64, dropout=0.0, batch_first=True)
x, wanted = torch.randn(2, 2, 8, 32)


def gradients(model):
    loss = (model(x) - wanted).square().mean()
    return torch.autograd.grad(loss, list(layer.parameters()))


for target in ("cpu", "ascend950"):
    compiled = torch.compile(layer, backend="tilewright", options={"target": target})
    with record() as report:
        torch.testing.assert_close(gradients(compiled), gradients(layer))
    print(f"{target}: the gradients match eager's\n{report}\n")
