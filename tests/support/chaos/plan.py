"""What a seed stands for: one training job, and the layouts on which it runs."""

import random
from dataclasses import dataclass, replace
from inspect import signature

from monai.engines import SupervisedTrainer

SOURCES = ("map", "stream", "shards", "lanes", "opaque")
LABEL_TYPES = ("uint8", "int16", "int64", "float32", "bool")
CROPS = ("anywhere", "pos_neg", "pos_neg", "classes")
SHARDS = 7

_MOST_WORKERS = 6  # on all ranks together, as each costs a fork
_CAN_ACCUMULATE = "accumulation_steps" in signature(SupervisedTrainer).parameters


@dataclass(frozen=True)
class Layout:
    """How one start of the job runs. None of this should show in its result."""

    ranks: int = 1
    workers: int = 0
    persistent: bool = False
    cache: str = "off"  # or "on", or "small" for one that only a few records fit into
    shortcuts: bool = True
    hold: int = 0  # the steps for which the job keeps each batch, to look at it again


@dataclass(frozen=True)
class Plan:
    seed: int
    driver: str  # "engine" or "loop"
    source: str
    records: int
    epochs: int
    batch: int  # records in a step, on all ranks together
    bad: tuple[int, ...]  # the records that fail to load
    label_type: str
    crop: str
    image_key: bool
    crops: int  # from each record
    augments: bool  # flips, a quarter turn, a scale, a shift and a rotation by zero degrees follow the crop
    normalises: bool  # the nonzero voxels of each sample
    helper: bool  # the record has a volume that is not cropped, and that each sample writes into
    window: int  # steps whose gradients are accumulated
    invariant: bool
    scheduler: str | None  # it moves after each "step" or "epoch"
    validation: str | None  # it runs every few "step"s or after each "epoch"
    save_every: int | None
    layouts: tuple[Layout, ...]  # the job is stopped by a signal on each but the last

    @property
    def is_inference(self):
        """One seed in ten uses its data for inference, and does not train."""
        return self.seed % 10 == 9

    @property
    def is_stopped(self):
        return len(self.layouts) > 1

    @property
    def reference(self):
        """The plainest layout that must give the same steps. It has neither a cache nor any other shortcut."""
        first = self.layouts[0]
        steps_depend_on_layout = self.source == "shards" or (self.source == "opaque" and first.workers > 1)
        if steps_depend_on_layout:
            return replace(first, cache="off", shortcuts=False, hold=0)
        return Layout(shortcuts=False)


def draw_plan(seed):
    draw = random.Random(seed)
    driver = draw.choice(["engine", "engine", "loop"])
    source = draw.choice(SOURCES)
    records = draw.randint(14, 30)
    batch = draw.choice([2, 3, 4, 6])
    crop = draw.choice(CROPS)
    window = draw.choice([1, 1, 2, 3])
    bad = draw.sample(range(records), draw.choice([0, 0, 1, 3]))

    layouts = [_draw_layout(draw, batch)]
    later = _draw_layout(draw, batch)
    if source == "opaque" and max(layouts[0].workers, later.workers) > 1:  # it can resume only as it was
        later = replace(later, ranks=layouts[0].ranks, workers=layouts[0].workers)
    if draw.random() < 0.6:
        layouts.append(later)

    return Plan(
        seed=seed,
        driver=driver,
        source=source,
        records=records,
        epochs=draw.choice([2, 2, 3]),
        batch=batch,
        bad=() if source == "opaque" else tuple(bad),  # an opaque dataset's errors are never skipped
        label_type=draw.choice(LABEL_TYPES),
        crop=crop,
        image_key=draw.random() < 0.5 and crop != "anywhere",
        crops=draw.choice([1, 1, 2]),
        window=window if _CAN_ACCUMULATE or driver == "loop" else 1,
        invariant=draw.random() < 0.5,
        scheduler=draw.choice([None, "step", "epoch"]),
        validation=draw.choice([None, "step", "epoch"]),
        save_every=draw.choice([None, 1, 2]),
        layouts=tuple(layouts),
        augments=(augments := draw.random() < 0.6),
        normalises=augments and draw.random() < 0.4,
        helper=draw.random() < 0.4,
    )


def _draw_layout(draw, batch):
    ranks = draw.choice([count for count in (1, 2, 3) if batch % count == 0])
    return Layout(
        ranks=ranks,
        workers=draw.randint(0, min(4, _MOST_WORKERS // ranks)),
        persistent=draw.random() < 0.7,
        cache=draw.choice(["off", "on", "on", "small"]),
        hold=draw.choice([0, 0, 3]),
    )
