"""`epochwise checkpoint`, which only reads a checkpoint folder, so that it is safe beside a running job."""

import argparse
import os
import secrets
import sys
import warnings
from pathlib import Path

import torch

from epochwise.formats.plain import Unloadable, default_file_settings, from_plain, refuse
from epochwise.formats.position import read_position
from epochwise.formats.resume import Job, ResumeFile
from epochwise.order.position import KEY
from epochwise.ranks.control import ControlGroup
from epochwise.saving.folder import Folder
from epochwise.saving.shards import is_placeholder, load_shards
from epochwise.saving.state import is_worth_naming
from epochwise.utils.messages import EpochwiseError

_ON_CPU = {"cuda": torch.device("cpu")}
_TRIES = 3  # A running job may rename a file or remove old shards between two of our reads.


def add_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("info", help="show where the job stands, and its parts").add_argument("directory", type=Path)
    export = actions.add_parser("export", help="write a network's plain state dict")
    export.add_argument("directory", type=Path)
    export.add_argument("file", type=Path)
    export.add_argument("--part", metavar="NAME", help='the module to export (default: "network", or the only one)')
    export.add_argument("--force", action="store_true", help="replace the file if it exists")


def run(options: argparse.Namespace) -> None:
    folder = options.directory.expanduser()
    try:
        if options.action == "info":
            print(_description(*_latest(folder)))
        else:
            _export(folder, options.file.expanduser(), options.part, replaces=options.force)
    except (EpochwiseError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


def _latest(folder: Path) -> tuple[Path, ResumeFile]:
    for _ in range(_TRIES):
        if found := next(Folder(folder).read(Job()), None):
            return found
    raise EpochwiseError(f"{folder} holds no checkpoint. Give the folder that resume or ResumeHandler got.")


def _description(path: Path, content: ResumeFile) -> str:
    place, lines = from_plain(content["place"], None, _ON_CPU), {"file": str(path)}
    if stored := place.get("position") or place["trainer"].get(KEY):
        position = read_position(stored)
        state = "finished" if position.epoch_done else f"after {position.steps} of its steps"
        lines |= {"epoch": f"{position.epoch}, {state}", "step": str(position.iteration), "seed": str(position.seed)}
    lines["ranks"] = str(len(content["generators"]) or "not saved")
    names = [name for name in content["parts"] if is_worth_naming(name)]
    lines["parts"] = ", ".join(map(repr, names)) or "none"
    return "\n".join(f"{name:6}{text}" for name, text in lines.items())


def _export(folder: Path, file: Path, part: str | None, *, replaces: bool) -> None:
    if os.path.lexists(file) and not replaces:
        raise EpochwiseError(f"{file} exists already. Give another name, or pass --force to replace it.")
    if file.resolve().parent == folder.resolve() and file.name.startswith(("resume.", "rank-")):
        raise EpochwiseError(f"{file} is a name that the job itself uses in its folder. Give another name.")
    name, weights = _weights(folder, part)
    unfinished = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        with open(unfinished, "xb") as stream, default_file_settings():
            torch.save(weights, stream)
        if not replaces:
            file.touch(exist_ok=False)  # Somebody may have taken the name while the checkpoint was read.
        os.replace(unfinished, file)
    except (OSError, RuntimeError) as error:
        raise EpochwiseError(f"{file} could not be written ({error}). Make room, or give another path.") from error
    finally:
        unfinished.unlink(missing_ok=True)
    print(f"wrote the {len(weights)} entries of {name!r} to {file}")


def _weights(folder: Path, part: str | None, tries: int = _TRIES) -> tuple[str, dict[str, object]]:
    _, content = _latest(folder)
    name = _chosen(content["parts"], part)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # It says that there is only one process.
            shards = folder / content["shards"] if content["shards"] else None
            state = load_shards({name: content["parts"][name]}, {}, shards, ControlGroup())[name]
    except OSError:
        if tries == 1:
            raise
        return _weights(folder, part, tries - 1)
    weights = dict(from_plain(state, None, _ON_CPU))
    if {key.partition(".")[0] for key in weights} == {"module", "n_averaged"}:  # torch's `AveragedModel`
        weights = {key.removeprefix("module."): each for key, each in weights.items() if key != "n_averaged"}
    try:
        refuse({key: each for key, each in weights.items() if type(each) is not torch.Tensor})
    except Unloadable:
        raise EpochwiseError(
            f"An exported file must load with weights_only=True, but the extra state of {name!r} does not. Resume the "
            "job in a script, and save the network's state_dict() there."
        ) from None
    return name, weights


def _chosen(parts: dict[str, object], part: str | None) -> str:
    with_tensors = [name for name, state in parts.items() if _has_tensors(state)]
    modules = [name for name in with_tensors if f"{name}/switches" in parts] or with_tensors
    name = part or (modules[0] if len(modules) == 1 else "network")
    if name not in with_tensors:
        listed = ", ".join(map(repr, modules))
        remedy = f"Pass --part with one of {listed}." if modules else "The progress of an inference holds none."
        raise EpochwiseError(f"export takes a part of the checkpoint that holds weights, got {name!r}. {remedy}")
    return name


def _has_tensors(state: object) -> bool:
    values = state.values() if isinstance(state, dict) else ()
    return any(torch.is_tensor(each) or is_placeholder(each) for each in values)
