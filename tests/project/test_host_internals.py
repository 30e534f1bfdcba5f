"""What the private names of other libraries do. If one of these fails, that library has changed."""

import multiprocessing
import subprocess
import sys
import warnings

import ignite.distributed as idist
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, EpochMetric, Precision
from monai import data as D
from monai import handlers as H
from monai import transforms as T
from monai.bundle import ConfigParser
from monai.engines import SupervisedEvaluator
from monai.metrics import MAEMetric
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import get_worker_info

from epochwise import PipelineHandler
from epochwise.bundle.workflow import _WatchingResolver
from epochwise.engines import internals as host
from epochwise.engines import metric_state
from epochwise.engines.idist import alone, pretending
from epochwise.loading.processes import _disown, _forget_pass, _shut_down
from epochwise.loops.seeds import _latest_seeding
from epochwise.step.running import uncompiled
from epochwise.step.sharding import _parameter_groups
from epochwise.step.weights import batch_norms
from epochwise.utils.batches import outside_worker
from epochwise.utils.distributed import has_exited, job_store
from epochwise.utils.tensors import times_written
from support.ranks import rank, run_alone, run_ranks, wait_for
from support.toys import echo, model


class Spy(Engine):
    """Notes each private name that Ignite's own code reads."""

    def __getattribute__(self, name):
        if name.startswith("_") and sys._getframe(1).f_globals["__name__"] == Engine.__module__:
            super().__getattribute__("__dict__").setdefault("read", []).append(name)
        return super().__getattribute__(name)


def test_the_engine_goes_through_what_we_replace_or_set():
    engine = Spy(lambda engine, batch: batch)
    engine.add_event_handler(Events.STARTED, lambda: None)
    engine.run([1, 2])
    ours = {"_fire_event", "_process_function", "_setup_dataloader_iter", "_get_data_length", "_dataloader_iter"}
    ours |= {"_init_iter", "_is_done", "_internal_run_generator", "_allowed_events", "_event_handlers"}
    assert ours - set(engine.read) == set()


def test_a_resolver_builds_each_item_through_the_method_that_we_extend():
    parser, built = ConfigParser({"inner": "$1 + 1", "outer": "$@inner * 2"}), {}
    parser.ref_resolver = _WatchingResolver(built.__setitem__)
    assert parser.get_parsed_content("outer") == 4
    assert built == {"inner": 2, "outer": 4}


def test_a_filtered_handler_can_be_found_rerouted_and_removed():
    engine, calls = echo(), []
    engine.add_event_handler(Events.STARTED(event_filter=lambda *_: True), calls.append, "stock")
    assert [host.owner_of(handler) for handler, _ in host.handlers_on(engine, Events.STARTED)] == [calls]
    with host.rerouted(engine, Events.STARTED, lambda handler: lambda *_: calls.append("ours")):
        engine.run([0])
    engine.run([0])
    assert calls == ["ours", "stock"]


def test_no_class_is_patched():
    before = dict(vars(Engine))
    echo(PipelineHandler()).run([1])
    assert dict(vars(Engine)) == before


def test_metrics_and_savers_keep_their_state_where_we_look(tmp_path):
    assert metric_state._reduced_attributes(Accuracy()) == ("_num_examples", "_num_correct")
    owners = [Precision(), EpochMetric(max), H.MeanDice(), H.MetricsSaver(tmp_path), H.ClassificationSaver(tmp_path)]
    assert all(metric_state.pool_of(owner).own() for owner in owners)
    assert {"_buffers", "_synced"} <= set(vars(H.MeanDice().metric_fn))
    evaluator = SupervisedEvaluator("cpu", [], model(), key_val_metric={"dice": H.MeanDice()})
    assert any(
        metric_state.is_best_metric_check(each) for each, _ in host.handlers_on(evaluator, Events.EPOCH_COMPLETED)
    )
    assert H.CheckpointSaver(str(tmp_path), {"net": model()}, save_key_metric=True)._key_metric_checkpoint._saved == []


def look_at_distributed():
    with alone():
        inside = idist.get_world_size()
    job_store().set(str(rank()), "here")
    network = DistributedDataParallel(model(norm=True))
    return (
        inside,
        idist.get_world_size(),
        job_store().get(str(1 - rank())),
        network.will_sync_module_buffers(),
        dist.barrier(),
    )


def test_the_default_store_ignites_model_and_ddps_buffer_switch():
    assert run_ranks(2, look_at_distributed) == [(1, 2, b"here", True, None)] * 2


def test_torchs_loader_modules_and_tensors():
    iterator = iter(torch.utils.data.DataLoader(range(9), num_workers=2))
    processes = _disown(iterator)
    _forget_pass(iterator)
    _shut_down(iterator)
    assert [process.is_alive() for process in processes] == [False, False]
    assert len(batch_norms([torch.nn.Sequential(torch.nn.BatchNorm3d(1), torch.nn.SyncBatchNorm(1))])) == 2
    assert times_written(torch.zeros(1).add_(1)) == 1


def test_workers_are_shut_down_although_the_lock_of_their_event_is_held_for_ever():
    iterator = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
    holder = multiprocessing.Process(target=iterator._workers_done_event._cond.acquire)
    holder.start()
    holder.join()
    _shut_down(iterator)
    assert not iterator._workers[0].is_alive()


def test_monais_datasets_have_the_methods_that_we_check_or_extend():
    assert all("_transform" in vars(kind) for kind in (D.Dataset, D.CacheDataset, D.ZipDataset))
    assert "_load_cache_item" in vars(D.CacheDataset)
    assert "_flattened" in vars(D.CSVIterableDataset)
    assert "_generate_patches" in vars(D.GridPatchDataset)


