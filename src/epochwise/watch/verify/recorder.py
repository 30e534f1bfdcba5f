"""Inside a run of `verify`: notes each step's batch, outputs, gradients and weights, and ends the run.

Rounding grows from step to step, and would soon hide a real fault. So once a step's gradients are noted, each run
takes those of the first. Its weights then stay the first run's, unless its optimizer does something else.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from ignite.engine import Engine
from ignite.handlers.param_scheduler import BaseParamScheduler
from monai.losses import BarlowTwinsLoss, ContrastiveLoss
from monai.metrics import Cumulative
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from epochwise.engines.adapter import EngineStarted
from epochwise.feed.epoch import StepInEpoch
from epochwise.feed.feed import DataFeed
from epochwise.feed.run import RunOpen
from epochwise.loops.loader import PreparedLoader
from epochwise.order.seeds import derive
from epochwise.saving.parts import TORCH_SCHEDULERS
from epochwise.saving.policy import FirstStepIsNext
from epochwise.step.draws import is_dropout
from epochwise.step.global_loss import GlobalLoss
from epochwise.step.running import uncompiled
from epochwise.utils.distributed import has_group
from epochwise.utils.events import on
from epochwise.utils.tensors import is_sharded
from epochwise.watch.trial.inside import Call, wrap
from epochwise.watch.trial.notes import give_up, halt, note, surely
from epochwise.watch.unsaved import within_reach
from epochwise.watch.verify.data import orders, own_collates, record_names
from epochwise.watch.verify.entries import (
    LAST_LAYER,
    MOST_EPOCHS,
    PLATEAU,
    UPDATES_UNSEEN,
    VALIDATES_LATE,
    Autocast,
    Begun,
    Measured,
    Moment,
    OverTheBatch,
    Sample,
    Stage,
    sketches,
)

_STATEFUL = (Optimizer, torch.amp.GradScaler, BaseParamScheduler, *TORCH_SCHEDULERS)


class _StepNotes:
    """The notes on one step of this rank."""

    def __init__(self, event: StepInEpoch, moment: Moment) -> None:
        step, seen = event.running.step, Counter[int]()
        self.moment = moment
        self.samples: list[Sample] = []
        for row in step.batch.rows[: step.count]:
            self.samples.append((step.batch.places[row], seen[row]))
            seen[row] += 1
        self.running = weakref.ref(event.running)
        self.layers: dict[int, str] = {}
        self.networks: list[Module] = []
        self.trained = event.run.role.networks if moment.trains else ()
        self.used: list[set[int]] = []  # the ids of each layer's own parameters, in the order of the calls
        self.calls = Counter[object]()
        self.held: list[Measured] = []  # outputs that may turn out to be those of windows, and not of samples
        records = {each: record_names.get((step.seed, each[0]), "a record") for each in self.samples}
        collate = own_collates.get(moment.loader)
        note(Begun(moment, _rank(), event.number, records, step.counts, step.seed, collate, step.last))

    def shared(self, stage: Stage, name: str, value: object, kind: str = "") -> None:
        """Note a value that all ranks have alike."""
        self.calls[stage, name] += 1
        note(*_measured(self.moment, stage, name, value, call=self.calls[stage, name], kind=kind))

    def own(self, stage: Stage, name: str, value: object, kind: str = "") -> list[Measured]:
        """Measure a value that comes from this rank's samples."""
        self.calls[stage, name] += 1
        call, samples = self.calls[stage, name], tuple(self.samples)
        return list(_measured(self.moment, stage, name, value, call, kind, samples)) if samples else []


