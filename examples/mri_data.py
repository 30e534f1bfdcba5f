"""The data of the MRI examples: the ICBM152 template, cut into slabs, and Decathlon-style datalists.

The T1 template and its tissue maps are the ICBM 152 Nonlinear Symmetric 2009a atlas, as the nilearn package
ships it. It was made at the McConnell Brain Imaging Centre of the Montreal Neurological Institute, McGill
University (Fonov et al. 2009 and 2011; Collins et al. 1999).

    python examples/mri_data.py FOLDER     writes the slabs and their datalist
"""

import importlib.util
import json
import sys
from pathlib import Path

import nibabel
import numpy as np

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


if __name__ == "__main__":
    print(write_slabs(sys.argv[1] if len(sys.argv) > 1 else "runs/data"))
