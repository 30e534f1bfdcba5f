"""What the MRI examples share: the ICBM152 template cut into slabs, Decathlon-style datalists, and the transforms.

The T1 template and its tissue maps are the ICBM 152 Nonlinear Symmetric 2009a atlas, as the nilearn package
ships it. It was made at the McConnell Brain Imaging Centre of the Montreal Neurological Institute, McGill
University (Fonov et al. 2009 and 2011; Collins et al. 1999).

    python examples/mri_data.py FOLDER     writes the slabs and their datalist
"""

import importlib.util
import json
import os
import sys
from pathlib import Path

import nibabel
import numpy as np
import torch
import torch.distributed as dist
from monai import transforms as T

import epochwise  # noqa: F401 (it makes "epochwise://" known to torch)

KEYS = ("image", "label")
CROP, WINDOW = (48, 48, 8), (160, 192, 8)
THICKNESS, FIRST_SLICE, SLABS = 8, 12, 17
VALIDATION_SLABS = (2, 6, 10, 14)  # which leaves 13 for training


def template(kind):
    """The path of the "t1" scan, or of the "gm" or "wm" tissue map."""
    nilearn = importlib.util.find_spec("nilearn")
    if nilearn is None:
        sys.exit("The MRI data comes with nilearn: pip install '.[demo]'")
    return Path(nilearn.origin).parent / f"datasets/data/mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"


def write_slabs(folder):
    """Returns the path of the datalist. Labels: 1 for grey matter, 2 for white matter."""
    folder = Path(folder)
    datalist = folder / "datalist.json"
    if datalist.exists():
        return datalist
    folder.mkdir(parents=True, exist_ok=True)
    scan = nibabel.load(template("t1"))
    grey, white = (nibabel.load(template(kind)).get_fdata(dtype=np.float32) for kind in ("gm", "wm"))
    grey, white = grey / grey.max(), white / white.max()
    tissue = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)
    volumes = {"image": scan.get_fdata(dtype=np.float32), "label": tissue}
    cases = {"training": [], "validation": []}
    for slab in range(SLABS):
        case = {key: f"slab{slab:02}_{key}.nii.gz" for key in volumes}
        start = FIRST_SLICE + slab * THICKNESS
        for key, volume in volumes.items():
            whole = nibabel.Nifti1Image(volume, scan.affine)
            nibabel.save(whole.slicer[18:178, 20:212, start : start + THICKNESS], folder / case[key])
        cases["validation" if slab in VALIDATION_SLABS else "training"].append(case)
    labels = {"0": "background", "1": "grey matter", "2": "white matter"}
    datalist.write_text(json.dumps({"labels": labels, **cases}, indent=2))
    return datalist


def read_datalist(path):
    """Returns the training cases, the validation cases and the number of classes, if the list names them.

    Paths count from the list's folder. Without a "validation" list, every fifth case is held out.
    """
    path = Path(path)
    try:
        listing = json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
    except (OSError, ValueError) as error:
        raise ValueError(f"The datalist {path} cannot be read: {error}") from error
    if not isinstance(listing, dict) or not listing.get("training"):
        raise ValueError(f'The datalist {path} needs a "training" list of {{"image": ..., "label": ...}} entries.')
    training = [_case(path, entry) for entry in listing["training"]]
    validation = [_case(path, entry) for entry in listing.get("validation") or ()]
    if not validation:
        validation, training = training[::5], [case for index, case in enumerate(training) if index % 5]
    if not training:
        raise ValueError(f"The datalist {path} needs at least two cases, one to train on and one to validate on.")
    return training, validation, _classes(listing.get("labels") or {})


def _classes(labels):
    """One more than the highest label. Lists map numbers to names or names to numbers, and may omit 0."""
    if not isinstance(labels, dict):
        return len(labels)
    numbers = [int(each) for each in (*labels, *labels.values()) if str(each).strip().isdecimal()]
    return max(numbers) + 1 if numbers else None


def _case(datalist, entry):
    if not isinstance(entry, dict) or not all(entry.get(key) for key in ("image", "label")):
        raise ValueError(f'Each entry of {datalist} needs an "image" and a "label", but one is {entry!r}.')
    return {key: _files(datalist, entry[key]) for key in ("image", "label")}


def _files(datalist, name):
    if isinstance(name, list):  # one file per channel
        return [_files(datalist, each) for each in name]
    path = (datalist.parent / Path(str(name).replace("\\", "/")).expanduser()).absolute()
    if not path.exists():
        raise ValueError(f"{path} does not exist. It is listed in {datalist}.")
    return str(path)


def start_ranks():
    """Returns this rank, the number of ranks and this rank's device."""
    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if gpus:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:
        return 0, 1, device
    # "epochwise://" is "env://", but safe when torchrun has started the job again.
    # NCCL needs a GPU for each rank. With fewer, the ranks share them and talk over gloo.
    dist.init_process_group("nccl" if gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "gloo", "epochwise://")
    return dist.get_rank(), dist.get_world_size(), device


def find_cases(args):
    if args.datalist is None:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            write_slabs(args.out / "data")
        if dist.is_initialized():
            dist.barrier()
    training, validation, classes = read_datalist(args.datalist or args.out / "data/datalist.json")
    if not (args.classes or classes):
        raise ValueError(f'{args.datalist} has no "labels", so pass the number of classes as --classes.')
    return training, validation, args.classes or classes


def loading():
    """The deterministic part. It runs once per case and machine."""
    return [
        T.LoadImaged(KEYS, ensure_channel_first=True),
        T.Orientationd(KEYS, axcodes="RAS", labels=None),
        T.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        T.SpatialPadd(KEYS, CROP),
    ]


def augmentation():
    return [
        T.RandCropByPosNegLabeld(KEYS, "label", CROP, pos=4, neg=1, num_samples=4),
        T.RandFlipd(KEYS, prob=0.5, spatial_axis=0),
        T.RandScaleIntensityd("image", 0.05, prob=0.5),
    ]


if __name__ == "__main__":
    print(write_slabs(sys.argv[1] if len(sys.argv) > 1 else "runs/data"))
