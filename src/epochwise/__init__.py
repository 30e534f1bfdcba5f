"""Whole epochs, exact ranks and one shared cache for PyTorch-Ignite and MONAI engines."""

from epochwise.bundle.workflow import BundleWorkflow
from epochwise.cache.dataset import SharedCacheDataset
from epochwise.cache.shared import SharedCache
from epochwise.check import check
from epochwise.feed.thread_loader import ThreadLoader
from epochwise.handlers.parts import CacheHandler, EpochHandler, ShardHandler, StallHandler
from epochwise.handlers.pipeline import PipelineHandler
from epochwise.loops.loader import prepare, steps_per_epoch
from epochwise.sources.lmdb import LMDBRecords
from epochwise.sources.stream import Stream
from epochwise.utils.messages import EpochwiseError

__version__ = "0.1.0"

__all__ = [
    "BundleWorkflow",
    "CacheHandler",
    "EpochHandler",
    "EpochwiseError",
    "LMDBRecords",
    "PipelineHandler",
    "ShardHandler",
    "SharedCache",
    "SharedCacheDataset",
    "StallHandler",
    "Stream",
    "ThreadLoader",
    "check",
    "prepare",
    "steps_per_epoch",
]
