"""Small NIfTI files, and a strict comparison of what pipelines make of them."""

import nibabel
import numpy as np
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


def assert_same(found, expected, path="value"):
    """Equal in type, dtype, values and metadata. Only the ids in MONAI's traces may differ."""
    assert type(found) is type(expected), path
    if isinstance(expected, MetaTensor):
        assert_same(*(dict(sorted(vars(each).items())) for each in (found, expected)), path)
        assert_same(found.as_tensor(), expected.as_tensor(), path)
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
                assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        assert found == expected or repr(found) == repr(expected), path
