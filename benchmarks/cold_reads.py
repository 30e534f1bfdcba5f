"""A 96³ crop of a 400 x 400 x 300 scan and its label, from files of which no page is in memory."""

import gc
import os
import statistics
import tempfile
import time
from pathlib import Path

import blosc2
import nibabel
import numpy as np
import psutil
import torch
from monai import data as D
from monai import transforms as T

from common import KEYS, Figure, template
from epochwise import SharedCache, SharedCacheDataset
from epochwise.cache.shared import handle_of

SIZE, CROP, READS = (400, 400, 300), 96, 15
CROPS = {
    "random": lambda: T.RandSpatialCropd(KEYS, CROP),
    "label-guided": lambda: T.RandCropByPosNegLabeld(KEYS, "label", CROP, image_key="image"),
}


def write_scan(folder):
    """The template at the size of a CT scan, with the noise of one, and normalised."""

    def resized(kind):
        voxels = torch.from_numpy(nibabel.load(template(kind)).get_fdata(dtype=np.float32))
        return torch.nn.functional.interpolate(voxels[None, None] / voxels.max(), SIZE, mode="trilinear")[0].numpy()

    units = np.round(resized("t1") * 1000 + np.random.default_rng(0).standard_normal(SIZE, np.float32) * 10)
    scan = {"image": (units - units.mean()) / units.std(), "label": (resized("gm") > 0.5).astype(np.float32)}
    for key, voxels in scan.items():
        np.save(folder / f"{key}.npy", voxels)
    return scan


def in_chunks(folder, scan):
    """As nnU-Net stores a case: zstd at level 8, blocks that fit 32 KB, and a list of foreground voxels."""
    folder.mkdir()
    stored = {"image": (np.float32, (16, 16, 16), (80, 64, 64)), "label": (np.int16, (32, 16, 16), (96, 80, 80))}
    for key, (dtype, blocks, chunks) in stored.items():
        layout = {"blocks": (1, *blocks), "chunks": (1, *chunks), "cparams": {"codec": blosc2.Codec.ZSTD, "clevel": 8}}
        blosc2.asarray(scan[key].astype(dtype), urlpath=str(folder / key), **layout)
    blosc2.set_nthreads(1)
    random = np.random.default_rng(0)
    np.save(folder / "voxels.npy", random.choice(np.argwhere(scan["label"][0]), 10_000))

    def read(kind):
        corner = random.integers(0, np.array(SIZE) - CROP + 1)
        if kind == "label-guided" and random.random() < 0.5:
            corner = np.clip(random.choice(np.load(folder / "voxels.npy")) - CROP // 2, 0, np.array(SIZE) - CROP)
        window = (slice(None), *(slice(each, each + CROP) for each in corner))
        files = (blosc2.open(str(folder / key), mode="r", mmap_mode="r", dparams={"nthreads": 1}) for key in KEYS)
        return [torch.from_numpy(each[window]).float() for each in files]

    return read


def cold(folder, read):
    """The bytes that come from the disk, the seconds, and the CPU's seconds."""
    gc.collect()
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return spent(read)


def spent(read):
    def now():
        return np.array([psutil.Process().io_counters().read_bytes, time.perf_counter(), time.process_time()])

    began = now()
    read()
    return now() - began


def compare(folder, kind, chunks):
    def pipeline():
        return T.Compose([T.LoadImaged(KEYS), CROPS[kind]()]).set_random_state(0)

    def from_ours():
        return D.list_data_collate([ours[0]])

    def in_a_new_job():
        cache.close()  # What the job knows about checksums goes with it.
        handle_of(cache).join_job()
        cache.stats()  # Opening the cache is no part of a read.
        return cold(folder / kind, from_ours)

    files = [{key: str(folder / f"{key}.npy") for key in KEYS}]
    persistent = D.PersistentDataset(files, pipeline(), folder / "persistent")
    with SharedCache(directory=folder / kind) as cache:
        ours = SharedCacheDataset(files, pipeline(), cache)
        ours.warm(0, progress=False)
        ours[0], persistent[0]
        contenders = {
            "`SharedCache` on disk": in_a_new_job,
            "`blosc2`": lambda: cold(folder / "chunks", lambda: chunks(kind)),
            "`PersistentDataset`": lambda: cold(folder / "persistent", lambda: D.list_data_collate([persistent[0]])),
        }
        rounds = [[each() for each in contenders.values()] for _ in range(READS)]
    for name, results in zip(contenders, zip(*rounds)):
        size, seconds, cpu = (statistics.median(each) for each in zip(*results))
        yield Figure(f"{name}, {kind} crop: bytes read against the crop's", size / (2 * 4 * CROP**3), "x")
        yield Figure("Its time", seconds * 1000, "ms")
        yield Figure("Its CPU time", cpu * 1000, "ms")


def measure():
    # The folder must be on a disk, which /tmp often is not.
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        chunks = in_chunks(folder / "chunks", write_scan(folder))
        for kind in CROPS:
            yield from compare(folder, kind, chunks)
