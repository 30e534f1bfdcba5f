"""Runs the snippets of the manual, each page in one process and from top to bottom, and checks what it quotes."""

import ast
import contextlib
import io
import json
import os
import pickle
import re
import runpy

import lmdb
import pytest
import torch
from monai import transforms as T
from monai.bundle import ConfigParser
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.launching import ROOT
from support.ranks import run_alone, run_ranks
from support.toys import Sample, adam, model, records, wrapped

DOCS = ROOT / "docs"
PAGES = sorted(
    path for path in DOCS.glob("*.md") if "```python" in path.read_text() and not path.stem.startswith("tutorial-")
)
# What the reference's preface says that its examples take for granted.
REFERENCE_NAMES = """
import pickle, torch, epochwise
from ignite.engine import Engine
from monai.data import DataLoader, Dataset, ThreadBuffer
from monai.engines import SupervisedTrainer
from monai.transforms import LoadImage
loader = DataLoader(Dataset(files, transforms), batch_size=2)
"""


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manuals_snippets_run(tmp_path, page):
    with lmdb.open(str(tmp_path / "scans.lmdb")) as database, database.begin(write=True) as transaction:
        for key, value in ((b"00000000", {"id": 0}), (b"00000001", {"id": 1}), (b"__len__", 2)):
            transaction.put(key, pickle.dumps(value))
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/train.json").write_text('{"run": []}')
    torch.save(model().state_dict(), tmp_path / "pretrained.pt")
    snippets = blocks(page, "python")
    if page.stem == "api":
        snippets = [REFERENCE_NAMES + snippet for snippet in snippets]
    run_alone(run_snippets, tmp_path, snippets)
    for folder in tmp_path.glob("logs/*"):
        events = EventAccumulator(str(folder)).Reload()
        (tag,) = (tag for tag in events.Tags()["scalars"] if tag.endswith("/records"))
        assert [event.value for event in events.Scalars(tag)] == [7]
    assert page.stem != "monitoring" or len(list(tmp_path.glob("logs/*"))) == 2


def run_as_a_script(folder, source):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(source, {"__name__": "__main__"})
    return output.getvalue()


def test_the_script_for_gpus_runs_on_cpus_too(tmp_path):
    (script,) = blocks(DOCS / "gpus.md", "python")
    on_cpus = script.replace("torch.cuda.is_available()", "False")
    assert run_ranks(2, run_as_a_script, tmp_path, on_cpus, group=False)[0] == blocks(DOCS / "gpus.md", "text")[0]


def test_the_reference_is_up_to_date():
    reference = runpy.run_path(str(DOCS / "make_reference.py"))["reference"]()
    assert (DOCS / "api.md").read_text() == reference, "Run `make reference`."


def texts_in(path):
    """The strings of a source file that are not docstrings. Each field of an f-string becomes "…"."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def test_each_message_among_the_symptoms_is_in_the_code():
    texts = "\n".join(text for path in (ROOT / "src").rglob("*.py") for text in texts_in(path))
    messages = (DOCS / "symptoms.md").read_text().split("\n## ")[1]
    _, _, *cells = [line.split("|")[1] for line in messages.splitlines() if line.startswith("|")]
    quotes = [re.findall('"(.+?)"', cell) for cell in cells]
    assert quotes and all(quotes)
    patterns = [".+".join(map(re.escape, quote.split("…"))) for row in quotes for quote in row]
    assert [pattern for pattern in patterns if not re.search(pattern, texts)] == []


def test_the_config_entry_builds():
    (entry,) = blocks(ROOT / "docs/bundles.md", "json")
    assert type(ConfigParser({"it": json.loads(entry)}).get_parsed_content("it")).__name__ == "PipelineHandler"
