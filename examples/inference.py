"""Segments every scan in a folder, and saves each result once, in the scan's own space.

    python examples/inference.py SCANS --weights model.pt
    torchrun --standalone --nproc_per_node 2 examples/inference.py SCANS --weights model.pt

Stop it in any way and start it again: it goes on with the scans that are left, new or changed.
"""

import argparse
import os
import sys
from pathlib import Path

import nibabel
import torch
import torch.distributed as dist
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from monai.utils import set_determinism

import epochwise
from mri_data import WINDOW, start_ranks

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("scans", type=Path, help="a folder of .nii or .nii.gz files")
parser.add_argument("--weights", type=Path, help="the state dict of the examples' UNet (default: an untrained one)")
parser.add_argument("--classes", type=int, default=3, help="background included")
parser.add_argument("--out", type=Path, default=Path("runs/inference"))


def find_scans(folder):
    """Sorted, because every rank must list them in the same order. A Mac leaves hidden files beside them."""
    paths = [path for path in folder.glob("*") if path.name.lower().endswith((".nii", ".nii.gz"))]
    scans = [{"image": str(path), "name": path.name} for path in sorted(paths) if not path.name.startswith(".")]
    if not scans:
        sys.exit(f"error: {folder} holds no .nii or .nii.gz file.")
    return scans


def save(labels, path):
    """Under another name first, so that a kill never leaves half a file under the real one."""
    unfinished = path.with_name(f".unfinished-{path.name}")
    nibabel.save(nibabel.Nifti1Image(labels[0].byte().numpy(), labels.affine.numpy()), unfinished)
    os.replace(unfinished, path)


def main(args):
    rank, _, device = start_ranks()
    set_determinism(0)
    model = UNet(3, 1, args.classes, channels=(16, 32, 64), strides=(2, 2), num_res_units=1).to(device).eval()
    if args.weights is not None:
        model.load_state_dict(torch.load(args.weights, map_location=device))

    loading = T.Compose(
        [
            T.LoadImaged("image", ensure_channel_first=True),
            T.Orientationd("image", axcodes="RAS", labels=None),
            T.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        ]
    )
    invert = T.Invertd("labels", loading, orig_keys="image")
    loader = DataLoader(Dataset(find_scans(args.scans), loading), num_workers=1)
    (args.out / "labels").mkdir(parents=True, exist_ok=True)

    voxels = []  # This rank's result for each of its scans. As a part, it comes back after a restart.
    with epochwise.prepare(loader, uneven="free", network=model) as loader, torch.no_grad():
        loader.resume(args.out / "progress", every=1, parts={"voxels": voxels})
        for batch in loader:
            batch["labels"] = (
                sliding_window_inference(batch["image"].to(device), WINDOW, 1, model).argmax(1, True).cpu()
            )
            for case in map(invert, decollate_batch(batch)):
                save(case["labels"], args.out / "labels" / case["name"])
                voxels.append(int(case["labels"].count_nonzero()))
                print(f"rank {rank} has saved {case['name']}", flush=True)
        everyones = loader.gather(voxels)

    if rank == 0:
        print(f"{len(everyones)} scans are done, with {sum(everyones):,} voxels in the foreground")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(parser.parse_args())