def test_a_cache_dataset_keeps_its_records_in_a_list_with_none_for_those_that_it_lacks():
    assert D.CacheDataset([1, 2], T.Lambda(str), progress=False)._cache == ["1", "2"]
    assert D.CacheDataset([1, 2], T.Lambda(str), runtime_cache=True)._cache == [None, None]


def test_metrics_and_savers_fill_the_lists_that_we_pool(tmp_path):
    by_epoch = EpochMetric(max, check_compute_fn=False)
    by_epoch.update((torch.ones(2), torch.zeros(2)))
    assert [by_epoch._predictions[0].tolist(), by_epoch._targets[0].tolist()] == [[1, 1], [0, 0]]
    assert by_epoch._device == torch.device("cpu")
    precision = Precision(average="weighted")
    precision.update((torch.eye(3), torch.tensor([0, 0, 2])))
    assert precision._weight.tolist() == [2, 0, 1]
    assert H.MetricsSaver(tmp_path)._filenames == []
    assert {"_filenames", "_outputs"} <= set(vars(H.ClassificationSaver(tmp_path)))


def test_a_cumulative_metric_that_counts_as_synced_aggregates_its_synced_tensors():
    metric = MAEMetric()
    metric(torch.ones(1, 1), torch.zeros(1, 1))
    metric._synced_tensors, metric._synced = [torch.full((1, 1), 7.0)], True
    assert metric.aggregate() == 7


def test_what_monai_notes_on_its_tensors_and_transforms():
    assert vars(D.MetaTensor(torch.ones(1)))["_is_batch"] is False
    flip = T.Flip(0)
    flip(torch.ones(1, 2))
    assert "_tracing" in vars(flip)


def test_a_scheduler_asks_the_optimizer_whether_it_has_stepped():
    def step_a_scheduler(*, stepped):
        optimizer = torch.optim.SGD(model().parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer._opt_called = stepped
        scheduler.step()

    with pytest.warns(UserWarning, match="before `optimizer.step"):
        step_a_scheduler(stepped=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step_a_scheduler(stepped=True)


def look_at_compiled_code():
    hidden = uncompiled(lambda: torch.compiler.is_compiling())
    network = model()
    assert network.state_dict()._metadata["1"] == {"version": 1}
    assert dict(torch.compile(network, backend="eager").named_children()) == {"_orig_mod": network}
    before = set(vars(network))
    network.compile(backend="eager")
    assert set(vars(network)) - before == {"_compiled_call_impl"}
    return torch.compile(lambda x: (x + 1, torch.compiler.is_compiling(), hidden()), backend="eager")(torch.ones(1))[1:]


def test_what_compiling_adds_to_a_module_and_what_it_leaves_alone():
    assert run_alone(look_at_compiled_code) == (True, False)


def test_each_of_torchs_dropout_layers_has_one_base():
    kinds = [getattr(torch.nn, name) for name in dir(torch.nn) if "Dropout" in name]
    assert len(kinds) >= 6
    assert all(issubclass(kind, _DropoutNd) for kind in kinds)


def look_at_the_worker(_):
    with outside_worker():
        inside = get_worker_info()
    return inside, get_worker_info().id


def test_a_worker_can_pass_for_the_training_process():
    assert list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=look_at_the_worker)) == [(None, 0)]


def look_at_fsdp():
    network = fully_shard(model(), mesh=init_device_mesh("cpu", (1,)))
    (group,) = _parameter_groups(network)
    calls = []
    group.reshard = lambda: calls.append("reshard")
    network.reshard()
    return calls


def test_fsdp_reshards_through_its_parameter_groups():
    assert run_ranks(1, look_at_fsdp) == [["reshard"]]


def watch_rank_1_exit():
    assert not has_exited(1 - rank())
    dist.barrier()
    if rank() == 0:
        wait_for(lambda: has_exited(1), seconds=20)


def pretend_to_be_rank_2_of_3():
    with pretending(2, 3):
        return dist.get_rank(), dist.get_world_size()


def test_the_default_group_and_the_fake_backend():
    run_ranks(2, watch_rank_1_exit)
    assert run_alone(pretend_to_be_rank_2_of_3) == (2, 3)


def test_torch_notes_each_call_of_manual_seed():
    before = _latest_seeding()
    torch.rand(1)
    assert all(new is old for new, old in zip(_latest_seeding(), before))
    torch.manual_seed(torch.initial_seed())
    assert any(new is not old for new, old in zip(_latest_seeding(), before))


SIDE_EFFECTS = """
import glob, logging, os, random, signal, sys, threading, warnings
import ignite.handlers, monai.bundle, numpy, torch

def state():
    draws = random.getstate(), repr(numpy.random.get_state()), torch.get_rng_state().tolist()
    handlers = [signal.getsignal(each) for each in signal.valid_signals()], list(logging.root.handlers)
    process = threading.enumerate(), dict(os.environ), list(warnings.filters), len(os.listdir("/proc/self/fd"))
    return draws, handlers, process, dict(vars(ignite.engine.Engine)), torch.cuda.is_initialized()

before = state()
import epochwise
assert state() == before

# Each kind of effect would have shown.
for effect in (
    random.random,
    numpy.random.rand,
    lambda: torch.rand(1),
    lambda: signal.signal(signal.SIGTERM, print),
    logging.basicConfig,
    lambda: os.environ.update(PLANTED="1"),
    lambda: warnings.filterwarnings("ignore", "planted"),
    os.pipe,
    threading.Thread(target=threading.Event().wait, daemon=True).start,
):
    before = state()
    effect()
    assert state() != before, effect
"""


def test_importing_leaves_generators_handlers_threads_and_files_alone():
    assert subprocess.run([sys.executable, "-c", SIDE_EFFECTS], timeout=100).returncode == 0
