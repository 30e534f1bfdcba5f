"""Measures how far rounding takes two runs of one job apart. Run it by `torchrun --nproc_per_node 2 docs/drift.py`."""

import argparse

import torch
import torch.distributed as dist
from monai.data import DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import epochwise

GLOBAL_BATCH_SIZE = 4


def train(dtype, steps, *, alone, reverse=False):
    """Returns the weights and the loss over all records after each number of steps in `steps`."""
    torch.manual_seed(0)
    labels = (torch.nn.functional.avg_pool2d(torch.randn(39, 1, 20, 20), 5, stride=1) > 0).to(dtype)
    images = labels + torch.randn(labels.shape).to(dtype)
    unet = UNet(2, 1, 1, channels=(8, 16, 32), strides=(2, 2)).to(dtype)
    network = unet if alone else DistributedDataParallel(unet)
    optimizer, loss = torch.optim.Adam(network.parameters(), lr=0.01), DiceCELoss(sigmoid=True)
    batch_size = GLOBAL_BATCH_SIZE // (1 if alone else dist.get_world_size())
    loader = DataLoader(torch.utils.data.TensorDataset(images, labels), batch_size=batch_size, shuffle=True)
    found = {}
    with epochwise.prepare(loader, network=network, local=alone, seed=0, epoch_length=max(steps)) as loader:
        for step, (image, label) in enumerate(loader, start=1):
            if reverse:  # The same samples in another order: only the rounding of sums changes.
                image, label = image.flip(0), label.flip(0)
            optimizer.zero_grad()
            loss(network(image), label).backward()
            optimizer.step()
            if step in steps:
                with torch.no_grad():
                    found[step] = parameters_to_vector(unet.parameters()), loss(unet(images), labels).item()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", type=int, default=[1, 10, 100, 1000])
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    for dtype in (torch.float64, torch.float32):
        together = train(dtype, steps, alone=False)
        if dist.get_rank() == 0:
            alone, reordered = train(dtype, steps, alone=True), train(dtype, steps, alone=True, reverse=True)
            for step, (weights, loss) in alone.items():
                ranks, order = ((run[step][0] - weights).norm() / weights.norm() for run in (together, reordered))
                print(
                    f"{dtype} step {step}: ranks {ranks:.0e}, reversed {order:.0e}, "
                    f"loss {loss:.4f} alone and {together[step][1]:.4f} on ranks"
                )
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
