"""Compiles the stand-in's C++ for the installed torch, once, and loads it."""

import ctypes
import fcntl
import hashlib
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_SOURCES = (_HERE / "kernels.cpp", _HERE / "device.h")


def _compiled():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    inputs = b"".join(path.read_bytes() for path in (*_SOURCES, torch / "version.py")) + bytes(torch)
    target = Path(tempfile.gettempdir(), f"epochwise-standin-{hashlib.sha256(inputs).hexdigest()[:12]}.so")
    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several processes may start at once.
        if not target.exists():
            unfinished = target.with_suffix(".part")
            options = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{torch}/include"]
            libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", *options, _SOURCES[0], *libraries, "-o", unfinished], check=True)
            unfinished.replace(target)
    return target


if "torch" in sys.modules:
    raise RuntimeError("The stand-in must be imported before torch, which looks for CUDA only once.")
native = ctypes.CDLL(str(_compiled()))
