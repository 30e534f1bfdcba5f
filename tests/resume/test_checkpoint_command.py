"""`epochwise checkpoint` shows a folder, and writes weights that the bare network loads."""

import shutil
import threading
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from epochwise import prepare
from epochwise.__main__ import main
from support.ranks import run_ranks
from support.stored_jobs import training_data
from support.toys import adam, gap, model, weights, wrapped

FIXTURES = Path(__file__).parents[1] / "fixtures"


def command(*words):
    main(["checkpoint", *map(str, words)])


def train(folder, kind="plain", epochs=2, **more):
    bare = model()
    if kind == "sharded":
        fully_shard(bare, mesh=init_device_mesh("cpu", (2,)))
    network = bare if kind == "sharded" else wrapped(bare)
    saved = torch.compile(network, backend="eager") if kind == "compiled" else network  # Running it would be slow.
    optimizer = adam(network)
    with prepare(training_data(), network=saved, seed=7) as loader:
        loader.resume(folder, every=1, parts={"optimizer": optimizer, **more})
        for _ in loader.epochs(epochs):
            for batch in loader:
                optimizer.zero_grad()
                network(batch["image"]).square().mean().backward()
                optimizer.step()
    return torch.cat([(x.full_tensor() if kind == "sharded" else x).detach().flatten() for x in bare.parameters()])


def loaded(path):
    network = model()
    network.load_state_dict(torch.load(path, weights_only=True))
    return weights(network)


@pytest.mark.parametrize("kind", ["plain", "sharded"])
def test_the_bare_network_loads_the_weights_of_two_ranks(tmp_path, capsys, kind):
    expected = run_ranks(2, train, tmp_path / "run", kind)[0]
    command("info", tmp_path / "run")
    lines = ["epoch 2, finished", "step  6", "seed  7", "ranks 2", "parts 'network', 'optimizer'"]
    assert capsys.readouterr().out.splitlines()[1:] == lines
    command("export", tmp_path / "run", tmp_path / "model.pt")
    assert gap(loaded(tmp_path / "model.pt"), expected) == 0 < gap(expected, weights(model()))


def test_a_part_is_chosen_and_no_file_is_replaced_unasked(tmp_path):
    expected, file = train(tmp_path, "compiled", teacher=model()), tmp_path / "model.pt"
    command("export", tmp_path, file, "--part", "teacher")
    for words, text in [
        ((tmp_path, file), "--force"),
        ((tmp_path, file, "--force", "--part", "optimizer"), "one of 'network', 'teacher'"),
        ((tmp_path, tmp_path / "resume.pt", "--force"), "the job itself uses"),
        ((tmp_path, tmp_path / "no/model.pt"), "could not be written"),
        ((tmp_path / "nothing", file, "--force"), "holds no checkpoint"),
    ]:
        with pytest.raises(SystemExit, match=text):
            command("export", *words)
    assert gap(loaded(file), weights(model())) == 0
    command("export", tmp_path, file, "--force")
    assert gap(loaded(file), expected) == 0


def test_the_bare_network_loads_averaged_weights(tmp_path):
    train(tmp_path, average=torch.optim.swa_utils.AveragedModel(model()))
    command("export", tmp_path, tmp_path / "model.pt", "--part", "average")
    assert gap(loaded(tmp_path / "model.pt"), weights(model())) == 0


@pytest.mark.filterwarnings("error:epochwise")
def test_exports_beside_a_running_job_neither_fail_nor_disturb_it(tmp_path):
    train(tmp_path / "run", epochs=1)
    results, seen = [], set()
    job = threading.Thread(target=lambda: results.extend(run_ranks(1, train, tmp_path / "run", epochs=15)))
    job.start()
    while job.is_alive():
        command("export", tmp_path / "run", tmp_path / "model.pt", "--force")
        seen.add(loaded(tmp_path / "model.pt").sum().item())
    assert len(seen) > 1
    assert gap(results[0], train(tmp_path / "whole", epochs=15)) == 0


@pytest.mark.parametrize(
    "name", ["bundle-1", "bundle-1-nested", "bundle-2", "resume-2", "resume-3", "resume-3-sharded", "resume-4"]
)
def test_every_format_is_shown_and_exported(tmp_path, capsys, name):
    if name.startswith("bundle"):
        shutil.copy(FIXTURES / f"{name}.pt", tmp_path / "resume.pt")
    else:
        shutil.unpack_archive(FIXTURES / f"{name}.tar.gz", tmp_path)
    for path in tmp_path.rglob("resume.pt"):
        command("info", path.parent)
        assert "\nepoch " in capsys.readouterr().out
        if path.parent.name.startswith(("inference", "evaluation")):
            continue
        command("export", path.parent, tmp_path / "model.pt", "--force")
        found = torch.load(tmp_path / "model.pt", weights_only=True)
        if "sharded" in name:
            assert gap(loaded(tmp_path / "model.pt"), weights(model())) > 0
        else:  # These are the project's own files, so they may be unpickled.
            stored = torch.load(path, weights_only=False)["parts"]["network"]
            torch.testing.assert_close(found, dict(stored), rtol=0, atol=0)
