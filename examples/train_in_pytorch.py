"""Train a PyTorch model that has a TE operator inside it.

python examples/train_in_pytorch.py
"""

import torch
from custom_operators import dense_swish

import tvmops

fused_layer = tvmops.to_torch(dense_swish)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2, 64))
        self.bias = torch.nn.Parameter(torch.randn(64))
        self.head = torch.nn.Linear(64, 1)

    def forward(self, x):
        return self.head(fused_layer(x, self.weight, self.bias))


def train():
    """Fits sin(x * y), and returns the loss before and after."""
    torch.manual_seed(0)
    model, points = Model(), torch.rand(256, 2) * 3 - 1.5
    torch.library.opcheck(fused_layer, (points, model.weight, model.bias))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(300):
        loss = torch.nn.functional.mse_loss(model(points), points.prod(1, keepdim=True).sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[0], losses[-1]


if __name__ == "__main__":
    print("opcheck passed, and the loss fell from {:.3f} to {:.5f}".format(*train()))
