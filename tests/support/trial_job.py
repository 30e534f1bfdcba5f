"""A user's script for `epochwise verify`. It is right, unless its arguments name faults or other shapes."""

import functools
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, Dataset, list_data_collate
from monai.engines import SupervisedTrainer
from monai.losses import ContrastiveLoss, DiceLoss
from torch import nn

import epochwise

has = set(sys.argv[1:]).__contains__
out = Path(next((each[4:] for each in sys.argv if each.startswith("out=")), "out"))


def load(number):
    side = 8 + 2 * (number % 3) * has("padding")
    image = torch.rand(1, side, 8, generator=torch.Generator().manual_seed(number))
    return {"image": image, "label": (image > 0.1 + number % 5 / 6).float()}


class AddNoise(T.RandomizableTransform):
    def __call__(self, record):
        generator = np.random.default_rng() if has("unseeded") else self.R
        return record | {"image": record["image"] + generator.normal(0, 0.1)}


def collate(items):
    side = max(each["image"].shape[1] for each in items)
    return list_data_collate(list(map(T.SpatialPadd(["image", "label"], (side, 8)), items)))


def loss_function():
    if has("contrastive"):
        contrastive = ContrastiveLoss()
        return lambda output, label: contrastive(output.flatten(1), label.flatten(1))
    if has("own-dice"):
        return lambda output, label: -(output.sigmoid() * label).sum() / (output.sigmoid() + label).sum()
    if has("sum"):
        return nn.MSELoss(reduction="sum")
    return DiceLoss(sigmoid=True, batch=has("dice"))


if not has("no-group"):
    dist.init_process_group("gloo")
if not has("no-seed"):
    torch.manual_seed(0)
out.mkdir(exist_ok=True)
with open(out / "pids", "a") as file:
    print(os.getpid(), file=file)
layers = [nn.Conv2d(1, 4, 3, padding=1), *[nn.BatchNorm2d(4)] * has("norm"), nn.ReLU()]
layers += [*[nn.Dropout(0.2)] * has("dropout"), nn.Conv2d(4, 1, 1)]
if has("flat-norm"):
    layers += [nn.Flatten(), nn.BatchNorm1d(64), nn.Unflatten(1, (1, 8, 8))]
plain = nn.Sequential(*layers)
network = (
    nn.parallel.DistributedDataParallel(plain) if int(os.environ["WORLD_SIZE"]) > 1 and not has("no-ddp") else plain
)
optimizer = torch.optim.Adam(network.parameters(), 0.01 * (dist.get_world_size() if has("scaled-rate") else 1))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)
average = torch.optim.swa_utils.AveragedModel(plain)
shadow = {name: each.clone() for name, each in plain.state_dict().items()}
loss = epochwise.GlobalLoss(loss_function()) if has("global") else loss_function()

records = [int(each) for each in set(map(str, range(1000)))] if has("set") else list(range(1000))
transforms = T.Compose([T.Lambda(load), AddNoise(), T.RandFlipd(["image", "label"], 0.5)])
dataset = (CacheDataset if has("eager") else Dataset)(records, transforms)
loader = DataLoader(dataset, batch_size=4, shuffle=True, collate_fn=collate, num_workers=int(has("workers")))
options = {"invariant": has("invariant"), "reduction": "sum" if has("reduction") else None, "seed": 0}
options |= {"cache": has("disk") and epochwise.SharedCache(directory="cache"), "presharded": has("presharded")}
options |= {"epoch_length": 250 if has("length") else None}

if has("engine"):
    handlers = [epochwise.PipelineHandler(**options), epochwise.ResumeHandler("checkpoints")]
    SupervisedTrainer("cpu", 1000, loader, network, optimizer, loss, train_handlers=handlers).run()
    sys.exit()
folder = f"checkpoints-{time.time()}" if has("dated") else "checkpoints"
if has("stock-training"):
    loss(plain(load(0)["image"][None]), load(0)["label"][None]).backward()
    optimizer.step()
    for batch in epochwise.prepare(loader, uneven="free", seed=0):
        plain(batch["image"])
    sys.exit()
if has("inference"):
    loader, means = epochwise.prepare(loader, uneven="free", network=plain), []
    loader.resume(folder, every=100, parts={"means": means})
    for batch in loader:
        means += [each.mean().item() for each in plain(batch["image"])]
    print(loader.gather(means))
    sys.exit()
if not has("stock"):
    loader = epochwise.prepare(loader, network=network, **options)
    validation = epochwise.prepare(
        DataLoader(Dataset(range(1000), load), batch_size=1 if has("padding") else 2), uneven="free"
    )
    if has("sized"):
        stock = DataLoader(dataset, batch_size=4, sampler=torch.utils.data.DistributedSampler(dataset))
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=len(loader) + len(stock))
    parts = {"optimizer": optimizer, "scheduler": scheduler, "average": average, "shadow": shadow}
    if has("plateau"):
        parts["plateau"] = plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    loader.resume(folder, parts={name: each for name, each in parts.items() if not has(f"no-{name}")})
    for batch in validation if has("sanity") else ():  # Without DDP, Lightning calls only the layers of its module.
        with torch.no_grad():
            functools.reduce(lambda x, layer: layer(x), plain if network is plain else [network], batch["image"])
    if has("look"):
        next(iter(loader)), next(iter(validation))
for epoch in () if has("stock") else loader.epochs(1000):
    network.train()
    total = 0.0
    for number, batch in enumerate(loader, 1):
        if has("closure"):
            optimizer.zero_grad()
            optimizer.step(lambda batch=batch: loss(network(batch["image"]), batch["label"]).backward())
            continue
        with torch.autocast("cpu", enabled=has("autocast")):
            parts = batch["image"].split(1) if has("windows") else [batch["image"]]
            output = torch.cat(list(map(network, parts)))
        (value := loss(output.float(), batch["label"])).backward()
        if has("plateau"):
            total += value.item()
            loader.step_loss(value)
        if has("hang"):
            (out / "hangs").touch()
            time.sleep(100)
        if has("fail") and dist.get_rank() == 1:
            raise ValueError("this rank has failed")
        if has("accumulate") and number % 4:
            continue
        if has("cleared"):
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(plain)
        for name, each in plain.named_parameters():
            shadow[name].lerp_(each.detach(), 0.1)
    scheduler.step()
    if has("plateau"):
        plateau.step(total if has("own-loss") else loader.report["loss"])
    if epoch % (4 if has("rare") else 500 if has("late") else 1) == 0:
        network.eval()
        with torch.no_grad():
            means = [each.mean().item() for batch in validation for each in network(batch["image"])]
        assert not has("sized") or len(validation) == -(-len(means) // 2)  # Lightning relies on that.
        print(validation.gather([each + int(os.environ["RANK"]) * has("score") for each in means]))
