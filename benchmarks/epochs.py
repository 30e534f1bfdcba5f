"""Whole warm epochs through an engine, on the pipelines that the model zoo uses. A batch is 2 records of 4 crops."""

import functools
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
import torchio
from ignite.engine import Engine
from monai import data as D
from monai import transforms as T

from common import KEYS, Figure, interleaved, loading, template, timed
from epochwise import PipelineHandler, SharedCache

RECORDS, VISITS, SIZE, SAMPLES = 4, 6, (96, 96, 96), 4  # an epoch comes to each record several times
CROPS = {
    "pos/neg crop": lambda **more: T.RandCropByPosNegLabeld(
        KEYS, "label", SIZE, 1, 1, SAMPLES, image_key="image", **more
    ),
    "class crop": lambda **more: T.RandCropByLabelClassesd(
        KEYS, "label", SIZE, num_classes=3, num_samples=SAMPLES, **more
    ),
}
STORED = {
    "pos/neg crop": (
        T.FgBgToIndicesd("label", image_key="image"),
        {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"},
    ),
    "class crop": (T.ClassesToIndicesd("label", num_classes=3), {"indices_key": "label_cls_indices"}),
}
LARGE = (160, 192, 144)


def write_label(folder):
    """0 for background, 1 for grey matter, 2 for white matter."""
    grey, white = (nibabel.load(template(kind)).get_fdata(dtype=np.float32) for kind in ("gm", "wm"))
    grey, white = grey / grey.max(), white / white.max()
    tissue = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)
    nibabel.save(nibabel.Nifti1Image(tissue, nibabel.load(template("t1")).affine), Path(folder, "label.nii.gz"))
    return [{"image": str(template("t1")), "label": f"{folder}/label.nii.gz", "id": each} for each in range(RECORDS)]


def steps_of(name, tuned=False):
    if name in CROPS:
        stored, keys = STORED[name] if tuned else (None, {})
        return [*loading(), *[stored] * tuned, CROPS[name](**keys), T.RandShiftIntensityd("image", 0.1, prob=0.5)]
    flips = [T.RandFlipd(KEYS, 0.5, axis) for axis in range(3)]
    return [*loading(), T.RandSpatialCropd(KEYS, LARGE), *flips, T.NormalizeIntensityd("image", nonzero=True)]


def epoch_of(loader, *handlers):
    engine = Engine(lambda engine, batch: None)
    for handler in handlers:
        handler.attach(engine)
    engine.run(loader)
    return functools.partial(timed, lambda: engine.run(loader))


def loader_of(dataset, workers):
    order = [*range(RECORDS)] * VISITS
    return D.DataLoader(dataset, batch_size=2, sampler=order, num_workers=workers, persistent_workers=workers > 0)


def queue_of(name, volumes, workers):
    subjects = [
        torchio.Subject(
            image=torchio.ScalarImage(tensor=each["image"].as_tensor()),
            label=torchio.LabelMap(tensor=each["label"].as_tensor()),
        )
        for each in volumes
    ]
    chances = {0: 1, 1: 1, 2: 1} if name == "class crop" else {0: 2, 1: 1, 2: 1}
    sampler = torchio.LabelSampler(SIZE, "label", chances) if name in CROPS else torchio.UniformSampler(LARGE)
    after = None if name in CROPS else torchio.Compose([torchio.RandomFlip((0, 1, 2)), torchio.ZNormalization()])
    samples = SAMPLES if name in CROPS else 1
    queue = torchio.Queue(torchio.SubjectsDataset(subjects, after), 16, samples, sampler, num_workers=workers)
    epoch = epoch_of(torchio.SubjectsLoader(queue, batch_size=2 * samples))
    return lambda: epoch() * VISITS


def floor_of(name, volumes):
    """Only copying the cropped voxels into a batch that exists."""
    size, samples = (SIZE, SAMPLES) if name in CROPS else (LARGE, 1)
    batch, draw = {key: torch.zeros(2 * samples, 1, *size) for key in KEYS}, np.random.RandomState(0)
    plain = [{key: each[key].as_tensor() for key in KEYS} for each in volumes] * VISITS

    def copy():
        for index, volume in enumerate(plain):
            for sample in range(samples):
                starts = [draw.randint(whole - part) for whole, part in zip(volume["image"].shape[1:], size)]
                window = (slice(None), *(slice(start, start + part) for start, part in zip(starts, size)))
                for key in KEYS:
                    batch[key][index % 2 * samples + sample].copy_(volume[key][window])

    return functools.partial(timed, copy)


def compare(name, data, rounds=5):
    stock = D.CacheDataset(data, steps_of(name), progress=False)
    tuned = D.CacheDataset(data, steps_of(name, tuned=True), progress=False, copy_cache=False)
    for workers in (0, 2):
        with SharedCache() as cache:
            contenders = {
                "CacheDataset": epoch_of(loader_of(stock, workers)),
                "hand-tuned MONAI": epoch_of(loader_of(tuned, workers)),
                "TorchIO": queue_of(name, stock._cache, workers),
                "epochwise": epoch_of(
                    loader_of(D.Dataset(data, steps_of(name)), workers), PipelineHandler(cache=cache, warn_after=None)
                ),
                "floor": floor_of(name, stock._cache),
            }
            times = interleaved(contenders, rounds)
            held = cache.stats()["bytes"] / RECORDS / sum(stock._cache[0][key].nbytes for key in KEYS)
            del contenders
        yield workers, {who: 1000 * seconds / RECORDS / VISITS for who, seconds in times.items()}, held


def first_epoch(data, cached):
    with SharedCache(max_bytes=2**32) as cache:
        engine = Engine(lambda engine, batch: None)
        if cached:
            PipelineHandler(cache=cache).attach(engine)
        return timed(lambda: engine.run(D.DataLoader(D.Dataset(data, steps_of("pos/neg crop")), batch_size=2)))


def measure():
    with tempfile.TemporaryDirectory() as folder:
        data = write_label(folder)
        for name in (*CROPS, "large crop"):
            for workers, ms, held in compare(name, data):
                yield from (Figure(f"{name}, {workers} workers: {who}", each, "ms") for who, each in ms.items())
                if workers:
                    yield Figure(f"{name}: bytes cached, against CacheDataset", held, "x")
        first = interleaved({cached: functools.partial(first_epoch, data, cached) for cached in (False, True)}, 7)
    yield Figure("First epoch against no cache", first[True] / first[False], "x")
