"""Keeps the garbage collector off the large libraries, which saves a third of the time of a short-lived interpreter.

Python runs this file as it starts, because the tests put this folder on PYTHONPATH. What a program makes after its
imports is collected as usual, also at its exit.
"""

import gc
import sys
from importlib.machinery import PathFinder

_LARGE = {"torch", "torch._dynamo", "ignite", "monai", "lightning", "accelerate", "datasets", "moto"}


class _Finder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in _LARGE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_without_collections(module):
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                execute(module)
            finally:
                if was_enabled:
                    gc.freeze()
                    gc.enable()

        spec.loader.exec_module = execute_without_collections
        return spec


sys.meta_path.insert(0, _Finder())
