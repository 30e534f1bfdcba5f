"""The network, loss and optimizer that a job and its replay share. Nothing here knows epochwise."""

from collections import OrderedDict

import torch
from monai.losses import DiceCELoss

DROPOUT = 0.25
VALIDATION_INTERVAL = 5  # steps


def network_for(plan):
    """With `invariant`, it has the layers that depend on how a batch is split."""
    layers = OrderedDict(first=torch.nn.Conv3d(1, 3, 1, bias=False))
    if plan.invariant:
        layers["norm"] = torch.nn.BatchNorm3d(3)
        layers["dropout"] = torch.nn.Dropout(DROPOUT)
    layers["activation"] = torch.nn.Tanh()
    layers["last"] = torch.nn.Conv3d(3, 1, 1)
    network = torch.nn.Sequential(layers).double()
    generator = torch.Generator().manual_seed(1)
    for parameter in network.parameters():
        parameter.detach().uniform_(-1, 1, generator=generator)
    return network


def loss_for(plan):
    return DiceCELoss(sigmoid=True, batch=True) if plan.invariant else torch.nn.BCEWithLogitsLoss()


def optimizer_for(network):
    return torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)


def scheduler_for(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def thinned(batch, *_):
    """The network's input and target. Batches have their real size, but it sees only a few of their voxels."""
    image, label = (batch[key].as_subclass(torch.Tensor)[..., ::8, ::8, :2].double() for key in ("image", "label"))
    return image / 100, label.clamp(max=1)


def flattened(state):
    return torch.cat([each.double().flatten() for each in state.values()])
