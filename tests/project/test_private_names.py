"""Every private name of another library that the source uses is listed here, and is still in that library.

`test_host_internals.py` tests what the important ones do.
"""

import ast
import importlib
import inspect
import re

import pytest

from support.launching import ROOT

# For each module or class of a library, the names that its source or its attributes must have.
PINNED = {
    "ignite.distributed.utils": "_SerialModel _model _need_to_sync",
    "ignite.engine.engine": "_allowed_events _dataloader_iter _event_handlers _fire_event _init_iter _parent"
    " _internal_run_generator _process_function",
    "ignite.handlers.checkpoint": "_saved",
    "ignite.metrics.epoch_metric": "_predictions _targets",
    "ignite.metrics.metric": "_device _state_dict_all_req_keys",
    "ignite.metrics.precision": "_BasePrecisionRecall _weight",
    "monai.bundle.config_item": "_target_",
    "monai.bundle.config_parser": "_meta_",
    "monai.data.dataset": "_cache _compute_data_idx _fill_cache _load_cache_item _replace_done _replace_mgr _start_pos"
    " _cachecheck _hash_keys _post_transform _transform",
    "monai.data.grid_dataset": "_generate_patches",
    "monai.data.iterable_dataset": "_flattened",
    "monai.engines.trainer": "_iteration",
    "monai.engines.workflow": "_compare_metrics",
    "monai.handlers.checkpoint_saver": "_key_metric_checkpoint",
    "monai.handlers.classification_saver": "_filenames _outputs",
    "monai.handlers.parameter_scheduler": "_parameter_setter _value_calculator _vc_kwargs",
    "monai.metrics.metric": "_buffers _synced _synced_tensors",
    "monai.transforms.croppad.array": "_size _slices",
    "monai.transforms.intensity.array": "_offset _shifter",
    "monai.transforms.inverse": "_tracing",
    "monai.transforms.spatial.dictionary": "_rand_k",
    "monai.transforms.spatial.array": "_axis _zoom",
    "monai.transforms.transform": "_apply_transform _do_transform",
    "torch": "_C _disable_dynamo",
    "torch:Tensor": "_version",
    "torch._C": "_distributed_c10d _remove_worker_pids",
    "torch._C._distributed_c10d:ProcessGroup": "_device_types _get_backend _get_sequence_number_for_group",
    "torch._C._distributed_c10d:ProcessGroupGloo._Options": "_threads",
    "torch.autograd.function": "_forward_cls",
    "torch.cuda": "_lazy_seed_tracker",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
    "torch.serialization": "_get_layout",
    "torch.distributed.distributed_c10d": "_get_default_group _get_default_store _world",
    "torch.distributed.fsdp._fully_shard._fully_shard": "_get_fsdp_state",
    "torch.distributed.tensor._api": "_local_tensor",
    "torch._dynamo.eval_frame": "_orig_mod",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.modules.dropout": "_DropoutNd",
    "torch.nn.modules.module": "_compiled_call_impl _metadata _modules",
    "torch.optim.lr_scheduler": "_opt_called _schedulers",
    "torch.optim.optimizer": "_optimizer_step_post_hooks",
    "torch.utils.data._utils.worker": "_worker_info",
    "torch.utils.data.dataloader": "_get_iterator _index_queues _pin_memory_thread _pin_memory_thread_done_event"
    " _sampler_iter _shutdown _shutdown_workers _task_info _utils _worker_pids_set _worker_result_queue _workers"
    " _workers_done_event",
    "multiprocessing.synchronize": "_cond _flag",
}
# Some releases that epochwise runs on lack these, and the source allows for that. Accelerate and Lightning are no
# dependencies.
OPTIONAL = {
    "_ResultMetric",
    "_dump_fr_trace",
    "_fsdp_param_group",
    "_fsdp_param_groups",
    "_is_accelerate_prepared",
    "_lr_scheduler",
    "_setup_done",
}
PYTHONS_OWN = {
    "_abc_impl",
    "_io",
    "_queue",
    "_thread",
    "_asdict",
    "_current_frames",
    "_exit",
    "_fields",
    "_make",
    "_replace",
}


def names_in(node):
    if isinstance(node, ast.ImportFrom) and not node.module.startswith("epochwise"):
        return [*node.module.split("."), *(each.name for each in node.names)]
    return [node.attr] if isinstance(node, ast.Attribute) else [node.value] if isinstance(node, ast.Constant) else []


def defined_by(node):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
        return node.attr
    return ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else getattr(node, "name", None)


def test_the_list_has_every_private_name_that_the_source_does_not_define():
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    used = {name for node in nodes for name in names_in(node) if re.fullmatch(r"_[A-Za-z]\w*", str(name))}
    own = {defined_by(node) for node in nodes if not isinstance(node, ast.alias)}
    pinned = set(" ".join(PINNED.values()).split())
    assert used - own - pinned - OPTIONAL - PYTHONS_OWN == set()
    assert pinned - used == set()


@pytest.mark.parametrize("place", PINNED)
def test_the_library_still_has_them(place):
    module, _, path = place.partition(":")
    holder = importlib.import_module(module)
    for name in filter(None, path.split(".")):
        holder = getattr(holder, name)
    is_python = not path and getattr(holder, "__file__", "").endswith(".py")
    words = set(re.findall(r"\w+", inspect.getsource(holder))) if is_python else set()
    assert set(PINNED[place].split()) - words - set(dir(holder)) == set()