class _Recorder:
    def __init__(self) -> None:
        self.open: list[_StepNotes] = []
        self.training: _StepNotes | None = None  # It stays, because an optimizer may step after the loop.
        self.evaluations: dict[str, Moment] = {}  # the latest of each loader
        self.repeats = Counter[Moment]()
        self.epochs: set[Moment] = set()
        self.has_validated = False
        self.parameters: dict[int, str] = {}  # the names that they first had in a training step
        self.engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()  # by their `Setting`
        self.saved: FirstStepIsNext | None = None

    def run(self, event: RunOpen) -> Iterator[None]:
        if (role := event.run.role).trains:
            return
        after = self.training.moment[2:4] if self.training else (0, 0)
        first, setting = Moment(role.name, False, *after, 0), id(event.run.effects.setting)
        moment = self.evaluations[role.name] = first._replace(repeat=self.repeats[first])
        self.repeats[first] += 1
        yield
        if (engine := self.engines.pop(setting, None)) is not None and _rank() == 0:
            with surely():
                note(*_measured(moment, Stage.SCORE, "metrics", engine.state.metrics))

    def gather(self, gather: Call, loader: PreparedLoader, values: object) -> object:
        result = gather(loader, values)
        if (moment := self.evaluations.get(loader._name)) is not None:
            rows = result._synced_tensors if isinstance(result, Cumulative) else result
            name = f"gathered {type(result).__name__}"
            self.repeats[key := moment._replace(loader=f"{moment.loader} {name}")] += 1
            with surely():
                note(*_measured(moment, Stage.SCORE, name, rows, call=self.repeats[key]))
        return result

    def step(self, event: StepInEpoch) -> Iterator[None]:
        role = event.run.role
        first = Moment(role.name, True, event.epoch, event.number, 0)
        with surely():
            moment = first._replace(repeat=self.repeats[first]) if role.trains else self.evaluations[role.name]
            if role.trains and self._is_past_the_end(moment):
                halt()
            self.open.append(notes := _StepNotes(event, moment))
            self.has_validated |= not role.trains and self.training is not None and event.running.step.last
            if role.trains:
                self.training = notes
                self._note_state(notes, role.networks)
            note(*notes.own(Stage.BATCH, "batch", event.running.step.data))
        yield
        self.open.remove(notes)
        self.training = next((each for each in reversed(self.open) if each.moment.trains), self.training)
        note(*(each for each in notes.held if notes.calls[Stage.OUTPUT, each.kind] == 1 or len(notes.samples) == 1))
        self.repeats[first] += event.running.is_trained  # A mere look at a batch gives way to the step itself.
        if orders.kill_at == (moment, event.number):
            halt()

    def _is_past_the_end(self, moment: Moment) -> bool:
        if orders.moments is not None:
            return moment not in orders.moments
        # A loader that is prepared for each epoch may have another length each time, and so another name.
        if moment.step == 1 and len({each.loader.partition(" (")[0] for each in (moment, *self.epochs)}) == 1:
            self.epochs.add(moment)
        if len(self.epochs) <= 2:
            return False
        # Loaders and engines that exist but have not run show that a validation is still to come.
        feeds = (each for each in gc.get_referrers(DataFeed) if type(each) is DataFeed)
        is_due = not self.has_validated and any(each.requests and not each.position.epoch for each in feeds)
        if is_due and len(self.epochs) > MOST_EPOCHS:
            note(VALIDATES_LATE)
            return True
        return not is_due

    def note_plateau(self, step: Call, scheduler: object, metrics: object, *rest: object, **more: object) -> object:
        """Its rate would show a wrong score only after its patience, and so in a later epoch than any here."""
        if self.training is not None:
            with surely():
                self.training.shared(Stage.SCORE, f"value given to {type(scheduler).__name__}", metrics, PLATEAU)
        return step(scheduler, metrics, *rest, **more)

    def _note_state(self, notes: _StepNotes, networks: tuple[Module, ...]) -> None:
        """Note the script's variables that a checkpoint ought to bring back."""
        if self.saved is None or _rank() > 0:
            return
        lists = (each for network in networks for each in (network.parameters(), network.state_dict().values()))
        shapes = [[getattr(tensor, "shape", None) for tensor in each] for each in lists]
        for name, thing in within_reach(self.saved.code):
            is_trainable = isinstance(thing, Module) and next(thing.parameters(), None) is not None
            if name in self.saved.state.unwanted:
                continue
            if is_trainable or isinstance(thing, _STATEFUL):
                notes.shared(Stage.STATE, name, thing.state_dict(), type(thing).__name__)  # type: ignore[attr-defined]
            elif isinstance(thing, dict | list) and any(0 < len(thing) == len(each) for each in shapes):
                values = thing.values() if isinstance(thing, dict) else thing
                if [each.shape if torch.is_tensor(each) else None for each in values] in shapes:
                    notes.shared(Stage.STATE, name, thing, "copy of the weights")

    @uncompiled
    def before_forward(self, module: Module, _: object) -> None:
        if not self.open or id(module) in (notes := self.open[-1]).layers or _is_wrapper(module):
            return
        # Lightning calls its module only under DDP, and else the layers inside. Their names must not depend on that.
        holders = (each for network in notes.trained for each in network.modules() if not _is_wrapper(each))
        module = next((each for each in holders if any(module is inner for inner in each.modules())), module)
        twins = sum(type(each) is type(module) for each in notes.networks)
        root = type(module).__name__ + f" {twins + 1}" * bool(twins)
        notes.networks.append(module)
        for path, layer in module.named_modules():
            notes.layers.setdefault(id(layer), f"{type(layer).__name__} '{path}' of {root}" if path else root)
        with surely():
            for path, parameter in module.named_parameters():
                if is_sharded(parameter):
                    give_up("The weights are sharded, as by FSDP2, and cannot be compared. Verify the script with DDP.")
                name_of = self.parameters.setdefault if notes.moment.trains else self.parameters.get
                notes.shared(Stage.WEIGHTS, name_of(id(parameter), f"{root}.{path}"), parameter)
            for path, buffer in module.named_buffers() if next(module.parameters(), None) is not None else ():
                notes.shared(Stage.BUFFERS, f"{root}.{path}", buffer)

    @uncompiled
    def after_forward(self, module: Module, _: object, output: object) -> None:
        if not self.open or (name := (notes := self.open[-1]).layers.get(id(module))) is None:
            return
        if (running := notes.running()) is None or running.global_loss:
            return
        with surely():
            if not any(True for _ in module.children()):
                notes.used.append(set(map(id, module.parameters())))
            if isinstance(output, torch.Tensor) and not output.ndim:  # A rank's own loss is not that of one process.
                if output.requires_grad and (loss := _over_the_batch(module)):
                    note(OverTheBatch(loss))
            elif notes.moment.trains or len(notes.samples) == 1:
                note(*notes.own(Stage.OUTPUT, name, output, "" if id(module) in running.layers else _kind_of(module)))
            elif any(module is each for each in notes.networks):
                notes.held += notes.own(Stage.OUTPUT, name, output, name)

    def before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
        if not callable(closure):
            self._note_gradients(optimizer)
            return None

        def noting() -> object:  # Lightning runs the whole step in a closure, so there are no gradients before it.
            loss = closure()
            self._note_gradients(optimizer)
            return loss

        return (args, kwargs | {"closure": noting}) if "closure" in kwargs else ((args[0], noting), kwargs)

    def _note_gradients(self, optimizer: Optimizer) -> None:
        if (notes := self.training) is None or bool(getattr(optimizer, "found_inf", False)):
            return
        with surely():
            scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales by itself.
            scale = 1 if scale is None else scale
            trained = {name: each for name, each in self._parameters_of(optimizer).items() if each.requires_grad}
            own = {name: each.grad / scale for name, each in trained.items() if each.grad is not None}
            ids = set(map(id, trained.values()))
            last = next((each for each in reversed(notes.used) if each & ids), ids)
            for name, each in reversed(trained.items()):
                kind = LAST_LAYER if id(each) in last else ""
                notes.shared(Stage.GRADIENT, name, own[name] if name in own else torch.zeros_like(each), kind)
            settings = [{key: x for key, x in group.items() if key != "params"} for group in optimizer.param_groups]
            notes.shared(Stage.SETTING, f"{type(optimizer).__name__}.param_groups", settings)
            notes.calls["updates"] += 1
            path = orders.gradients / f"{derive(repr(notes.moment), notes.calls['updates']):x}.pt"
            if orders.moments is None:
                torch.save(own, path)
            elif path.exists():
                for name, gradient in torch.load(path, "cpu", weights_only=False).items():
                    if name in own and (mine := trained[name].grad) is not None and mine.shape == gradient.shape:
                        mine.detach().copy_(gradient.to(mine.device) * scale)

    def after_update(self, optimizer: Optimizer, *_: object) -> None:
        if self.training is None:
            note(UPDATES_UNSEEN)
            return
        with surely():
            for name, parameter in self._parameters_of(optimizer).items():
                self.training.shared(Stage.WEIGHTS, name, parameter, "updated")

    def _parameters_of(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        everyone = [each for group in optimizer.param_groups for each in group["params"]]
        names = (self.parameters.get(id(each), f"parameter {number}") for number, each in enumerate(everyone))
        return {name: each for name, each in zip(names, everyone) if not torch.nn.parameter.is_lazy(each)}


def _rank() -> int:
    return dist.get_rank() if has_group() else 0


def _is_wrapper(module: Module) -> bool:
    """A script may wrap its network only if it has several ranks, so the names must not depend on that."""
    return isinstance(module, DistributedDataParallel) or hasattr(module, "_orig_mod")


def _kind_of(layer: Module) -> str:
    if layer.training and isinstance(layer, _BatchNorm) and not isinstance(layer, torch.nn.SyncBatchNorm):
        return "BatchNorm"
    return "dropout" if layer.training and is_dropout(layer) else ""


def _over_the_batch(loss: Module) -> str | None:
    if getattr(loss, "batch", None) is True and not isinstance(loss, GlobalLoss):
        return f"{type(loss).__name__}(batch=True)"
    return type(loss).__name__ if isinstance(loss, ContrastiveLoss | BarlowTwinsLoss) else None


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(each, f"{name}[{key!r}]")
    elif isinstance(value, torch.Tensor):
        if not (torch.nn.parameter.is_lazy(value) or value.is_nested or value.is_meta):
            yield name, value
    elif isinstance(value, np.ndarray | np.generic | int | float) and np.asarray(value).dtype.kind in "biuf":
        yield name, torch.from_numpy(np.array(value, np.float64))


def _measured(
    moment: Moment,
    stage: Stage,
    name: str,
    value: object,
    call: int = 1,
    kind: str = "",
    samples: tuple[Sample, ...] = (),
) -> Iterator[Measured]:
    """A tensor with a row for each sample is noted row by row, so that it can be found on whichever rank has it."""
    for path, tensor in _tensors_in(value, name):
        by_row = bool(samples) and tensor.shape[:1] == (len(samples),)
        owners = [(each,) for each in samples] if by_row else [samples]
        precision = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_cuda and precision == "float32":
            precision = "tf32" if _uses_tf32() else precision
        for owner, sketch in zip(owners, sketches(tensor, len(owners))):
            shape = tuple(tensor.shape[by_row:])
            yield Measured(moment, _rank(), stage, path, call, owner, shape, sketch, kind, precision, tensor.is_cuda)


def _note_autocast(enter: Call, context: torch.autocast) -> object:
    entered = enter(context)
    if torch.is_autocast_enabled(context.device):
        note(Autocast(str(torch.get_autocast_dtype(context.device)).removeprefix("torch.")))
    return entered


def _uses_tf32() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32
    except RuntimeError:  # The script has chosen a precision by torch's newer settings.
        return True


_recorder = _Recorder()
on(RunOpen)(_recorder.run)
on(StepInEpoch)(_recorder.step)
on(FirstStepIsNext)(lambda event: setattr(_recorder, "saved", event))
on(EngineStarted)(lambda event: _recorder.engines.update({id(event.feed.run.effects.setting): event.engine}))
wrap(torch.autocast, "__enter__", uncompiled(_note_autocast))
wrap(PreparedLoader, "gather", _recorder.gather)
wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", _recorder.note_plateau)
register_module_forward_pre_hook(_recorder.before_forward)
register_module_forward_hook(_recorder.after_forward)
register_optimizer_step_pre_hook(_recorder.before_update)
register_optimizer_step_post_hook(_recorder.after_update)
