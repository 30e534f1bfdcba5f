"""A trial of inference: ranks that do not wait for each other go once through a plan's data, and are stopped."""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from epochwise import prepare
from support.chaos.loaders import training_loader
from support.chaos.noise import collect_garbage_at_random
from support.chaos.starts import SIGNALS
from support.chaos.volumes import samples_of, wrong_voxels
from support.processes import family_of, survivors
from support.ranks import rank, run_ranks, start_ranks, wait_for


def infer(plan, layout, checkpoints, log, is_held=False):
    """Returns the samples of all ranks. With `is_held`, the job waits before its end, so that its signal finds it."""
    os.environ["EPOCHWISE_SHORTCUTS_OFF"] = "" if layout.shortcuts else "all"
    collect_garbage_at_random(f"{plan.seed} {log.name} {rank()}")
    samples, pace = [], random.Random(rank())
    with prepare(training_loader(plan, layout), uneven="free", cache=layout.cache != "off", seed=plan.seed) as loader:
        loader.resume(checkpoints, every=plan.save_every, parts={"samples": samples})
        for batch in loader:
            assert not wrong_voxels(batch, plan), "wrong voxels"
            with open(log, "a") as file:
                file.write("".join(f"{each.id}\n" for each in samples_of(batch)))
            samples += [(each.id, *each.corner) for each in samples_of(batch)]
            time.sleep(pace.random() / 50)
        if is_held:
            time.sleep(60)
        return loader.gather(samples)


def run_inference_trial(plan):
    """Raises an `AssertionError` whose text begins with the kind of fault. Returns the signal that stopped the job."""
    plan, draw = replace(plan, bad=(), crops=1), random.Random(f"inference {plan.seed}")
    first, last = plan.layouts[0], plan.layouts[-1]
    number = draw.choice(SIGNALS)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        reference = run_ranks(plan.reference.ranks, infer, plan, plan.reference, folder / "plain", folder / "plain.log")
        log = folder / "log"
        log.touch()
        ranks = start_ranks(first.ranks, folder, infer, plan, first, folder / "saves", log, is_held=True)
        try:
            cases = draw.randint(1, plan.records)
            wait_for(lambda: len(log.read_text().split()) >= cases, seconds=120)
            for each in ranks:  # A launcher signals all ranks.
                os.kill(each.pid, number)
            assert not survivors(family_of(ranks), 30), f"processes outlived {number.name}"
        finally:
            survivors(family_of(ranks), 0)
        results = run_ranks(last.ranks, infer, plan, last, folder / "saves", log, seconds=120)
        runs = Counter(map(int, log.read_text().split()))

    name = f"inference after {number.name}"
    assert sorted(runs) == list(range(plan.records)), f"lost cases: {name} ran {sorted(runs)}"
    for samples in results:
        assert sorted(each[0] for each in samples) == sorted(runs), f"a wrong gather: {name} gave {samples}"
        if plan.source != "opaque":  # Its crops depend on where it goes on.
            assert sorted(samples) == sorted(reference[0]), f"other crops: {name} gave {samples}"
    if first.ranks == last.ranks and (number != signal.SIGKILL or plan.save_every):
        most = first.ranks * max(plan.save_every, plan.batch // first.ranks) if number == signal.SIGKILL else 0
        assert runs.total() - plan.records <= most, f"repeated cases: {name} ran {runs.total()} of {plan.records}"
    return number
