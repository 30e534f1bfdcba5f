"""Unedited bundles under `BundleWorkflow`, for each idiom of the model zoo, and the one-entry way."""

import io
import json
import logging

import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml
from monai.bundle import ConfigParser, create_workflow
from monai.utils import set_determinism

import epochwise
from support.bundles import MULTI, SAMPLERS, START_GROUP, flat_config, run_bundle
from support.databases import write
from support.launching import forked
from support.ranks import run_alone, run_ranks
from support.toys import gap, logged, weights
from support.volumes import assert_same

SPLIT = "$monai.data.partition_dataset(toys.records({}), num_partitions=@ranks, even_divisible=True)[dist.get_rank()]"
IDIOMS = {
    "DistributedSampler": MULTI | SAMPLERS,
    "partition_dataset with padded validation": MULTI | {"records": SPLIT.format(11), "val_records": SPLIT.format(5)},
    "group started in run": MULTI | SAMPLERS | {"initialize": [], "run": [*MULTI["initialize"], "$@trainer.run()"]},
    "ThreadDataLoader": MULTI | SAMPLERS | {"dataloader#_target_": "ThreadDataLoader"},
}


@pytest.fixture
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return run_alone(run_bundle, folder, flat_config(folder))


@pytest.mark.parametrize("idiom", IDIOMS)
def test_a_multi_gpu_config_trains_and_scores_as_its_single_gpu_config(tmp_path, expected, idiom):
    for found, score, report in run_ranks(2, run_bundle, tmp_path, flat_config(tmp_path), IDIOMS[idiom], group=False):
        assert gap(found, expected[0]) < 1e-9
        assert score == pytest.approx(expected[1])
        assert (report["records"], report["cache_hits"]) == (11, 11)
    assert logged(tmp_path / "calls.log") == list(range(11)), "no cache has filled itself"
    assert (tmp_path / "best.pt").exists()


def test_nested_ids_no_evaluator_cache_rate_and_the_log(tmp_path, caplog):
    config = flat_config(tmp_path)
    config["dataset"] |= {"_target_": "monai.data.CacheDataset", "cache_rate": 0.5}
    config["train"] = {
        "trainer": config.pop("trainer"),
        "folds": "$monai.data.partition_dataset(@records, num_partitions=2)",
    }
    config["dataset"]["data"], config["run"] = "$@train#folds[0]", ["$@train#trainer.run()"]
    del config["handlers"][1], config["evaluator"], config["val_dataset"], config["val_loader"]
    logging.getLogger("epochwise.bundle").addHandler(caplog.handler)
    _, _, report = run_bundle(tmp_path, config, trainer="train::trainer", evaluator=None)
    assert (report["records"], report["cache_hits"]) == (6, 3)
    assert [each.getMessage() for each in caplog.records if each.name == "epochwise.bundle"] == [
        "epochwise: 'dataset' uses the shared cache in place of CacheDataset",
        "epochwise: attached a PipelineHandler to 'train::trainer'",
    ]


@pytest.mark.parametrize("kind", ["Dataset", "PersistentDataset", "NPZDictItemDataset"])
def test_other_datasets(tmp_path, kind):
    np.savez(tmp_path / "ids.npz", id=np.arange(11))
    dataset = {"_target_": kind, "transform": "@steps"} | {
        "Dataset": {"data": "@records"},
        "PersistentDataset": {"data": "@records", "cache_dir": None},
        "NPZDictItemDataset": {"npzfile": str(tmp_path / "ids.npz"), "keys": {"id": "id"}},
    }[kind]
    alone = run_alone(run_bundle, tmp_path, flat_config(tmp_path) | {"dataset": dataset})
    for found, _, report in run_ranks(
        2, run_bundle, tmp_path, flat_config(tmp_path) | {"dataset": dataset}, MULTI | SAMPLERS, group=False
    ):
        assert gap(found, alone[0]) < 1e-9
        assert report["records"] == 11


