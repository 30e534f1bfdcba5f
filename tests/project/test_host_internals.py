"""Each private name of another library that epochwise uses. If one of these fails, that library has changed."""

import subprocess
import sys

import ignite.distributed as idist
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, EpochMetric, Precision
from monai import data as D
from monai import handlers as H
from monai.bundle import ConfigParser
from monai.engines import SupervisedEvaluator
from torch.nn.parallel import DistributedDataParallel

from epochwise import PipelineHandler
from epochwise.bundle.workflow import _WatchingResolver
from epochwise.engines import internals as host
from epochwise.engines import metric_state
from epochwise.engines.idist import alone
from epochwise.loading.processes import _disown, _forget_pass, _shut_down
from epochwise.step.weights import batch_norms
from epochwise.utils.distributed import job_store
from epochwise.utils.tensors import times_written
from support.ranks import rank, run_ranks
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


def test_monais_datasets_have_the_methods_that_we_check_or_extend():
    assert all("_transform" in vars(kind) for kind in (D.Dataset, D.CacheDataset, D.ZipDataset))
    assert "_load_cache_item" in vars(D.CacheDataset)
    assert "_flattened" in vars(D.CSVIterableDataset)


SIDE_EFFECTS = """
import glob, logging, os, random, signal, sys, threading, warnings
import ignite.handlers, monai.bundle, numpy, torch

def state():
    draws = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    handlers = [signal.getsignal(each) for each in signal.valid_signals()], list(logging.root.handlers)
    process = threading.enumerate(), dict(os.environ), list(warnings.filters), len(os.listdir("/proc/self/fd"))
    return draws, handlers, process, dict(vars(ignite.engine.Engine)), torch.cuda.is_initialized()

before = state()
import epochwise
assert state() == before
"""


def test_importing_has_no_side_effects():
    assert subprocess.run([sys.executable, "-c", SIDE_EFFECTS], timeout=100).returncode == 0
