"""`BundleWorkflow`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.apps.utils import get_logger
from monai.bundle import ConfigWorkflow, ReferenceResolver
from monai.engines import Trainer, Workflow

from epochwise.bundle.edits import edit_config
from epochwise.bundle.resume import Resumer
from epochwise.engines.adapter import has_pipeline_handler
from epochwise.handlers.pipeline import PipelineHandler
from epochwise.utils.messages import require_count


class _WatchingResolver(ReferenceResolver):
    """Reports each item as it is built. Engines must not be built early: the process group may not exist yet."""

    def __init__(self, on_built: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._on_built = on_built

    def _resolve_one_item(self, id: str, *args: Any, **kwargs: Any) -> Any:
        built = super()._resolve_one_item(id, *args, **kwargs)
        self._on_built(self.normalize_id(id), built)
        return built


class BundleWorkflow(ConfigWorkflow):
    """Runs an unedited MONAI bundle with a `PipelineHandler` on each engine, on every rank.

    Each `CacheDataset` becomes a `SharedCacheDataset`, and a split between ranks by `partition_dataset` is
    undone. The handler lists are not touched. Each change is logged.

    Args:
        config_file: As for MONAI's `ConfigWorkflow`.
        resume_dir: Keeps a checkpoint in this folder, and starts from it if it is there. It holds the trainer,
            networks, optimizers, schedulers, the AMP scaler and the best metric.
        resume_every: Also save it every so many steps, and not only after each epoch.
        pipeline_options: Options for each `PipelineHandler`, such as `{"cache": True}`.
        **kwargs: `ConfigWorkflow`'s arguments, and overrides of the config.
    """

    def __init__(
        self,
        config_file: str | Sequence[str],
        *,
        resume_dir: str | os.PathLike[str] | None = None,
        resume_every: int | None = None,
        pipeline_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require_count("resume_every", resume_every, 1, optional=True)
        if resume_every is not None and resume_dir is None:
            raise ValueError(f"resume_every={resume_every} needs a folder to save in. Pass resume_dir too.")
        PipelineHandler(**(pipeline_options or {}))  # a wrong option fails now, not after the data is listed
        super().__init__(config_file, **kwargs)
        self._options = pipeline_options or {}
        self._resume = None if resume_dir is None else (resume_dir, resume_every)
        self._engines: list[Workflow] = []
        self._logger = get_logger("epochwise.bundle")
        self.parser.ref_resolver = _WatchingResolver(self._on_built)

    def initialize(self) -> Any:
        for change in edit_config(self.parser):
            self._log(change)
        self._engines.clear()
        return super().initialize()

    def _on_built(self, name: str, engine: Any) -> None:
        if not isinstance(engine, Workflow) or engine in self._engines:
            return
        self._engines.append(engine)
        if not has_pipeline_handler(engine):
            PipelineHandler(**{"network": _trained_pair(engine), **self._options}).attach(engine)
            self._log(f"attached a PipelineHandler to '{name}'")
        if self._resume is not None and isinstance(engine, Trainer):
            if sum(isinstance(each, Trainer) for each in self._engines) > 1:
                raise ValueError(f"resume_dir serves one trainer, but '{name}' is this config's second.")
            resumer = Resumer(*self._resume, self.parser.ref_resolver.resolved_content)
            resumer.attach(engine)
            self._log(f"'{name}' saves to and resumes from {resumer.path}")

    def _log(self, change: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            self._logger.info(f"epochwise: {change}")


def _trained_pair(engine: Workflow) -> list[torch.nn.Module] | None:
    """MONAI's GAN trainers have no `.network`."""
    holders = vars(engine) | vars(engine.state)
    return [holders[name] for name in ("g_network", "d_network") if name in holders] or None
