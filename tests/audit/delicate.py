"""Losses whose gradients 16 bits spoil in silence. Each gives a model and its loss of a batch."""

import torch
import torch.nn.functional as F
from torch import nn


def net(outputs, offset=None):
    model = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, outputs))
    if offset:
        nn.init.constant_(model[2].bias, offset)
    return model


def covariance_from_moments():
    model = net(4)

    def loss(x):
        z = model(x) + 30
        mean = z.mean(0, keepdim=True)
        return (z.T @ z / len(z) - mean.T @ mean).square().sum()  # here

    return model, loss


def temporal_difference():
    model = net(1, offset=400.0)
    return model, lambda x: F.mse_loss(model(x), model(x.roll(1, 0)).detach())


def logits_with_an_offset():
    model = net(300, offset=3000.0)
    model[2].weight.data *= 20
    return model, lambda x: F.cross_entropy(model(x), (x[:, 0].abs() * 50).long())


def log_determinant():
    model = net(12)
    features = lambda x: model(x[:, :2].repeat(1, 4))  # noqa: E731
    return model, lambda x: torch.logdet(features(x).T @ features(x) + 1e-4 * torch.eye(12))


def raw_features_before_batch_norm():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8))
    return model, lambda x: F.mse_loss(model(x + 2000), x)


def kernel_matrix():
    model = net(3)

    def loss(x):
        z = 8 * model(x)
        return torch.linalg.cholesky(z @ z.T + 0.01 * torch.eye(len(x))).diagonal().log().sum()

    return model, loss


def tiny_inputs():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.LayerNorm(8, eps=1e-30))
    return model, lambda x: F.mse_loss(model(1e-8 * x), x)


def faint_attention_head():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu")
    model = nn.ModuleList([net(8), layer])

    def loss(x):
        hidden = model[0](x)
        return 1e3 * F.mse_loss(hidden, x) + 1e-9 * F.mse_loss(layer(hidden), x)

    return model, loss


def faint_convolution():
    model = nn.ModuleList([net(8), nn.Sequential(nn.Conv1d(8, 4, 3), nn.Conv1d(4, 4, 3, 2))])
    return model, lambda x: 1e3 * model[0](x).square().mean() + 1e-9 * model[1](x.T).square().mean()


def likelihood_near_one():
    """The error in bf16 is in the millions."""
    model = net(4, offset=9.0)
    shares = torch.full((4, 1), 0.25)
    return model, lambda x: -(1 - model(x).sigmoid() @ shares).clamp_min(1e-12).pow(-0.5).mean()


def tiny_attention_values():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, eps=1e-30))

    def loss(x):
        q = model[0](x)[None, None]
        mixed = F.scaled_dot_product_attention(q, q, 1e-8 * x[None, None])
        return F.mse_loss(model[1](mixed)[0, 0], x.flip(0))

    return model, loss
