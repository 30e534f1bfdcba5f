"""What a fork server imports once, so that the ranks that it forks need not import it again."""

import gc
import importlib

for name in ("epochwise", "torch._dynamo", "monai.bundle", "sklearn.metrics", "hypothesis.strategies", "support.toys"):
    importlib.import_module(name)

# A full collection would visit every object of these libraries, which takes a forked process half a second.
gc.collect()
gc.freeze()
