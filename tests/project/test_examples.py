"""The examples. Each is started once as users start it, and any further start is forked, which is quicker."""

import json
import re
import sys

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow, verify_net_in_out
from monai.losses import DiceLoss

from epochwise import prepare
from support.launching import ROOT, TORCHRUN, finish, forked, python, start
from support.processes import kill_tree
from support.ranks import free_port, wait_for

sys.path.insert(0, str(ROOT / "examples"))
from disc_data import disc_loader, disc_network
from mri_data import read_datalist, write_slabs

CONFIGS = ROOT / "examples/bundle/configs"


def on_two_ranks(*arguments):
    return python(*TORCHRUN, "--master_port", free_port(), "--nproc_per_node", 2, *arguments)


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return write_slabs(tmp_path_factory.mktemp("slabs"))


@pytest.mark.slow
def test_plain_ignite_under_mp_spawn():
    output = python("examples/plain_ignite.py")
    assert output.count("'records': 101, 'steps': 13") == 8
    slope, intercept = map(float, re.search(r"y = (\S+) x \+ (\S+)", output).groups())
    assert (slope, intercept) == pytest.approx((3, 1), abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_two_ranks_under_another_library_train_the_model_of_a_plain_loop_in_one_process(library, tmp_path):
    on_two_ranks(f"examples/with_{library}.py", "--out", tmp_path)
    torch.manual_seed(0)
    network = disc_network()
    optimizer, loader = torch.optim.SGD(network.parameters(), 0.5, momentum=0.9), prepare(disc_loader(1), seed=0)
    for batch in [batch for _ in range(3) for batch in loader]:
        optimizer.zero_grad()
        DiceLoss(sigmoid=True)(network(batch["image"]), batch["label"]).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), network.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_tar_shards_under_ignites_launcher():
    assert python("examples/tar_shards.py").count("'records': 136") == 3


@pytest.mark.slow
def test_mri_segmentation_on_two_ranks_resumes_on_one(tmp_path, datalist):
    job = ("examples/mri_segmentation.py", "--out", tmp_path, "--datalist", datalist, "--resume", "--epochs")
    first, later = on_two_ranks(*job, 2), forked(*job, 3)
    assert re.findall(
        r"epoch +(\d).*'records': 13, 'steps': 7, 'fillers': (\d).*'cache_hits': (\d+)", first + later
    ) == [
        ("1", "1", "0"),
        ("2", "1", "13"),
        ("3", "0", "0"),
    ]
    assert (tmp_path / "prediction.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_plain_loop_on_two_ranks_resumes_on_one(tmp_path, datalist):
    job = ("examples/plain_loop.py", "--out", tmp_path, "--datalist", datalist, "--epochs")
    found = re.findall(
        r"epoch +(\d).*'records': 13, 'steps': 7, 'fillers': (\d)", on_two_ranks(*job, 1) + forked(*job, 2)
    )
    assert found == [("1", "1"), ("2", "0")]


@pytest.mark.slow
def test_inference_survives_a_kill_and_saves_each_scan_in_its_own_space(tmp_path):
    scans, affine = tmp_path / "scans", np.diag([-1.0, 2.0, 1.5, 1.0])
    scans.mkdir()
    for number in range(30):
        nibabel.save(
            nibabel.Nifti1Image(np.random.RandomState(number).rand(9, 8, 7), affine), scans / f"{number}.nii.gz"
        )
    job = ("examples/inference.py", scans, "--out", tmp_path)
    killed = start(*job)
    try:
        wait_for(lambda: len(list(tmp_path.glob("labels/[0-9]*"))) >= 3, seconds=100)
    finally:
        kill_tree(killed.pid)
    first, later = finish(killed, code=-9), forked(*job)
    assert "30 scans are done" in later
    assert len(re.findall("has saved", first + later)) in (29, 30, 31)
    assert len(re.findall("has saved", later)) <= 28
    saved = [nibabel.load(tmp_path / f"labels/{number}.nii.gz") for number in range(30)]
    assert all(each.shape == (9, 8, 7) and np.allclose(each.affine, affine) for each in saved)


def test_an_unreadable_scan_is_named(tmp_path, datalist):
    (tmp_path / "cut.nii.gz").write_bytes((datalist.parent / "slab00_image.nii.gz").read_bytes()[:999])
    training, validation, _ = read_datalist(datalist)
    training[5]["image"] = "cut.nii.gz"
    (tmp_path / "list.json").write_text(json.dumps({"training": training, "validation": validation}))
    output = forked(
        "examples/mri_segmentation.py", "--datalist", tmp_path / "list.json", "--classes", 3, "--out", tmp_path, code=1
    )
    assert re.search(r"error: Loading the record .*cut\.nii\.gz", output)


@pytest.mark.parametrize("labels", [{"0": "a", "1": "b"}, {"1": "b", "note": "c", "more": "d"}, {"b": 1}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_decathlon_list_without_validation_cases(tmp_path, encoding, labels):
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans/é.nii").touch()
    listing = {"labels": labels, "training": [{"image": "./scans/é.nii", "label": "scans\\é.nii"}] * 6}
    (tmp_path / "list.json").write_text(json.dumps(listing, ensure_ascii=False), encoding)
    case = dict.fromkeys(("image", "label"), str(tmp_path / "scans/é.nii"))
    assert read_datalist(tmp_path / "list.json") == ([case] * 4, [case] * 2, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "list.json cannot be read"),
        ("{,}", "list.json cannot be read.*line 1"),
        ("[]", 'needs a "training" list'),
        ('{"training": ["a.nii"]}', 'needs an "image" and a "label"'),
        ('{"training": [{"image": "a.nii", "label": "b.nii"}]}', "a.nii does not exist"),
    ],
)
def test_a_bad_datalist_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "list.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_datalist(tmp_path / "list.json")


@pytest.mark.slow
def test_the_bundle_trains_alone_resumes_under_torchrun_and_evaluates(tmp_path, datalist):
    def bundle(*names):
        files = str([str(CONFIGS / f"{name}.json") for name in names])
        return "-m", "monai.bundle", "run", "--bundle_root", tmp_path, "--datalist", datalist, "--config_file", files

    forked(*bundle("train"), "--epochs", 1)
    output = on_two_ranks(*bundle("train", "multi_gpu_train"), "--epochs", 2, "--resume", True)
    ((epoch, dice),) = re.findall(r"Epoch\[(\d)\] Metrics -- val_mean_dice: (\S+)", output)
    assert (epoch, output.count("'records': 13, 'steps': 7, 'fillers': 1")) == ("2", 1)
    assert f"val_mean_dice: {dice}" in forked(*bundle("train", "evaluate"))
    assert len((tmp_path / "eval/val_mean_dice_raw.csv").read_text().splitlines()) == 1 + 4


def test_the_bundles_metadata_matches_its_network(datalist):
    files = {"config_file": str(CONFIGS / "train.json"), "meta_file": str(CONFIGS / "metadata.json")}
    verify_net_in_out("network_def", device="cpu", **files)
    workflow = ConfigWorkflow(**files, workflow_type=None, logging_file=False, datalist=str(datalist))
    workflow.parser.parse()
    workflow._is_initialized = True
    assert workflow.check_properties() == []
