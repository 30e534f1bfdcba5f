"""`epochwise profile`. Its arithmetic is tested on spans with known times, and its runs on transforms that sleep."""

import contextlib
import io
import json
import os
import re
from collections import Counter

import pytest

from epochwise.__main__ import main
from epochwise.watch.profile.figures import Figures, advice_for, costs_of
from epochwise.watch.profile.spans import Span, TimedPass
from support.ranks import run_alone

SCRIPT = """
import sys, time, torch, epochwise
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, Dataset

class Read(T.Transform):
    def __call__(self, number):
        time.sleep(0.01)
        return torch.full((1, 4, 4), float(number))

def untold(image):
    return image

steps = [Read(), *[untold] * ("untold" in sys.argv), T.ScaleIntensity(), T.RandFlip(1.0)]
steps += [T.RandGaussianNoise(1.0)] * ("device" in sys.argv)
dataset = CacheDataset(range(8), steps, progress=False) if "eager" in sys.argv else Dataset(range(10**5), steps)
loader = DataLoader(dataset, batch_size=2, shuffle=True, num_workers=int("worker" in sys.argv))
loader = epochwise.prepare(loader, cache="cache" in sys.argv, device="cpu" if "device" in sys.argv else None)
for epoch in range(10**5):
    for batch in loader:
        T.AsDiscrete(threshold=0.5)(batch)
"""


def _printed(folder, *words):
    os.chdir(folder)
    (folder / "job.py").write_text(SCRIPT)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["profile", "--yes", "--steps", "5", "--trace", "trace.json", "job.py", *words])
    return output.getvalue()


@pytest.mark.parametrize(
    ("words", "places"),
    [
        ("", dict.fromkeys(["Read", "ScaleIntensity", "RandFlip"], "in the training process")),
        ("eager", {"Read": "cached", "ScaleIntensity": "cached", "RandFlip": "in the training process"}),
        (
            "cache worker untold",
            {"Read": "cached"} | dict.fromkeys(["untold", "ScaleIntensity", "RandFlip"], "in a worker"),
        ),
        (
            "cache worker device",
            dict.fromkeys(["Read", "ScaleIntensity"], "cached")
            | {"RandFlip": "in a worker", "RandGaussianNoise": "in the training process"},
        ),
    ],
)
def test_the_table_says_where_each_transform_ran(tmp_path, words, places):
    printed = run_alone(_printed, tmp_path, *words.split())
    rows = re.findall(r"^(\w+) +([\d.,]+) +(?:[\d.,]+|-)  (.+)$", printed, re.MULTILINE)
    assert [(name, where) for name, _, where in rows] == list(places.items()), printed
    assert float(rows[0][1].replace(",", "")) >= 10  # It sleeps that long.
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    counts = Counter(each["name"] for each in events)
    assert (counts["step"], counts["Read"]) == {"": (10, 20), "eager": (8, 8)}.get(words, (10, 10))
    assert len({each["pid"] for each in events}) == (3 if "worker" in words else 1)


def figures_of(pipeline, *, caches=False, could_ship=False):
    """Six steps of one record that work for 1 s each, without workers. The pipeline has (name, nature, seconds)."""
    spans, steps, now = [], [], 0.0
    for _ in range(6):
        began = now
        for name, nature, seconds in pipeline:
            spans.append(Span("transform", name, now, now + seconds, 1, 1, "", nature, name in ("Crop", "Warp"), 1))
            spans += [Span("transform", name, now, now, 1, 1, "")] * (name == "Warp")  # the plan's work
            now += seconds
        spans += [Span(kind, "", began, now, 1, 1, "") for kind in ("wait", "load")]
        steps.append(Span("step", "", now, now + 1, 1, 1, ""))
        now += 1
    return Figures(TimedPass("", True, 0, tuple(steps), 6, 0, 0, caches, could_ship, could_ship, frozenset()), spans)


LOAD, CROP, WARP = ("Load", "deterministic", 6), ("Crop", "random", 1), ("Warp", "random", 2)


@pytest.mark.parametrize(
    ("pipeline", "options", "cores", "expected"),
    [
        ([LOAD, CROP], {}, 2, [(6, "cache=True"), (4, "num_workers from 0 to 2")]),
        ([LOAD, CROP], {}, 64, [(7, "num_workers from 0 to 7"), (6, "cache=True")]),
        ([("f", "unknown", 1), LOAD, CROP], {"caches": True}, 1, [(7, "ends at f.*Lambda")]),
        ([CROP, LOAD], {"caches": True}, 1, [(6, "ends at Crop.*move Load")]),
        ([CROP, WARP], {"could_ship": True}, 1, [(2, "device="), (1, "num_workers")]),
        ([WARP, ("Own", "random", 1)], {"could_ship": True}, 1, [(1, "num_workers")]),
        ([("Load", "deterministic", 0.01)], {}, 8, []),
    ],
)
def test_the_advice_has_the_gain_that_the_figures_allow(pipeline, options, cores, expected):
    figures = figures_of(pipeline, **options)
    assert (figures.wait, figures.step - figures.wait) == pytest.approx((sum(each[2] for each in pipeline), 1))
    advice = advice_for(figures, costs_of(figures, figures, []), cores)
    assert [gain for gain, _ in advice] == pytest.approx([gain for gain, _ in expected])
    assert all(re.search(pattern, text) for (_, pattern), (_, text) in zip(expected, advice))
