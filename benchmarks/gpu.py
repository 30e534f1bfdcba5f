"""How busy four jobs from MONAI's tutorials keep the GPU, and how much CPU time their workers take.

Without a GPU it runs on the CPU, on smaller data. That shows that it works, and measures nothing.
"""

import argparse
import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import nibabel
import numpy as np
import psutil
import torch
from monai import data as D
from monai import transforms as T
from monai.losses import DiceLoss
from monai.networks import nets

import epochwise

KEYS = ("image", "label")
OURS, STOCK, FAST = "epochwise", "CacheDataset", "fast recipe"
WORKERS = 2


@dataclass
class Job:
    name: str
    records: list
    fixed: Callable[[], list]  # the deterministic start of the pipeline
    random: Callable[[dict], list]  # Its argument has the options with which the fast recipe finds its stored indices.
    network: Callable[[], torch.nn.Module]
    loss: torch.nn.Module
    batch: int


def write_scans(folder, name, size, channels, count):
    image, label = D.create_test_image_3d(*size, 8, min(size) // 5, 2, 0.2, 1, random_state=np.random.RandomState(0))
    volumes = {"image": np.stack([image] * channels, -1) if channels > 1 else image, "label": label.astype(np.uint8)}
    files = {key: f"{folder}/{name}_{key}.nii" for key in KEYS}
    for key in KEYS:
        nibabel.save(nibabel.Nifti1Image(volumes[key], np.eye(4)), files[key])
    return [files | {"id": number} for number in range(count)]


def write_slices(folder, count):
    draw = np.random.RandomState(0)
    for number in range(count):
        np.save(f"{folder}/{number}.npy", draw.rand(64, 64).astype(np.float32))
    return [{"image": f"{folder}/{number}.npy", "label": number % 6} for number in range(count)]


def jobs(folder, is_small):
    """Each epoch has 16 steps, or 6 if the jobs are small."""
    steps, cube, large, slices = (6, (32,) * 3, (32,) * 3, 8) if is_small else (16, (96,) * 3, (128,) * 3, 300)
    one = write_scans(folder, "one", (48,) * 3 if is_small else (224, 224, 160), 1, 2 * steps)
    four = write_scans(folder, "four", (48,) * 3 if is_small else (176, 176, 144), 4, 2 * steps)

    def load():
        return [T.LoadImaged(KEYS, ensure_channel_first=True), T.ScaleIntensityRanged("image", 0, 1, 0, 1, clip=True)]

    def crop(stored):
        return [T.RandCropByPosNegLabeld(KEYS, "label", cube, 1, 1, 4, image_key="image", **stored)]

    def affine(size, angles):
        return T.RandAffined(KEYS, size, 1, angles, scale_range=(0.1,) * 3, mode=("bilinear", "nearest"))

    def heavy(stored):
        noisy = [T.RandGaussianSmoothd("image", prob=1), T.RandGaussianNoised("image", 1)]
        return [T.RandSpatialCropd(KEYS, large), affine(large, (0.3,) * 3), *noisy]

    def unet():
        return nets.UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")

    dice = DiceLoss(to_onehot_y=True, softmax=True)
    yield Job("UNet, four 96³ crops", one, load, crop, unet, dice, 2)
    yield Job("The same with RandAffined", one, load, lambda x: [*crop(x), affine(cube, (0, 0, 0.2))], unet, dice, 2)
    yield Job("SegResNet, 128³, affine, smoothing, noise", four, load, heavy, lambda: nets.SegResNet(3, 16, 4), dice, 2)
    yield Job(
        "DenseNet121, 300 images, rotation, zoom",
        write_slices(folder, steps * slices),
        lambda: [T.LoadImaged("image", ensure_channel_first=True), T.ScaleIntensityd("image")],
        lambda _: [
            T.RandRotated("image", math.pi / 12, prob=0.5),
            T.RandFlipd("image", 0.5, 0),
            T.RandZoomd("image", 0.5),
        ],
        lambda: nets.DenseNet121(spatial_dims=2, in_channels=1, out_channels=6),
        torch.nn.CrossEntropyLoss(),
        slices,
    )


def stepper(job, device):
    """The step of MONAI's tutorials, under autocast. It reads its loss, so the host never runs ahead of the GPU."""
    network = job.network().to(device)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)

    def step(batch):
        image, label = (batch[key].as_subclass(torch.Tensor).to(device, non_blocking=True) for key in KEYS)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = job.loss(network(image), label)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@contextlib.contextmanager
