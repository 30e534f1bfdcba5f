"""Jobs whose checkpoint folders are kept in `fixtures/resume-N.tar.gz`, for each format N.

To store a new format, run `python -m support.stored_jobs fixtures/resume-N.tar.gz` in `tests`. Names of jobs after
the file's name pick some of them. The jobs must stay as they are, because the stored folders belong to them.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Events
from monai import handlers as H
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from epochwise import PipelineHandler, ResumeHandler, prepare
from support.ranks import rank, run_ranks, world
from support.toys import Sample, adam, model, records, trainer_for, weights, wrapped


class Crash(Exception):
    pass


def crash_if(condition):
    if condition:
        if world() > 1:
            torch.distributed.barrier()  # Each rank gets this far before one of them fails.
        raise Crash


def training_data():
    torch.manual_seed(rank())
    return DataLoader(Dataset(records(12), Sample()), batch_size=4 // world(), shuffle=True)


def evaluator_for(network, count):
    metric = H.MeanAbsoluteError(output_transform=H.from_engine(["pred", "label"]))
    data = DataLoader(Dataset(records(count), Sample()))
    return SupervisedEvaluator("cpu", data, network, key_val_metric={"mae": metric}, val_handlers=[PipelineHandler()])


def loop(folder, stop):
    network, steps = wrapped(torch.nn.Sequential(torch.nn.Dropout(0.2), model())), 0
    optimizer, scaler = adam(network), torch.amp.GradScaler("cpu", growth_interval=2)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
    noise, shift, centre = torch.Generator().manual_seed(rank()), np.random.default_rng(5), torch.zeros(6).double()
    progress = {"step": 0, "own losses": [], "counts": np.zeros(2)}
    parts = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "centre": centre, "progress": progress}
    with prepare(training_data(), network=network, seed=0) as loader:
        loader.resume(folder, every=1, parts=parts | {"noise": noise, "shift": shift})
        for _ in loader.epochs(3):
            for batch in loader:
                crash_if(progress["step"] == stop)
                optimizer.zero_grad()
                images = batch["image"] + torch.rand(6, generator=noise) + shift.random() - centre
                loss = torch.nn.functional.mse_loss(network(images), batch["label"])
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                centre += 0.1
                progress["own losses"].append(loss.item())
                progress["counts"] += (1, 2)
                progress["step"] += 1
                steps += 1
            scheduler.step()
    return steps, [*weights(network).tolist(), *progress["own losses"], *progress["counts"], scaler.get_scale()]


def engine(folder, stop, validation=Events.EPOCH_COMPLETED):
    """Its handlers before and after the validation each change the result, and the later one reads the loss."""
    network, steps = torch.nn.Sequential(torch.nn.Dropout(0.2), model()), []
    metric = H.MeanAbsoluteError(output_transform=lambda output: (output["pred"], output["label"]))
    handlers = PipelineHandler(seed=0), ResumeHandler(folder, every=1)
    trainer = trainer_for(training_data(), *handlers, network=network, key_train_metric={"mae": metric})
    evaluator, state = evaluator_for(network, 4), trainer.state
    scheduler = torch.optim.lr_scheduler.MultiStepLR(trainer.optimizer, [1, 2], 0.5)
    state.level, state.losses = 0, []

    def validate():
        crash_if(stop == ("validation", state.iteration))
        evaluator.run(state.epoch)

    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: setattr(state, "level", state.level + 1))
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: crash_if(stop == ("step", state.iteration)))
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: steps.append(1))
    trainer.add_event_handler(validation, lambda: crash_if(stop == ("handlers", state.iteration)))
    trainer.add_event_handler(validation, lambda: scheduler.step())
    trainer.add_event_handler(validation, validate)
    trainer.add_event_handler(validation, lambda: state.losses.append(state.output["loss"].item()))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: state.losses.append(state.metrics["mae"]))
    trainer.run()
    return len(steps), [*weights(network).tolist(), evaluator.state.best_metric, *state.losses[-4:], state.level]


def engine_by_steps(folder, stop):
    return engine(folder, stop, Events.ITERATION_COMPLETED(every=2))


def inference(folder, stop):
    ids, steps = [], 0
    with prepare(DataLoader(Dataset(records(8), Sample())), uneven="free") as loader:
        loader.resume(folder, every=1, parts={"ids": ids})
        for batch in loader:
            crash_if(steps == stop)
            ids.append(batch["id"].item())
            steps += 1
        return steps, loader.gather(ids)


def evaluation(folder, stop):
    evaluator, steps = evaluator_for(model(), 8), []
    ResumeHandler(folder, every=1).attach(evaluator)
    evaluator.add_event_handler(Events.ITERATION_STARTED, lambda: crash_if(len(steps) == stop) or steps.append(1))
    evaluator.run()
    return len(steps), [evaluator.state.metrics["mae"]]


def sharded(folder, stop):
    """Its folder is in `fixtures/resume-3-sharded.tar.gz`, from two ranks that stopped after four steps."""
    network, progress = model(), {"step": 0}
    if world() > 1:
        fully_shard(network, mesh=init_device_mesh("cpu", (world(),)))
    optimizer, steps = adam(network), 0
    with prepare(training_data(), network=network, seed=0) as loader:
        loader.resume(folder, every=1, parts={"optimizer": optimizer, "progress": progress})
        for _ in loader.epochs(3):
            for batch in loader:
                crash_if(progress["step"] == stop)
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(network(batch["image"]), batch["label"]).backward()
                optimizer.step()
                progress["step"] += 1
                steps += 1
    whole = [each.full_tensor() if world() > 1 else each for each in network.parameters()]
    return steps, torch.cat([each.flatten() for each in whole]).tolist()


JOBS = {  # the job, its ranks, and where it is stopped
    "loop-1": (loop, 1, 4),
    "loop-2": (loop, 2, 4),
    "engine-1": (engine, 1, ("step", 5)),
    "engine-2": (engine, 2, ("step", 5)),
    "engine-after-an-epochs-steps": (engine, 1, ("handlers", 6)),
    "engine-in-a-validation": (engine, 2, ("validation", 6)),
    "engine-in-a-steps-validation": (engine_by_steps, 1, ("validation", 4)),
    "inference-1": (inference, 1, 3),
    "inference-2": (inference, 2, 3),
    "evaluation-1": (evaluation, 1, 3),
    "evaluation-2": (evaluation, 2, 3),
}


def store(path, names):
    with tempfile.TemporaryDirectory() as root, tarfile.open(path, "x:gz") as archive:
        for name in names:
            job, ranks, stop = JOBS[name]
            failures = run_ranks(ranks, job, Path(root, name), stop, may_fail=True)
            assert all("Crash" in each.traceback for each in failures), failures
            for file in sorted(Path(root, name).glob("*.pt")):
                if file.name != "resume.previous.pt":
                    archive.add(file, f"{name}/{file.name}")


if __name__ == "__main__":
    from support import stored_jobs  # The ranks must be able to import the jobs.

    stored_jobs.store(sys.argv[1], sys.argv[2:] or JOBS)
