"""A UNet learns grey and white matter from a stream of MRI slabs, on any number of ranks.

    torchrun --standalone --nproc_per_node 2 examples/mri_segmentation.py

Any number of workers, and any number of ranks that divides --batch-size, trains the same model.
So does stopping it at any moment and adding --resume. Under torchrun --max_restarts it comes back by itself.
"""

import argparse
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Events
from ignite.handlers import ProgressBar
from matplotlib.figure import Figure
from monai import transforms as T
from monai.data import DataLoader
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import LrScheduleHandler, MeanDice, ValidationHandler, from_engine
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism
from torch.nn.parallel import DistributedDataParallel

import epochwise
from mri_data import WINDOW, augmentation, find_cases, loading, start_ranks


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--datalist", type=Path, help="a Decathlon-style JSON list (default: the ICBM152 slabs)")
    parser.add_argument("--classes", type=int, help='background included (default: the datalist\'s "labels")')
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2, help="records per step, over all ranks")
    parser.add_argument("--workers", type=int, default=1, help="per rank")
    parser.add_argument("--out", type=Path, default=Path("runs/mri"))
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in --out, if there is one")
    return parser.parse_args()


def save_picture(evaluator, network, case, path):
    volume = T.Compose(loading())(case)
    with torch.no_grad():
        prediction = evaluator.inferer(volume["image"][None].to(evaluator.state.device), network.eval())[0].argmax(0)
    panels = {"Scan": volume["image"][0], "Label": volume["label"][0], "Prediction": prediction.cpu()}
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(1, 3), panels.items()):
        style = {"cmap": "gray"} if title == "Scan" else {"cmap": "viridis", "vmin": 0, "vmax": volume["label"].max()}
        axes.imshow(panel[..., panel.shape[-1] // 2].T, origin="lower", **style)
        axes.set_title(title)
        axes.axis("off")
    figure.savefig(path, dpi=100)


def main():
    args = arguments()
    rank, ranks, device = start_ranks()
    set_determinism(0)
    if rank == 0 and not args.resume and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        for old in args.out.glob("checkpoints/resume*.pt"):
            old.unlink()
    training, validation, classes = find_cases(args)

    def loader(cases, steps, batch_size, shuffle=0):
        stream = epochwise.Stream(lambda: iter(cases), T.Compose(steps), shuffle=shuffle)  # it has no length
        return DataLoader(stream, batch_size=batch_size, num_workers=args.workers, persistent_workers=args.workers > 0)

    channels = len(T.Compose(loading())(training[0])["image"])
    unet = UNet(
        3, channels, classes, channels=(16, 32, 64), strides=(2, 2), num_res_units=1, norm="batch", dropout=0.05
    ).to(device)
    network = DistributedDataParallel(unet) if ranks > 1 else unet
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    evaluator = SupervisedEvaluator(
        device,
        loader(validation, loading(), 1),
        network,
        inferer=SlidingWindowInferer(WINDOW),
        postprocessing=T.AsDiscreted(("pred", "label"), argmax=(True, False), to_onehot=classes),
        key_val_metric={"dice": MeanDice(include_background=False, output_transform=from_engine(["pred", "label"]))},
        val_handlers=[epochwise.PipelineHandler(cache=True)],
    )
    trainer = SupervisedTrainer(
        device,
        args.epochs,
        loader(training, loading() + augmentation(), max(args.batch_size // ranks, 1), shuffle=64),
        network,
        optimizer,
        DiceCELoss(to_onehot_y=True, softmax=True, batch=True),
        decollate=False,
        train_handlers=[
            epochwise.PipelineHandler(cache=True, invariant=True),
            # With other --epochs, a new cosine begins. The old one would go on from its last rate, which may be 0.
            epochwise.ResumeHandler(args.out / "checkpoints", fresh=["scheduler"]),
            LrScheduleHandler(scheduler, print_lr=False),
            ValidationHandler(1, evaluator),
        ],
    )

    began = time.monotonic()
    if rank == 0:
        bar = ProgressBar(disable=None)  # tqdm then shows it on a terminal only.
        bar.attach(trainer, output_transform=lambda _: {"loss": float(trainer.state.step_loss)})

        @trainer.on(Events.EPOCH_COMPLETED)
        def show_epoch():
            report = {name: round(value, 2) for name, value in trainer.state.data_report.items()}
            dice, seconds = evaluator.state.metrics["dice"], time.monotonic() - began
            print(f"epoch {trainer.state.epoch:2}  {seconds:3.0f} s  Dice {dice:.4f}  {report}", flush=True)

    trainer.run()
    if rank == 0:
        save_picture(evaluator, unet, validation[len(validation) // 2], args.out / "prediction.png")
        print(f"Saved {args.out / 'prediction.png'}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="monai")  # notices about its own future defaults
    try:
        main()
    except (ValueError, epochwise.EpochwiseError) as error:
        sys.exit(f"error: {error}")
