"""`BundleWorkflow`."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from ignite.engine import Events
from monai.apps.utils import get_logger
from monai.bundle import ConfigWorkflow, ReferenceResolver
from monai.engines import Trainer, Workflow

from epochwise.bundle.edits import edit_config
from epochwise.engines.adapter import adapter_of, has_pipeline_handler
from epochwise.handlers.pipeline import PipelineHandler
from epochwise.handlers.resume import ResumeHandler
from epochwise.utils.messages import brief, is_path, require_count, warn
from epochwise.utils.walk import leaves_of

_OPTIONS = "epochwise_pipeline_options"  # their id in the config, so that MONAI resolves them
# The attributes in which MONAI's trainers keep their losses.
_LOSSES = ("loss_function", "g_loss_function", "d_loss_function", "recon_loss_function")
_NOT_PLAIN = re.compile(r"['\"][@$%]|_target_")


class _WatchingResolver(ReferenceResolver):
    """Reports each item when it is built. Building engines any earlier would fail without a process group."""

    def __init__(self, on_built: Callable[[str, object], None]) -> None:
        super().__init__()
        self._on_built = on_built

    def _resolve_one_item(self, id: str, *args: Any, **kwargs: Any) -> object:
        built = super()._resolve_one_item(id, *args, **kwargs)
        self._on_built(self.normalize_id(id), built)
        return built


class BundleWorkflow(ConfigWorkflow):
    """Runs an unedited MONAI bundle with a `PipelineHandler` on each engine, on every rank.

    Each `CacheDataset` becomes a `SharedCacheDataset`, and a split between ranks by `partition_dataset` is
    undone. The handler lists are not touched. Each change is logged.

    Args:
        config_file: As for MONAI's `ConfigWorkflow`.
        resume_dir: Gives the trainer a `ResumeHandler` with this folder.
        resume_every: Makes that handler also save after every so many steps.
        resume_fresh: That handler's `fresh`: the parts that start afresh if their settings have changed.
        pipeline_options: Options for each `PipelineHandler`, such as `{"cache": True}`. A value may be a reference
            or an expression, as in the config.
        **kwargs: `ConfigWorkflow`'s arguments, and overrides of the config.

    Example:
        workflow = epochwise.BundleWorkflow("configs/train.json", workflow_type="train", resume_dir="checkpoints")
        workflow.initialize()
        workflow.run()
        workflow.finalize()
    """

    def __init__(
        self,
        config_file: str | Sequence[str],
        *,
        resume_dir: str | os.PathLike[str] | None = None,
        resume_every: int | None = None,
        resume_fresh: Sequence[str] = (),
        pipeline_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require_count("resume_every", resume_every, 1, optional=True)
        if resume_every is not None and resume_dir is None:
            raise ValueError(f"resume_every={resume_every} needs a folder to save in. Pass resume_dir too.")
        if resume_dir is not None and not is_path(resume_dir):
            raise TypeError(f"resume_dir must be a folder's path or None, got {brief(resume_dir)}.")
        if pipeline_options is not None and not isinstance(pipeline_options, dict):
            raise TypeError(f"pipeline_options must be a dict or None, got {brief(pipeline_options)}.")
        plain = {name: each for name, each in (pipeline_options or {}).items() if not _NOT_PLAIN.search(repr(each))}
        PipelineHandler(**plain)  # Build one now, so that a wrong option fails before the data is listed.
        super().__init__(config_file, **kwargs)
        self.parser[_OPTIONS] = pipeline_options or {}
        self._resume = None if resume_dir is None else ResumeHandler(resume_dir, every=resume_every, fresh=resume_fresh)
        self._deals = not (plain.get("presharded") or plain.get("local"))
        self._engines: list[Workflow] = []
        self._logger = get_logger("epochwise.bundle")
        self.parser.ref_resolver = _WatchingResolver(self._on_built)

    def initialize(self) -> object:
        for change in edit_config(self.parser, deals=self._deals):
            self._log(change)
        self._engines.clear()
        return super().initialize()

    def _on_built(self, name: str, engine: object) -> None:
        if not isinstance(engine, Workflow) or engine in self._engines:
            return
        self._engines.append(engine)
        if not has_pipeline_handler(engine):
            options = self.parser.get_parsed_content(_OPTIONS)
            PipelineHandler(**{"network": _networks_of(engine), **options}).attach(engine)
            self._log(f"attached a PipelineHandler to '{name}'")
        if self._resume is not None and isinstance(engine, Trainer) and not adapter_of(engine).make_saver:
            if sum(isinstance(each, Trainer) for each in self._engines) > 1:
                raise ValueError(f"resume_dir serves one trainer, but '{name}' is this config's second.")
            self._resume._config = self.parser.ref_resolver.resolved_content
            self._resume.attach(engine)
            self._log(f"'{name}' saves to and resumes from {self._resume._folder}")
        elif self._resume is not None and not adapter_of(engine).make_saver:
            engine.add_event_handler(Events.STARTED, self._warn_if_unsaved, name)

    def _warn_if_unsaved(self, name: str) -> None:
        if not any(isinstance(each, Trainer) for each in self._engines):
            warn(
                f"resume_dir serves a trainer, but '{name}' runs without one, so its progress is not saved. To resume "
                "an inference, add an epochwise.ResumeHandler to that evaluator's handlers."
            )

    def _log(self, change: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            self._logger.info(f"epochwise: {change}")


def _networks_of(engine: Workflow) -> list[torch.nn.Module] | None:
    """The engine's trainable modules. A bundle's own engine may keep them under any name, as GAN trainers do."""
    held = [each for name, each in (vars(engine.state) | vars(engine)).items() if name not in _LOSSES]
    modules = [each for value in held for each in leaves_of(value) if isinstance(each, torch.nn.Module)]
    return [each for each in modules if any(parameter.requires_grad for parameter in each.parameters())] or None