def loader_of(who, job, device):
    options = {"batch_size": job.batch, "shuffle": True}
    workers = {"num_workers": WORKERS, "persistent_workers": True, **options}
    if who == OURS:
        loader = D.DataLoader(D.Dataset(job.records, [*job.fixed(), *job.random({})]), **workers)
        with epochwise.SharedCache() as cache, epochwise.prepare(loader, cache=cache, device=device) as prepared:
            yield prepared
    elif who == STOCK:
        dataset = D.CacheDataset(job.records, [*job.fixed(), *job.random({})], num_workers=4, progress=False)
        yield D.DataLoader(dataset, pin_memory=device.type == "cuda", **workers)
    else:  # as in MONAI's fast_training_tutorial
        is_guided = isinstance(job.random({})[0], T.RandCropByPosNegLabeld)
        stored = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"} if is_guided else {}
        steps = [*job.fixed(), *[T.FgBgToIndicesd("label", image_key="image")] * is_guided]
        steps += [T.EnsureTyped(KEYS, device=device, track_meta=False), *job.random(stored)]
        dataset = D.CacheDataset(job.records, steps, num_workers=4, progress=False, copy_cache=False)
        yield D.ThreadDataLoader(dataset, num_workers=0, **options)


def workers_seconds():
    return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))


def epochs(loader, step, seconds):
    """The steps in a second, and the workers' CPU time for a step, over whole epochs."""
    cpu, began, steps = workers_seconds(), time.perf_counter(), 0
    while not steps or time.perf_counter() - began < seconds:
        for batch in loader:
            step(batch)
            steps += 1
    return steps / (time.perf_counter() - began), (workers_seconds() - cpu) / steps


def measure(job, device, contenders, seconds):
    """Each turn is set against one on a resident batch just before it, so that a drift of the machine cancels."""
    step, shares, cpu = stepper(job, device), {}, {}
    for who in contenders:
        with loader_of(who, job, device) as loader:
            D.set_track_meta(who != FAST)
            for batch in loader if who == OURS else [next(iter(loader))]:
                step(batch)
            resident = [{key: batch[key].as_subclass(torch.Tensor).to(device) for key in KEYS}] * 4
            turns = [
                (epochs(resident, step, seconds / 2), epochs(loader, step, seconds))
                for _ in range(5 if who == OURS else 1)
            ]
            D.set_track_meta(True)
        del loader  # which ends its workers
        shares[who] = [100 * own[0] / best[0] for best, own in turns]
        cpu[who] = statistics.mean(own[1] for _, own in turns)
    ours = shares[OURS]
    cells = [
        job.name,
        f"{1000 / turns[0][0][0]:.0f} ms",
        f"{statistics.median(ours):.0f}% ({min(ours):.0f} to {max(ours):.0f})",
    ]
    cells += [f"{shares[who][0]:.0f}%" if who in shares else "" for who in (STOCK, FAST)]
    return [*cells, f"{cpu[STOCK] / cpu[OURS]:.0f} x" if STOCK in cpu else f"{1000 * cpu[OURS]:.1f} ms"]


def saved_in_workers(job):
    """With no step. Workers do the same for `device="cpu"` as for a GPU, so this needs none."""
    cpu = {}
    for who in (OURS, STOCK):
        with loader_of(who, job, torch.device("cpu")) as loader:
            for _ in loader if who == OURS else [next(iter(loader))]:
                pass
            cpu[who] = epochs(loader, lambda batch: None, 5)[1]
        del loader
    return [
        job.name,
        *(f"{1000 * cpu[who] / job.batch:.3g}" for who in (STOCK, OURS)),
        f"{cpu[STOCK] / cpu[OURS]:.0f} x",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="measure only epochwise")
    parser.add_argument("--workers", action="store_true", help="measure only the workers' CPU time, at full size")
    given, has_gpu = parser.parse_args(), torch.cuda.is_available()
    if given.workers:
        print(f"| ms of the workers' CPU time per record | `{STOCK}` | {OURS} | Gain |\n{'|---' * 4}|")
        with tempfile.TemporaryDirectory() as folder:
            for job in jobs(folder, is_small=False):
                print(f"| {' | '.join(saved_in_workers(job))} |", flush=True)
        return
    device = torch.device("cuda" if has_gpu else "cpu")
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name() if has_gpu else "There is no GPU, so these figures mean nothing.")
    print(f"| Job | Resident step | {OURS} | `{STOCK}` | Fast recipe | Workers' CPU time saved |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as folder:
        for job in jobs(folder, is_small=not has_gpu):
            cells = measure(job, device, [OURS] if given.alone else [OURS, STOCK, FAST], 1.5 if has_gpu else 0)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
