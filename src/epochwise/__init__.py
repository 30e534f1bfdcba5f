"""Whole epochs, exact ranks and one shared cache for PyTorch-Ignite and MONAI engines."""

from epochwise import watch as _watch  # noqa: F401 (importing it subscribes the observers)
from epochwise.bundle.workflow import BundleWorkflow
from epochwise.cache.dataset import SharedCacheDataset
from epochwise.cache.shared import SharedCache
from epochwise.cache.wrapper import cached
from epochwise.check import check
from epochwise.feed.thread_loader import ThreadLoader
from epochwise.handlers.pipeline import CacheHandler, EpochHandler, PipelineHandler, ShardHandler, StallHandler
from epochwise.handlers.resume import ResumeHandler
from epochwise.loops.loader import prepare, steps_per_epoch
from epochwise.ranks.rendezvous import register_rendezvous
from epochwise.sources.lmdb import LMDBRecords
from epochwise.sources.stream import Stream
from epochwise.step.draws import per_sample
from epochwise.step.global_loss import GlobalLoss
from epochwise.utils.messages import EpochwiseError

__version__ = "0.4.0"

register_rendezvous()

__all__ = [
    "BundleWorkflow",
    "CacheHandler",
    "EpochHandler",
    "EpochwiseError",
    "GlobalLoss",
    "LMDBRecords",
    "PipelineHandler",
    "ResumeHandler",
    "ShardHandler",
    "SharedCache",
    "SharedCacheDataset",
    "StallHandler",
    "Stream",
    "ThreadLoader",
    "cached",
    "check",
    "per_sample",
    "prepare",
    "steps_per_epoch",
]
