"""What a fork server imports once for the device tests. It needs nothing that a bare GPU machine lacks."""

import gc
import importlib

for name in ("epochwise", "torch._dynamo", "monai.handlers", "support.toys"):
    importlib.import_module(name)

gc.collect()
gc.freeze()
