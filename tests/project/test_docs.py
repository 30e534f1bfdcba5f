"""Runs the snippets of the manual and the README, each page in one process and from top to bottom."""

import json
import os
import pickle
import re

import lmdb
import pytest
import torch
from monai import transforms as T
from monai.bundle import ConfigParser
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.launching import ROOT
from support.ranks import run_alone, run_ranks
from support.toys import Sample, adam, model, records, wrapped

PAGES = sorted(path for path in (ROOT / "docs").glob("*.md") if "```python" in path.read_text())


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def readers_own_names():
    network, loss = wrapped(model()), torch.nn.MSELoss()
    optimizer = adam(network)

    def train_step(engine, batch):
        optimizer.zero_grad()
        loss(network(batch["image"]), batch["label"]).backward()
        optimizer.step()

    pipelines = {"transforms": T.Compose([Sample(), T.RandFlipd("image")]), "val_transforms": Sample()}
    data = {"files": records(7), "val_files": records(3), "device": "cpu"}
    return {"network": network, "loss": loss, "optimizer": optimizer, "train_step": train_step, **pipelines, **data}


def run_snippets(folder, snippets):
    os.chdir(folder)
    names = readers_own_names()
    for snippet in snippets:
        exec(snippet, names)
    return names["trainer"].state.data_report if "trainer" in names else None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manuals_snippets_run(tmp_path, page):
    with lmdb.open(str(tmp_path / "scans.lmdb")) as database, database.begin(write=True) as transaction:
        for key, value in ((b"00000000", {"id": 0}), (b"00000001", {"id": 1}), (b"__len__", 2)):
            transaction.put(key, pickle.dumps(value))
    run_alone(run_snippets, tmp_path, blocks(page, "python"))
    for folder in tmp_path.glob("logs/*"):
        events = EventAccumulator(str(folder)).Reload()
        (tag,) = (tag for tag in events.Tags()["scalars"] if tag.endswith("/records"))
        assert [event.value for event in events.Scalars(tag)] == [7]
    assert page.stem != "index" or len(list(tmp_path.glob("logs/*"))) == 2


def test_the_readmes_example_runs_on_two_ranks(tmp_path):
    change, loop = blocks(ROOT / "README.md", "diff")
    imports = "import epochwise\nfrom monai.data import *\nfrom monai.engines import *\n"
    after = "".join(line[1:] for line in (change + loop).splitlines(keepends=True) if not line.startswith("-"))
    check = "assert loader.report['records'] == 7"
    for report in run_ranks(2, run_snippets, tmp_path, [imports + after, check]):
        assert (report["records"], report["cache_hits"]) == (7, 7)


def test_the_config_entry_builds():
    (entry,) = blocks(ROOT / "docs/bundles.md", "json")
    assert type(ConfigParser({"it": json.loads(entry)}).get_parsed_content("it")).__name__ == "PipelineHandler"
