"""An edit to code that a key cannot read is a miss, or caching ends before that code. It is never an old entry."""

import ctypes
import importlib
import sys

import numpy as np
import pytest
import torch
from monai import transforms as T

from epochwise import SharedCache, SharedCacheDataset
from epochwise.utils import code
from support.toys import outcome

IMPORTS = "import functools, sys, numpy as np, torch, wrapt\n"
PLAIN = "def f(x):\n    return x * FACTOR\n"
HELPERS = {
    "script": "@torch.jit.script\ndef g(x):\n    return x * FACTOR\n",
    "trace": PLAIN + "g = torch.jit.trace(f, torch.ones(1))\n",
    "script module": "class M(torch.nn.Module):\n    def forward(self, x):\n        return x * FACTOR\n"
    "g = torch.jit.trace(M(), torch.ones(1))\n",
    "compile": PLAIN + "g = torch.compile(f, backend='eager')\n",
    "ufunc": PLAIN + "u = np.frompyfunc(f, 1, 1)\ndef g(x):\n    return torch.tensor([u(x.item())])\n",
    "vectorize": PLAIN + "g = np.vectorize(f)\n",
    "lru_cache": PLAIN + "g = functools.lru_cache(f)\n",
    "partial": PLAIN + "g = functools.partial(f)\n",
    "singledispatch": PLAIN + "g = functools.singledispatch(f)\n",
    "wraps": "@functools.wraps(torch.abs)\ndef g(x):\n    return x * FACTOR\n",
    "proxy": "@wrapt.decorator\ndef scaled(f, _, args, more):\n    return f(*args) * FACTOR\n"
    "@scaled\ndef g(x):\n    return x\n",
    "attribute": "def g(x):\n    return x * g.factor\ng.factor = FACTOR\n",
    "module passed on": "me = sys.modules[__name__]\nONE, SCALE = 1, FACTOR\n"
    "def scale_of(module):\n    return module.SCALE\ndef g(x):\n    return x * me.ONE * scale_of(me)\n",
}


def read_with(folder, module, source):
    (folder / f"{module}.py").write_text(IMPORTS + source)
    sys.modules.pop(module, None)
    importlib.invalidate_caches()
    step = T.Lambda(importlib.import_module(module).g, track_meta=False)
    with SharedCache(directory=folder / "cache") as cache:
        return float(SharedCacheDataset([torch.ones(1)], step, cache)[0][0]), cache.stats()["hits"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in ("edited_helpers", "colorsys"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", HELPERS)
def test_an_edited_helper_never_gives_the_old_entry(folder, name):
    for factor in (2, 30):
        (value, _), said = outcome(read_with, folder, "edited_helpers", HELPERS[name].replace("FACTOR", str(factor)))
        assert value == factor
        assert all("Caching ends before" in text for text in said)


def test_a_file_with_the_name_of_a_standard_module_is_the_users(folder):
    source = "def g(x):\n    return x * {}\n"
    assert [read_with(folder, "colorsys", source.format(each)) for each in (2, 30, 30)] == [(2, 0), (30, 0), (30, 1)]
    assert all(map(code.is_library, ("math", "json", "_ctypes", "sys")))


def test_a_library_of_machine_code_ends_caching(cache):
    library = ctypes.CDLL(None)
    found, said = outcome(
        lambda: SharedCacheDataset([-3], T.Lambda(lambda x: library.abs(x), track_meta=False), cache)[0]
    )
    assert found == 3
    assert ["ctypes.CDLL, whose code cannot be seen" in text for text in said] == [True]


@pytest.mark.parametrize("function", [np.exp, np.clip, torch.abs, torch.Tensor.float, np.ndarray.copy, abs])
def test_a_librarys_own_callables_are_still_cached(function, cache):
    dataset = SharedCacheDataset([1], T.Lambda(lambda x: x if function else None, track_meta=False), cache)
    assert outcome(lambda: [dataset[0], dataset[0]]) == ([1, 1], [])
    assert cache.stats()["hits"] == 1


def test_a_change_inside_a_long_list_is_noticed(cache):
    table = [1] * 100
    dataset = SharedCacheDataset([70], T.Lambda(lambda x: table[x], track_meta=False), cache)
    assert dataset[0] == 1
    table[70] = 2
    assert dataset[0] == 2
