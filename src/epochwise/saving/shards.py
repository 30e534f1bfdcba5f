"""Saves and loads sharded tensors, as under FSDP2, in a folder that `torch.distributed.checkpoint` writes."""

import io
import pickle
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import torch

from epochwise.formats.plain import default_file_settings
from epochwise.ranks.control import ControlGroup
from epochwise.saving.parts import Part
from epochwise.utils.distributed import group_of
from epochwise.utils.messages import EpochwiseError, summary
from epochwise.utils.tensors import is_sharded

_TAG = "epochwise shard"
_Path = tuple[object, ...]  # the keys that lead to a value in the states
# All that describes tensors. `BytesStorageMetadata` is not among them, because torch would unpickle those bytes.
_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, each in vars(torch).items() if isinstance(each, torch.dtype))),
}


def save_shards(states: dict[str, object], folder: Path, control: ControlGroup) -> tuple[dict[str, object], str | None]:
    """Write the sharded tensors. Returns the states with a placeholder for each, and the name of their folder."""
    spread: dict[str, object] = {}

    def take_out(path: _Path, leaf: Any) -> object:
        if not is_sharded(leaf):
            return leaf
        spread[repr(path)] = leaf
        return {_TAG: repr(path), "shape": tuple(leaf.shape), "dtype": leaf.dtype}

    states = _map(states, (), take_out)
    if not spread:
        return states, None
    name = control.exchange(f"shards-{secrets.token_hex(6)}")[0]
    try:
        with default_file_settings():
            _checkpointing().save(spread, checkpoint_id=folder / name, **_ranks_of(control))
    except _checkpointing().CheckpointException as error:
        shutil.rmtree(folder / name, ignore_errors=True)
        raise EpochwiseError(
            f"The checkpoint could not be written to {folder} ({summary(error).splitlines()[-1]}). The earlier ones "
            "are intact. Make room or mend the folder, and start the job again."
        ) from error
    return states, name


def load_shards(
    states: dict[str, object], parts: Mapping[str, Part], folder: Path | None, control: ControlGroup
) -> dict[str, object]:
    """Replace the placeholders of `save_shards` by their tensors, sharded as this job's own tensors are."""
    wanted: dict[str, object] = {}

    def put_in(path: _Path, leaf: Any) -> object:
        if not isinstance(leaf, dict):
            return leaf
        like, dtype = _spread_model(parts, path, leaf["shape"]), leaf["dtype"]
        empty = torch.empty(leaf["shape"], dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)
        return wanted.setdefault(leaf[_TAG], empty)

    states = _map(states, (), put_in)
    if wanted and folder is not None:
        try:
            with default_file_settings():
                _checkpointing().load(wanted, storage_reader=_reader_of(folder), **_ranks_of(control))
        except _checkpointing().CheckpointException as error:
            raise OSError(f"its shards in {folder} cannot be read") from error
    return states


def is_placeholder(value: object) -> bool:
    return isinstance(value, dict) and _TAG in value


def spread_like(states: dict[str, object], parts: Mapping[str, Part]) -> dict[str, object]:
    """Shard each whole tensor in the states as this job's own is, for a checkpoint from a job without sharding."""

    def spread(path: _Path, leaf: Any) -> object:
        is_whole = torch.is_tensor(leaf) and not is_sharded(leaf)
        if not is_whole or (like := _spread_model(parts, path, tuple(leaf.shape))) is None:
            return leaf
        return torch.distributed.tensor.distribute_tensor(leaf, like.device_mesh, like.placements)

    return _map(states, (), spread)


def _spread_model(parts: Mapping[str, Part], path: _Path, shape: tuple[int, ...]) -> Any:
    """This job's tensor for that place in the states, if it is sharded."""
    like: Any = parts[str(path[0])].like(path[1:]) if path[0] in parts else None
    return like if is_sharded(like) and tuple(like.shape) == shape else None


def remove_shards(folder: Path, keep: list[str | None]) -> None:
    for path in folder.glob("shards-" + "[0-9a-f]" * 12):
        if path.name not in keep:
            shutil.rmtree(path, ignore_errors=True)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module.startswith("pathlib"):  # This is the folder's own path, which loading does not use.
            return PurePath
        if name not in _IN_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)


def _reader_of(folder: Path) -> object:
    """torch's own reader would run any code that the pickle in `.metadata` names."""
    reader = _checkpointing().FileSystemReader(folder)
    reader.read_metadata = lambda: _MetadataUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
    return reader


def _ranks_of(control: ControlGroup) -> dict[str, Any]:
    """Without these options, torch would wait for all ranks of the default group."""
    return {"no_dist": True} if control.ranks == 1 else {"process_group": group_of(control.members)}


def _checkpointing() -> ModuleType:
    import torch.distributed.checkpoint  # The import takes a second, and few jobs need it.

    return torch.distributed.checkpoint


def _map(value: object, path: _Path, change: Callable[[_Path, object], object]) -> Any:
    if isinstance(value, dict) and _TAG not in value:
        return {key: _map(each, (*path, key), change) for key, each in value.items()}
    return change(path, value)
