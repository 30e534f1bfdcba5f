"""`epochwise verify` on a script with known faults. Most tests make only the runs of one check, and fork them."""

import contextlib
import functools
import io
import json
import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest

from epochwise.__main__ import main
from epochwise.utils.messages import brief
from epochwise.watch.trial.launch import Launcher
from epochwise.watch.verify.command import Verification, status_of
from support.launching import ROOT, finish, start
from support.processes import family_of, survivors
from support.ranks import run_alone, wait_for

JOB = str(ROOT / "tests/support/trial_job.py")


def _verdicts(folder, words, checks, ranks, steps, timeout):
    os.chdir(folder)
    verification = Verification(Launcher((JOB, *words.split()), folder / "scratch", timeout, 1), ranks, steps)
    if verification.failure:
        return verification.verdicts()
    return [verification.repeat(is_fresh=False) if x == "repeat" else getattr(verification, x)() for x in checks]


def verdicts(folder, words, *checks, ranks=2, steps=3, timeout=60):
    return run_alone(_verdicts, folder, words, checks, ranks, steps, timeout)


@pytest.mark.parametrize(
    ("words", "check", "expected"),
    [
        ("norm", "ranks", r"step 1 of epoch 1, the output of BatchNorm2d '1'.*record \d+.*statistics.*invariant=True"),
        ("norm autocast", "ranks", "BatchNorm2d '1'.*statistics.*invariant=True"),
        ("dropout", "ranks", "the output of Dropout '2'.*mask.*invariant=True"),
        ("dropout invariant windows", "ranks", "the gradient of.*Dropout '2'.*sliding window.*in one call"),
        ("contrastive", "ranks", "the gradient of.*ContrastiveLoss is no mean.*GlobalLoss"),
        ("dice autocast", "ranks", r"the gradient of.*DiceLoss\(batch=True\) is no mean.*GlobalLoss"),
        ("padding", "ranks", r"batch\['image'\].*the shape.*collate_fn collate.*shares its batch"),
        ("sum", "ranks", "the gradient of.*a sum over samples.*reduction='sum'"),
        ("sum closure", "ranks", "the gradient of.*a sum over samples"),
        ("sum sanity", "ranks", "the gradient of.*a sum over samples"),
        ("own-dice", "ranks", "the gradient of Sequential.2.*no mean over samples.*GlobalLoss"),
        ("no-ddp", "ranks", "do not average their gradients"),
        ("scaled-rate", "ranks", r"\['lr'\].*0.02 in place of 0.01"),
        ("score", "ranks", "the validation in epoch 1, the gathered list"),
        ("plateau own-loss", "ranks", r"given to ReduceLROnPlateau.*one rank's own loss.*report\['loss'\]"),
        ("plateau own-loss", "resume", r"given to ReduceLROnPlateau.*running sum.*report\['loss'\]"),
        ("unseeded workers", "repeat", r"batch\['image'\].*The transform AddNoise draws from a generator"),
        ("no-seed", "repeat", "built without a seed"),
        ("no-scheduler", "resume", "lacks scheduler .StepLR.*parts="),
        ("no-average", "resume", "lacks average .AveragedModel.*parts="),
        ("no-shadow", "resume", "lacks shadow .copy of the weights.*parts="),
    ],
)
def test_a_fault_is_found_and_named(tmp_path, words, check, expected):
    (verdict,) = verdicts(tmp_path, words, check)
    assert status_of([verdict]) == 1, verdict
    assert re.search(expected, str(verdict), re.DOTALL), verdict


@pytest.mark.parametrize(
    ("words", "ranks", "steps"),
    [
        ("norm dropout invariant dice global autocast look rare eager plateau", 2, 3),
        ("sum reduction accumulate autocast sized", 3, 4),
        ("engine norm dice invariant length", 2, 3),
    ],
)
def test_the_remedies_pass(tmp_path, words, ranks, steps):
    found = verdicts(tmp_path, words, "repeat", "ranks", "resume", ranks=ranks, steps=steps)
    assert [each.result for each in found] == ["same"] * 3, found
    assert "with an uneven step and a filler" in found[1].summary
    assert ("with their scores" in found[0].summary) == ("engine" not in words)


def test_an_inference_goes_on_in_the_middle_however_rarely_it_saves(tmp_path):
    assert [each.result for each in verdicts(tmp_path, "inference", "ranks", "resume")] == ["same"] * 2


