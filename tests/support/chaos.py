"""A seeded campaign: real jobs get a random signal at a random moment, and start again on another layout.

make chaos ARGS="TRIALS FIRST_SEED"
"""

import pickle
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from inspect import signature
from pathlib import Path

import psutil
import torch
from ignite.engine import Events
from monai import handlers as H
from monai import transforms as T
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.losses import DiceCELoss

from epochwise import PipelineHandler, ResumeHandler, Stream
from support.ranks import family_of, rank, run_ranks, start_ranks, survivors, wait_for, world
from support.toys import gap, records, wrapped

RECORDS, BATCH, EPOCHS = 14, 6, 3


class Scan(T.Transform):
    def __call__(self, record):
        rows = torch.rand(1, 72, 72, 1, generator=torch.Generator().manual_seed(record["id"]))
        return {
            "id": record["id"],
            "image": rows.repeat(1, 1, 1, 64),
            "label": (rows > 0.5).repeat(1, 1, 1, 64).float(),
        }


def thinned(batch, *_):
    """Batches have their real size, 12 MB a step, but the network sees few of their voxels."""
    return tuple(batch[key].as_subclass(torch.Tensor)[..., ::8, ::8, ::32].double() for key in ("image", "label"))


def shard(number):
    return records(RECORDS)[number::5]


def job(folder, options, workers, cache):
    steps = T.Compose(
        [Scan(), T.RandSpatialCropd(("image", "label"), [64] * 3), T.RandShiftIntensityd("image", 0.1, prob=0.5)]
    )
    dataset = {
        "map": lambda: Dataset(records(RECORDS), steps),
        "stream": lambda: Stream(lambda: iter(records(RECORDS)), steps, shuffle=5),
        "lanes": lambda: Stream.from_shards(range(5), shard, steps, shuffle=2, lanes=6),
    }[options["source"]]()
    loader = DataLoader(dataset, batch_size=BATCH // world(), shuffle=options["source"] == "map", num_workers=workers)
    torch.manual_seed(1)
    layers = [
        torch.nn.Conv3d(1, 4, 1, bias=False),
        torch.nn.BatchNorm3d(4),
        torch.nn.Dropout(0.2),
        torch.nn.Conv3d(4, 1, 1),
    ]
    network = torch.nn.Sequential(*layers).double()
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    trainer = SupervisedTrainer(
        *("cpu", EPOCHS, loader, wrapped(network), optimizer, DiceCELoss(sigmoid=True, batch=True)),
        prepare_batch=thinned,
        decollate=False,
        train_handlers=[ResumeHandler(folder, every=options["every"]), PipelineHandler(cache=cache, invariant=True)],
        **{"accumulation_steps": options["window"]} if options["window"] > 1 else {},
    )
    if options["scheduler"]:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        H.LrScheduleHandler(scheduler, print_lr=False, epoch_level=options["scheduler"] == "epoch").attach(trainer)
    if options["validation"]:
        metric = {"mae": H.MeanAbsoluteError(output_transform=lambda output: (output["pred"], output["label"]))}
        validation = DataLoader(Dataset(records(4), Scan()), num_workers=min(workers, 1))
        evaluator = SupervisedEvaluator(
            "cpu", validation, trainer.network, prepare_batch=thinned, key_val_metric=metric, decollate=False
        )
        PipelineHandler(cache=cache).attach(evaluator)
        if rank() == 0:
            saving = {"save_key_metric": True, "key_metric_negative_sign": True, "key_metric_filename": "best.pt"}
            H.CheckpointSaver(str(folder), {"network": network}, **saving).attach(evaluator)
        by_epoch = options["validation"] == "epoch"
        H.ValidationHandler(1 if by_epoch else 2, evaluator, by_epoch).attach(trainer)
    log = folder / f"steps{len(list(folder.glob('attempt*')))}"

    @trainer.on(Events.ITERATION_STARTED)
    def note():
        with open(log, "a") as file:
            for each in [] if trainer.state.filler else trainer.state.batch["id"].tolist():
                file.write(f"{trainer.state.iteration} {each}\n")

    trainer.run()
    return flattened(network.state_dict())


def flattened(state):
    return torch.cat([each.double().flatten() for each in state.values()])


def steps_in(folder):
    """For each attempt: the records of each step that it began."""
    attempts = []
    for log in sorted(folder.glob("steps*")):
        attempts.append({})
        for step, record in (map(int, line.split()) for line in log.read_text().splitlines()):
            attempts[-1][step] = sorted([*attempts[-1].get(step, ()), record])
    return attempts


def disturb(folder, options, draw, total):
    """Returns the signal, or None if the job was over first."""
    (attempt := folder / f"attempt{len(list(folder.glob('attempt*')))}").mkdir()
    ranks = start_ranks(draw.randint(1, 3), attempt, job, folder, options, draw.randint(0, 2), draw.random() < 0.5)
    number, step, delay = (
        draw.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]),
        draw.randint(0, total),
        draw.random(),
    )
    log, choice = folder / f"steps{len(list(folder.glob('attempt*')))}", draw.random()

    def is_there():
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return step == 0 or any(int(line.split()[0]) >= step for line in lines) or not any(p.is_alive() for p in ranks)

    try:
        wait_for(is_there)
        time.sleep(delay * (0.1 if step else 0.6))
        family, sent = family_of(ranks), None
        with suppress(psutil.NoSuchProcess, IndexError):
            family[int(choice * len(family))].send_signal(number)
            sent = number
        # Before the process group stands, nothing can tell the other ranks: that is the launcher's job.
        left = survivors(family, 30 if log.exists() else 3)
        assert not left or not log.exists(), f"{len(left)} processes outlived {number.name}"
    finally:
        survivors(family_of(ranks), 0)
    results = [pickle.loads(path.read_bytes()) for path in attempt.iterdir() if path.stat().st_size]
    return None if sum(map(torch.is_tensor, results)) == len(ranks) else sent


