"""A value of every kind that the cache must give back as it got it."""

import collections
import datetime
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

Pair = collections.namedtuple("Pair", "left right")
DTYPES = "bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float32 float64 complex64 complex128 float8_e5m2"


def odd_values():
    large = torch.arange(60_000.0).reshape(3, 100, 200)
    meta = MetaTensor(
        large, affine=torch.eye(4) * 2, meta={"name": "x", "nan": float("nan"), "shape": np.array([1, 2])}
    )
    return {
        "id": "the user's own",
        "small": [torch.arange(6).to(getattr(torch, name)) for name in DTYPES.split()],
        "large": [(torch.arange(1031) % 5).to(getattr(torch, name)) for name in DTYPES.split()],
        "views": (
            large.permute(2, 0, 1)[::9],
            large[0, ::2, 3],
            torch.ones(1).expand(4, 300),
            (large[0, 0] * 1j).conj(),
        ),
        "empty": [torch.empty(0, 3), np.empty((2, 0)), [], (), {}, "", b"", np.array("")],
        "scalars": [torch.tensor(1.5), np.float32(2), np.array(3), np.bool_(True), np.str_("a"), 1 + 2j, None, 2**80],
        "arrays": [large.numpy()[1].T, np.arange(500, dtype=">i2"), np.array(["a", "bc"]), np.array([{"a": 1}, None])],
        "records": np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]),
        "dates": [np.array(["2020-01-01"], dtype="datetime64[D]"), datetime.date(2020, 1, 1)],
        "meta": meta[:, ::5],
        "nested": collections.OrderedDict(a=({1: {2}},), b=Pair(torch.Size([1]), Path("a/b"))),
        "kinds": [torch.float16, np.dtype("u2"), torch.device("cpu"), slice(1, 2), range(3), TraceKeys.NONE],
        "gradient": torch.ones(2, requires_grad=True),
    }