@pytest.mark.parametrize("step", [2, 4, 8])
def test_resume_dir_makes_a_bundle_resumable_on_another_layout(tmp_path, expected, step):
    crash = f"$@trainer.add_event_handler(ignite.engine.Events.ITERATION_STARTED(once={step}), lambda: 1 / 0)"
    crashing = MULTI | SAMPLERS | {"more": "$import ignite", "run": [crash, "$@trainer.run()"]}
    options = {"resume_dir": str(tmp_path / "resume"), "resume_every": 1}
    failures = run_ranks(
        2, run_bundle, tmp_path, flat_config(tmp_path), crashing, group=False, may_fail=True, **options
    )
    assert all("ZeroDivisionError" in each.traceback for each in failures)
    found, score, _ = run_alone(run_bundle, tmp_path, flat_config(tmp_path), **options)
    assert gap(found, expected[0]) < 1e-9
    assert score == pytest.approx(expected[1])
    best = torch.load(tmp_path / "best.pt")
    assert gap(best["1.weight"], torch.load(next(tmp_path.parent.glob("alone*/best.pt")))["1.weight"]) < 1e-9


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_one_entry_in_a_handler_list_is_enough(tmp_path, expected, dump):
    config = flat_config(tmp_path)
    for name in ("handlers", "val_handlers"):
        config[name].insert(0, {"_target_": "epochwise.PipelineHandler"})
    path = tmp_path / ("train.json" if dump is json.dumps else "train.yaml")
    path.write_text(dump(config))
    for workflow in ("ConfigWorkflow", "epochwise.BundleWorkflow"):
        flow = create_workflow(workflow, str(path))
        flow.run()
        assert gap(weights(flow.parser.get_parsed_content("network")), expected[0]) < 1e-9
    set_determinism(None)
    assert not dist.is_initialized()


def test_a_decathlon_dataset_does_not_fill_itself(tmp_path):
    task = tmp_path / "Task04_Hippocampus"
    task.mkdir()
    about = "name description reference licence tensorImageSize modality labels numTraining numTest"
    cases = [{"image": "a", "label": "b", "id": index} for index in range(11)]
    (task / "dataset.json").write_text(json.dumps(dict.fromkeys(about.split()) | {"training": cases}))
    dataset = {
        "_target_": "DecathlonDataset",
        "root_dir": str(tmp_path),
        "task": task.name,
        "section": "training",
        "val_frac": 0.0,
        "transform": "@steps",
    }
    run_ranks(
        2,
        run_bundle,
        tmp_path,
        flat_config(tmp_path) | {"dataset": dataset, "val_records": "$@dataset.data"},
        MULTI | SAMPLERS,
        group=False,
    )
    assert logged(tmp_path / "calls.log") == list(range(11))


def test_the_command_line_on_two_ranks(tmp_path, expected):
    """The bundle tutorial's test runs the same command under torchrun itself."""
    finalize = {"finalize": [f"$dist.get_rank() or torch.save(toys.weights(@network), '{tmp_path}/weights')"]}
    for name, config in (("train", flat_config(tmp_path)), ("multi", MULTI | SAMPLERS | finalize)):
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    output = forked(
        *("-m", "monai.bundle", "run_workflow"),
        *("--workflow_name", "epochwise.BundleWorkflow", "--resume_dir", tmp_path),
        *("--config_file", str([f"{tmp_path}/train.json", f"{tmp_path}/multi.json"])),
        ranks=2,
    )
    assert gap(torch.load(tmp_path / "weights"), expected[0]) < 1e-9
    assert output.count("epochwise: attached a PipelineHandler to") == 2
    assert (tmp_path / "resume.pt").exists()


def test_resume_dir_says_that_it_does_not_serve_an_inference(tmp_path):
    config = flat_config(tmp_path) | {"run": ["$@evaluator.run()"]}
    with pytest.warns(UserWarning, match="'evaluator' runs without one.*ResumeHandler"):
        run_bundle(tmp_path, config, trainer="evaluator", resume_dir=str(tmp_path / "resume"))


def test_repeats_and_a_batch_loss(tmp_path):
    more = {"dataloader#_target_": "ThreadDataLoader", "dataloader#repeats": 2}
    more["trainer#loss_function"] = {"_target_": "support.bundles.BatchLoss"}
    configs = flat_config(tmp_path), MULTI | SAMPLERS | more
    found = run_ranks(2, run_bundle_and_listen, tmp_path, *configs, group=False, resume_dir=str(tmp_path))
    for (_, _, report), _ in found:
        assert (report["records"], report["steps"]) == (11, 6)
    assert [said.count("BatchLoss(batch=True)") for _, said in found] == [1, 0]


def test_the_amp_scaler_goes_on_from_its_saved_scale(tmp_path, expected):
    crash = "$@trainer.add_event_handler(ignite.engine.Events.ITERATION_STARTED(once=6), lambda: 1 / 0)"

    def run(*before, **options):
        more = {"more": "$import ignite", "run": [*before, "$@trainer.run()"]}
        more |= {"trainer#_target_": "support.bundles.CpuAmpTrainer", "trainer#amp": True}
        configs = flat_config(tmp_path), MULTI | SAMPLERS | more
        options |= {"group": False, "resume_dir": str(tmp_path), "resume_every": 1}
        results = run_ranks(2, run_bundle, tmp_path, *configs, **options)
        saved = torch.load(tmp_path / "resume.pt")["parts"]["scaler"]
        return results[0], (saved["scale"], saved["_growth_tracker"])

    failure, scale = run(crash, may_fail=True)
    assert "ZeroDivisionError" in failure.traceback
    assert scale == (4.0, 1), "five steps have doubled it twice"
    (found, _, _), scale = run()
    assert scale == (16.0, 1), "nine steps have doubled it four times"
    assert gap(found, expected[0]) < 1e-9