def test_a_network_that_refuses_one_sample_is_checked_without_a_filler(tmp_path):
    (verdict,) = verdicts(tmp_path, "flat-norm invariant", "ranks")
    assert verdict.result == "same" and "but no filler" in verdict.summary, verdict


@pytest.mark.parametrize(
    ("words", "check", "expected"),
    [
        ("stock", "repeat", "no step through epochwise"),
        ("hang", "repeat", "no step for 2 s"),
        ("accumulate", "repeat", "No optimizer made a step.*--steps"),
        ("cleared sum", "ranks", "Every gradient was missing or 0"),
        ("stock-training", "repeat", "An optimizer made a step, but no training loader"),
        ("fail", "ranks", "status 1 on rank.*this rank has failed"),
        ("no-group no-ddp", "ranks", "no process group"),
        ("presharded", "ranks", "data of its own"),
        ("dated", "resume", "did not go on from a checkpoint"),
        ("dated inference", "resume", "did not go on from a checkpoint"),
    ],
)
def test_a_check_that_was_not_made_does_not_pass(tmp_path, words, check, expected):
    found = verdicts(tmp_path, words, check, timeout=2 if words == "hang" else 60)
    assert status_of(found) == 2 and all(each.result == "not checked" for each in found), found
    assert re.search(expected, found[0].summary, re.DOTALL), found


def test_a_record_that_holds_an_array_is_named_in_one_line():
    assert brief({"image": np.eye(2)}) == "{'image': array([[1., 0.], [0., 1.]])}"


def _all_verdicts(folder, *words):
    os.chdir(folder)
    verification = Verification(Launcher((JOB, *words), folder / "scratch", 60, 1), 2, 3)
    verification.repeat = functools.partial(verification.repeat, is_fresh=False)
    return verification.verdicts()


def test_the_training_is_checked_though_the_validation_comes_too_late(tmp_path):
    found = run_alone(_all_verdicts, tmp_path, "late", "norm")
    assert [each.result for each in found] == ["same", "differs", "same", "not checked"], found
    assert "only the training is compared" in found[3].summary


def test_a_real_runs_files_are_neither_read_nor_changed(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/resume.pt").write_text("A job that read this would fail.")
    (verdict,) = verdicts(tmp_path, "disk out={scratch}", "resume")
    assert verdict.result == "same", verdict
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoints", "scratch"]
    assert [each.read_text() for each in (tmp_path / "checkpoints").iterdir()] == ["A job that read this would fail."]
    # The restart has the folder of the run that was killed.
    assert sorted(len(each.read_text().split()) for each in tmp_path.glob("scratch/*/scratch/pids")) == [1, 2]


def _answer(folder, *arguments):
    os.chdir(folder)
    os.environ.pop("PYTHONHASHSEED", None)
    sys.stdin = io.StringIO("n\n")
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as ending:
        main(["verify", *arguments])
    return ending.value.code, output.getvalue()


@pytest.mark.parametrize("arguments", [[JOB], ["--yes"], ["--yes", "absent.py"], ["--yes", "--ranks", "0", JOB]])
def test_nothing_runs_without_a_yes_and_a_script(tmp_path, arguments):
    assert run_alone(_answer, tmp_path, *arguments) == (2, "")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_sees_the_order_of_a_set_in_a_module_and_answers_in_json(tmp_path):
    shutil.copy(JOB, tmp_path / "job.py")
    status, printed = run_alone(_answer, tmp_path, "--yes", "--json", "-m", "job", "set", "--ranks")
    answer = json.loads(printed)
    assert [each["result"] for each in answer["checks"]] == ["differs", "not checked", "not checked"]
    assert status == answer["status"] == 1 and "Sort listings and sets" in answer["checks"][0]["remedy"]


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    job = start("-m", "epochwise", "verify", "--yes", JOB, "hang", "workers", cwd=tmp_path)
    try:
        wait_for((tmp_path / "out/hangs").exists, seconds=60)
        family = family_of([job])
        assert len(family) == 3 and list(tmp_path.glob("epochwise-*"))
    finally:
        job.send_signal(signal.SIGINT)
    finish(job, code=130)
    assert not survivors(family, 5) and not list(tmp_path.glob("epochwise-*"))
