"""Small NIfTI files, and a strict comparison of what pipelines make of them."""

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import MetaTensor


def write_volumes(folder, count=3, shape=(28, 30, 26)):
    data = []
    for index in range(count):
        path = folder / f"scan{index}.nii.gz"
        affine = np.diag([-2.0, 1.5, 1.0, 1.0])
        nibabel.save(nibabel.Nifti1Image(np.random.RandomState(index).rand(*shape).astype("float32"), affine), path)
        data.append({"id": index, "image": str(path)})
    return data


def loading():
    return [
        T.LoadImaged("image", ensure_channel_first=True),
        T.Orientationd("image", axcodes="RAS"),
        T.Spacingd("image", pixdim=(1.5, 1.5, 1.5)),
    ]


def assert_same(found, expected, path="value", tolerance=0.0):
    """Equal in type, dtype, values and metadata. Only the ids in MONAI's traces may differ.

    With a tolerance, voxels may differ by that share of their range.
    """
    assert type(found) is type(expected), path
    if isinstance(expected, MetaTensor):
        _assert_same_metadata(vars(found), vars(expected), path)
        assert_same(found.as_tensor(), expected.as_tensor(), path, tolerance)
    elif tolerance and isinstance(expected, torch.Tensor) and expected.is_floating_point():
        width = expected.nan_to_num().max().item() - expected.nan_to_num().min().item()
        close = {"rtol": tolerance / 10, "atol": tolerance * width, "equal_nan": True}
        torch.testing.assert_close(found, expected, **close, msg=lambda text: f"{path}: {text}")
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.requires_grad) == (
            expected.dtype,
            expected.shape,
            expected.requires_grad,
        ), path
        bits = (each.detach().to_dense().resolve_conj().contiguous().flatten().clone() for each in (found, expected))
        assert torch.equal(*(each.view(torch.uint8) for each in bits)), path
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, repr(found.tolist())) == (
            expected.dtype,
            expected.shape,
            repr(expected.tolist()),
        ), path
    elif isinstance(expected, dict):
        assert [(type(key), key) for key in found] == [(type(key), key) for key in expected], path
        for key in expected:
            if not (key == "id" and "class" in expected):
                assert_same(found[key], expected[key], f"{path}[{key!r}]", tolerance)
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]", tolerance)
    else:
        assert found == expected or repr(found) == repr(expected), path


def _assert_same_metadata(found, expected, path):
    """Matrices and measured numbers may differ by rounding, and the order of keys does not matter."""
    assert type(found) is type(expected) or (isinstance(found, tuple) and isinstance(expected, tuple)), path
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected.keys() - ({"id"} if "class" in expected else set()):
            _assert_same_metadata(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            _assert_same_metadata(*pair, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True), path
    elif "float" in str(getattr(expected, "dtype", "")):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        np.testing.assert_allclose(
            found, expected, rtol=1e-9 if "64" in str(found.dtype) else 1e-6, atol=1e-9, err_msg=path
        )
    else:
        assert_same(found, expected, path)
