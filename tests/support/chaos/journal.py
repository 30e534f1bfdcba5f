"""What the ranks of a job write down as they run, so that it outlives a rank that is killed."""

import json
from collections import deque
from dataclasses import dataclass, field

from support.chaos.volumes import Sample, samples_of, wrong_voxels
from support.ranks import rank, wait_for

SIGNAL_SENT = "signal-sent"  # the name of a file


class Journal:
    """One rank's lines for one start of the job. From step `gate` on, it holds the job until the signal is sent."""

    def __init__(self, folder, plan, layout, network, gate):
        self._folder = folder
        self._plan = plan
        self._gate = gate
        self._held = deque(maxlen=layout.hold)
        self._masks = None
        if plan.invariant:
            network.dropout.register_forward_hook(self._keep_masks)

    def step(self, epoch, number, batch, filler):
        """Call it between the forward and the backward pass. Then no checkpoint has a step that a journal lacks."""
        samples = [] if filler else samples_of(batch)
        masks = self._masks or [None] * len(samples)
        self._write("step", epoch=epoch, number=number, rows=list(zip(samples, masks)))
        self.check(batch, f"step {number}")
        self._look_again_later(batch, number)
        if self._gate is not None and number >= self._gate:
            wait_for((self._folder / SIGNAL_SENT).exists)

    def score(self, number, value):
        self._write("score", number=number, value=float(value))

    def check(self, batch, where):
        if wrong := wrong_voxels(batch, self._plan):
            self._write("fault", text=f"{where} on rank {rank()} has other voxels in {', '.join(wrong)}")

    def _look_again_later(self, batch, number):
        if self._held and len(self._held) == self._held.maxlen:
            self.check(self._held[0], f"a batch that was kept until step {number}")
        self._held.append(batch)

    def _keep_masks(self, module, inputs, output):
        self._masks = (output != 0).int().flatten(1).tolist()

    def _write(self, kind, **fields):
        with open(self._folder / f"journal{rank()}", "a") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")


@dataclass
class Step:
    epoch: int
    rows: list = field(default_factory=list)  # for each sample of all ranks: the `Sample` and its dropout mask

    @property
    def samples(self):
        return sorted(sample for sample, _ in self.rows)


@dataclass
class History:
    """The journals of all ranks, read back. Steps and scores are listed by the step's number, from 1 on."""

    steps: dict = field(default_factory=dict)
    scores: dict = field(default_factory=dict)  # each rank's
    faults: list = field(default_factory=list)
    repeated: list = field(default_factory=list)  # the steps that ran again after a restart

    def followed_by(self, later):
        repeated = self.repeated + sorted(self.steps.keys() & later.steps.keys())
        return History(self.steps | later.steps, self.scores | later.scores, self.faults + later.faults, repeated)


def read_history(folder):
    history = History()
    for path in sorted(folder.glob("journal*")):
        *whole_lines, _ = path.read_text().split("\n")
        for line in map(json.loads, whole_lines):
            if line["kind"] == "step":
                step = history.steps.setdefault(line["number"], Step(line["epoch"]))
                step.rows += [(Sample(number, *map(tuple, place)), mask) for (number, *place), mask in line["rows"]]
            elif line["kind"] == "score":
                history.scores.setdefault(line["number"], []).append(line["value"])
            else:
                history.faults.append(line["text"])
    return history
