"""A small network, and a task that it can learn."""

import torch
from torch import nn


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Linear(8, 21), nn.LayerNorm(21), nn.Tanh(), nn.Linear(21, 3)
    return nn.Sequential(*layers).to(dtype)


def batch(seed, size=16):
    inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3] * inputs[:, 3:6].sigmoid()


def loss_on(model, seed, size=16):
    inputs, wanted = batch(seed, size)
    dtype = next(model.parameters()).dtype
    return nn.functional.mse_loss(model(inputs.to(dtype)).float(), wanted)


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_on(model, seed).backward()
        optimizer.step()
    return model


def weights(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])
