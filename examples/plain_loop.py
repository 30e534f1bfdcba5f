"""The MRI job as a plain loop, in the style of MONAI's tutorials.

    python examples/plain_loop.py
    torchrun --standalone --nproc_per_node 2 examples/plain_loop.py

Stop it and start it again, on any number of ranks: it goes on from the checkpoint in --out.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from monai.data import DataLoader, Dataset
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.utils import set_determinism
from torch.nn.parallel import DistributedDataParallel

import epochwise
from mri_data import WINDOW, augmentation, find_cases, loading, start_ranks

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--datalist", type=Path, help="a Decathlon-style JSON list (default: the ICBM152 slabs)")
parser.add_argument("--classes", type=int, help='background included (default: the datalist\'s "labels")')
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--out", type=Path, default=Path("runs/plain"))


def main(args):
    rank, ranks, device = start_ranks()
    set_determinism(0)
    train_files, val_files, classes = find_cases(args)
    unet = UNet(3, 1, classes, channels=(16, 32, 64), strides=(2, 2), num_res_units=1).to(device)
    model = DistributedDataParallel(unet) if ranks > 1 else unet
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    loss_function, dice_metric = DiceCELoss(to_onehot_y=True, softmax=True), DiceMetric(include_background=False)

    train_ds, val_ds = Dataset(train_files, loading() + augmentation()), Dataset(val_files, loading())
    train_loader = DataLoader(train_ds, batch_size=max(2 // ranks, 1), shuffle=True, num_workers=1)
    train_loader = epochwise.prepare(train_loader, network=model, cache=True)
    val_loader = epochwise.prepare(DataLoader(val_ds), uneven="free", cache=True)

    train_loader.resume(args.out, parts={"optimizer": optimizer})

    with train_loader, val_loader:
        for epoch in train_loader.epochs(args.epochs):
            model.train()
            for batch in train_loader:
                optimizer.zero_grad()
                loss = loss_function(model(batch["image"].to(device)), batch["label"].to(device))
                loss.backward()
                optimizer.step()
                train_loader.step_loss(loss)  # The report then has the epoch's mean.

            model.eval()
            dice_metric.reset()
            with torch.no_grad():
                for batch in val_loader:
                    labels = sliding_window_inference(batch["image"].to(device), WINDOW, 1, model).argmax(1, True)
                    dice_metric(one_hot(labels, classes), one_hot(batch["label"].to(device), classes))
            dice = val_loader.gather(dice_metric).aggregate().item()

            if rank == 0:
                print(f"epoch {epoch:2}  Dice {dice:.4f}  {train_loader.report}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(parser.parse_args())