def run_bundle_and_listen(*arguments, **options):
    said = io.StringIO()
    logging.getLogger("ignite.engine.engine.SupervisedTrainer").addHandler(logging.StreamHandler(said))
    return run_bundle(*arguments, **options), said.getvalue()


def test_a_bundle_of_awkward_shapes_resumes_to_the_same_weights_and_best_model(tmp_path):
    """Its own trainer class, a warm-up that holds a scheduler, dropout, validation at the start, a dated folder."""

    def config(name, crash=None):
        shaped = flat_config(tmp_path / name) | {"more": "$import ignite", "own": "$import support.bundles as bundles"}
        shaped["trainer"] |= {"_target_": "support.bundles.DetectorTrainer", "max_epochs": 4}
        shaped["scheduler"] = "$bundles.WarmUp(@optimizer)"
        shaped["network_def"] = "$torch.nn.Sequential(torch.nn.Dropout(0.3), toys.model())"
        shaped["handlers"][1]["exec_at_start"] = True
        shaped["steps"][0]["path"] = str(tmp_path / "calls.log")
        shaped["val_handlers"][0] |= {"key_metric_negative_sign": True}
        stop = f"$@trainer.add_event_handler(ignite.engine.Events.ITERATION_STARTED(once={crash}), lambda: 1 / 0)"
        return shaped, MULTI | SAMPLERS | ({"run": [stop, "$@trainer.run()"]} if crash else {})

    def run(name, folder, crash=None, **options):
        options |= {"resume_dir": str(tmp_path / folder), "resume_every": 1, "group": False, "may_fail": bool(crash)}
        return run_ranks(2, run_bundle, tmp_path, *config(name, crash), **options)[0]

    expected = run("whole", "one")
    for name, step in (("monday", 5), ("tuesday", 11)):
        assert "ZeroDivisionError" in (failure := run(name, "two", step).traceback), failure
    found = run("wednesday", "two", pipeline_options={"network": "@network"})
    assert torch.equal(found[0], expected[0])
    assert found[1] == expected[1]
    assert_same(*(dict(torch.load(tmp_path / name / "best.pt")) for name in ("wednesday", "whole")))


def test_a_gan_trainer_gets_its_networks(tmp_path):
    first, second = run_ranks(2, run_gan_bundle, tmp_path, group=False)
    assert torch.equal(first[0], second[0])
    assert (first[2]["records"], first[2]["fillers"]) == (9, 1)


def run_gan_bundle(folder):
    trainer = {"_target_": "GanTrainer", "device": "cpu", "max_epochs": 2, "train_data_loader": "@dataloader"}
    trainer |= {"d_network": "@network", "d_optimizer": "@optimizer", "decollate": False}
    trainer["d_loss_function"] = "$lambda fakes, reals: @network(reals[0]).square().mean()"
    trainer |= {"g_network": "@maker", "g_optimizer": "$toys.adam(@maker)", "g_loss_function": "$torch.mean"}
    config = flat_config(folder) | {"trainer": trainer, "records": "$toys.records(9)"}
    config["maker"] = "$toys.wrapped(torch.nn.Linear(64, 1))"
    multi = {name: MULTI[name] for name in ("ranks", "network")} | {"initialize": [START_GROUP]}
    return run_bundle(folder, config, multi, evaluator=None)


def test_every_public_class_can_be_built_from_a_config(tmp_path):
    (tmp_path / "empty.json").write_text("{}")
    arguments = {
        "BundleWorkflow": {"config_file": str(tmp_path / "empty.json")},
        "LMDBRecords": {"path": str(write(tmp_path / "db")), "decode": "$lambda value: value.decode()"},
        "GlobalLoss": {"loss": {"_target_": "DiceLoss"}},
        "ResumeHandler": {"directory": str(tmp_path)},
        "SharedCacheDataset": {"data": [1], "transform": [{"_target_": "Identity"}], "cache": "@SharedCache"},
        "SharedCache": {"max_bytes": 1e9, "directory": str(tmp_path)},
        "Stream": {"source": [1, 2], "shuffle": 2},
        "ThreadLoader": {"dataset": "@Stream"},
    }
    names = [name for name in epochwise.__all__ if name[0].isupper()]
    parser = ConfigParser({name: {"_target_": f"epochwise.{name}", **arguments.get(name, {})} for name in names})
    assert [type(parser.get_parsed_content(name)).__name__ for name in names] == names
