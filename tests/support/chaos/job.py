"""What each rank runs: a plan as a MONAI trainer with the handlers, or as a plain loop with `prepare`."""

import logging
import math
import os
import warnings
from dataclasses import dataclass

import torch
from ignite.engine import Events
from monai import handlers as H
from monai.engines import IterationEvents, SupervisedEvaluator, SupervisedTrainer
from monai.metrics import MAEMetric

from epochwise import GlobalLoss, PipelineHandler, ResumeHandler, SharedCache, prepare
from support.chaos import model
from support.chaos.journal import Journal
from support.chaos.loaders import training_loader, validation_loader
from support.chaos.noise import collect_garbage_at_random
from support.chaos.volumes import volume_shape
from support.ranks import rank
from support.toys import wrapped


@dataclass
class Outcome:
    weights: torch.Tensor
    report: dict | None  # of the last epoch


def run_job(plan, layout, checkpoints, folder, gate=None):
    """`checkpoints` is shared by all starts of the job, and `folder` takes the journals of this one."""
    os.environ["EPOCHWISE_SHORTCUTS_OFF"] = "" if layout.shortcuts else "all"
    # Skipped records, a full cache and slow loading are all part of the plan.
    logging.disable()
    warnings.simplefilter("ignore")
    collect_garbage_at_random(f"{plan.seed} {folder.name} {rank()}")
    torch.manual_seed(plan.seed)
    job = _Job(plan, layout, checkpoints, folder, gate)
    report = _run_engine(job) if plan.driver == "engine" else _run_loop(job)
    return Outcome(model.flattened(job.module.state_dict()), report)


class _Job:
    """The parts that an engine and a loop both need."""

    def __init__(self, plan, layout, checkpoints, folder, gate):
        self.plan = plan
        self.checkpoints = checkpoints
        self.module = model.network_for(plan)
        self.network = wrapped(self.module)
        self.optimizer = model.optimizer_for(self.module)
        self.scheduler = model.scheduler_for(self.optimizer)
        self.journal = Journal(folder, plan, layout, self.module, gate)
        self.loader = training_loader(plan, layout)
        self.validation_loader = validation_loader(plan, layout)
        self.cache = layout.cache == "on"
        if layout.cache == "small":
            self.cache = SharedCache(max_bytes=20 * math.prod(volume_shape(plan)))
        self.options = {"cache": self.cache, "invariant": plan.invariant, "max_skipped": len(plan.bad)}


def _run_engine(job):
    plan = job.plan
    trainer = SupervisedTrainer(
        "cpu",
        plan.epochs,
        job.loader,
        job.network,
        job.optimizer,
        model.loss_for(plan),
        prepare_batch=model.thinned,
        decollate=False,
        **{"accumulation_steps": plan.window} if plan.window > 1 else {},
    )
    if plan.is_stopped:
        ResumeHandler(job.checkpoints, every=plan.save_every).attach(trainer)
    PipelineHandler(**job.options).attach(trainer)
    if plan.scheduler:
        H.LrScheduleHandler(job.scheduler, print_lr=False, epoch_level=plan.scheduler == "epoch").attach(trainer)
    if plan.validation:
        by_epoch = plan.validation == "epoch"
        interval = 1 if by_epoch else model.VALIDATION_INTERVAL
        H.ValidationHandler(interval, _evaluator(job, trainer), by_epoch).attach(trainer)

    @trainer.on(IterationEvents.FORWARD_COMPLETED)
    def note_step():
        state = trainer.state
        job.journal.step(state.epoch, state.iteration, state.batch, state.filler)

    trainer.run()
    return getattr(trainer.state, "data_report", None)


def _evaluator(job, trainer):
    metric = H.MeanAbsoluteError(output_transform=lambda output: (output["pred"], output["label"]))
    evaluator = SupervisedEvaluator(
        "cpu",
        job.validation_loader,
        job.network,
        prepare_batch=model.thinned,
        key_val_metric={"mae": metric},
        decollate=False,
    )
    PipelineHandler(cache=job.cache).attach(evaluator)

    @evaluator.on(Events.ITERATION_STARTED)
    def check_batch():
        job.journal.check(evaluator.state.batch, "a validation")

    @evaluator.on(Events.EPOCH_COMPLETED)
    def note_score():
        job.journal.score(trainer.state.iteration, evaluator.state.metrics["mae"])

    if rank() == 0:
        saving = {"save_key_metric": True, "key_metric_negative_sign": True, "key_metric_filename": "best.pt"}
        H.CheckpointSaver(str(job.checkpoints), {"network": job.module}, **saving).attach(evaluator)
    return evaluator


def _run_loop(job):
    plan = job.plan
    loss = GlobalLoss(model.loss_for(plan)) if plan.invariant else model.loss_for(plan)
    progress = {"step": 0, "open": 0}
    with (
        prepare(job.loader, network=job.network, **job.options) as loader,
        prepare(job.validation_loader, uneven="free", cache=job.cache) as validation,
    ):
        if plan.is_stopped:
            parts = {"optimizer": job.optimizer, "scheduler": job.scheduler, "progress": progress}
            loader.resume(job.checkpoints, every=plan.save_every, parts=parts)
        for epoch in loader.epochs(plan.epochs):
            for batch in loader:
                progress["step"] += 1
                progress["open"] += 1
                image, label = model.thinned(batch)
                prediction = job.network(image)
                job.journal.step(epoch, progress["step"], batch, loader.filler)
                (loss(prediction, label) / plan.window).backward()
                if progress["open"] == plan.window:
                    _close_window(job, progress)
                if plan.scheduler == "step":
                    job.scheduler.step()
                if plan.validation == "step" and progress["step"] % model.VALIDATION_INTERVAL == 0:
                    _validate(job, validation, progress["step"])
            if progress["open"]:
                _close_window(job, progress)
            if plan.scheduler == "epoch":
                job.scheduler.step()
            if plan.validation == "epoch":
                _validate(job, validation, progress["step"])
        return loader.report


def _close_window(job, progress):
    job.optimizer.step()
    job.optimizer.zero_grad()
    progress["open"] = 0


@torch.no_grad()
def _validate(job, validation, step):
    metric = MAEMetric()
    job.network.eval()
    for batch in validation:
        job.journal.check(batch, "a validation")
        image, label = model.thinned(batch)
        metric(job.network(image), label)
    job.network.train()
    job.journal.score(step, validation.gather(metric).aggregate())
