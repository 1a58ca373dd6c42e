import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 24)
        self.down = nn.Linear(12, 8)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return x + self.down(torch.sigmoid(gate) * up)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, keep):
        for block in self.blocks:
            x = block(x)
        return {"frames": x, "pooled": torch.where(keep[..., None], x, 0).sum(1)}


def build(config):
    return Net()