def trial(seed):
    """Raises if the job differs from an undisturbed one. Returns the signals that stopped it."""
    draw = random.Random(seed)
    can_accumulate = "accumulation_steps" in signature(SupervisedTrainer).parameters
    options = {
        "source": draw.choice(["map", "stream", "lanes"]),
        "window": draw.choice([1, 2 if can_accumulate else 1]),
        "scheduler": draw.choice([None, "step", "epoch"]),
        "validation": draw.choice([None, "step", "epoch"]),
        "every": draw.choice([None, 1, 2]),
    }
    with tempfile.TemporaryDirectory() as name:
        whole, folder = Path(name, "whole"), Path(name, "disturbed")
        whole.mkdir(), folder.mkdir()
        (expected,) = run_ranks(1, job, whole, options, 0, False)
        (steps,) = steps_in(whole)
        assert sorted(each for step in steps.values() for each in step) == sorted([*range(RECORDS)] * EPOCHS)
        sent = disturb(folder, options, draw, len(steps))
        (folder / "attempt-last").mkdir()
        found = run_ranks(draw.randint(1, 3), job, folder, options, draw.randint(0, 1), draw.random() < 0.5)
        assert all(gap(each, expected) < 1e-9 for each in found), f"other weights after {sent}: {options}"
        attempts = steps_in(folder)
        assert {step: ids for each in attempts for step, ids in each.items()} == steps, (
            f"other records after {sent}: {options}"
        )
        if sent != signal.SIGKILL:
            assert sum(map(len, attempts)) == len(steps), f"a step ran twice after {sent}: {options}"
        if options["validation"]:
            best = [flattened(torch.load(each / "best.pt")) for each in (whole, folder)]
            assert gap(*best) < 1e-9, f"another best model after {sent}: {options}"
    return sent.name if sent else "over before the signal"


def campaign(trials=300, first=0):
    outcomes = Counter()
    for seed in range(first, first + trials):
        try:
            outcomes[trial(seed)] += 1
        except AssertionError as error:
            outcomes["FAILED"] += 1
            print(f"seed {seed} FAILED: {error}", flush=True)
        if outcomes.total() % 20 == 0 or outcomes.total() == trials:
            print(f"{outcomes.total()} trials: {dict(outcomes)}", flush=True)
    return outcomes["FAILED"]


def main():
    sys.exit(bool(campaign(*map(int, sys.argv[1:]))))
