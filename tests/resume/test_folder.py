"""Whose folder it is, and what is never written into it."""

import os
import pickle
import signal
import threading

import numpy as np
import pytest
import torch
from ignite.engine import Events
from ignite.handlers import EpochOutputStore, FastaiLRFinder
from ignite.metrics import EpochMetric
from monai import handlers as H
from monai.data import DataLoader, Dataset, MetaTensor
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.serialization import config

from epochwise import EpochwiseError, PipelineHandler, ResumeHandler, prepare
from support.processes import family_of, survivors
from support.ranks import run_ranks, start_ranks, wait_for
from support.toys import Sample, adam, model, outcome, records, trainer_for, weights

VOXEL, LABEL, NAME = 0.123456789, 0.987654321, "Jane Roe"


def trainer_on(data, folder, epochs=2):
    return trainer_for(DataLoader(data, batch_size=2), PipelineHandler(seed=0), ResumeHandler(folder), epochs=epochs)


def test_a_finished_jobs_folder_is_named(tmp_path, caplog):
    for count in (0, 1):
        trainer_on(Dataset(records(4), Sample()), tmp_path).run()
        assert caplog.text.count(f"{tmp_path} holds a job that is finished") == count


def hold(folder):
    trainer = trainer_on(Dataset(records(4), Sample()), folder / "checkpoints")

    @trainer.on(Events.EPOCH_STARTED(once=2))
    def wait():
        (folder / "ready").touch()
        threading.Event().wait(60)

    trainer.run()


def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path):
    (first,) = ranks = start_ranks(1, tmp_path, hold, tmp_path)
    try:
        wait_for((tmp_path / "ready").exists)
        with pytest.raises(EpochwiseError, match=f"one job at a time.* in use by process {first.pid} on"):
            trainer_on(Dataset(records(4), Sample()), tmp_path / "checkpoints").run()
        os.kill(first.pid, signal.SIGKILL)
        first.join(10)
    finally:
        survivors(family_of(ranks), 0)
    second = trainer_on(Dataset(records(4), Sample()), tmp_path / "checkpoints")
    second.run()
    assert second.state.iteration == 4


def test_a_folder_that_cannot_be_written_is_an_error_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    trainer = trainer_on(Dataset(records(4), Sample()), tmp_path / "file" / "checkpoints")
    with pytest.raises(EpochwiseError, match="Checkpoints need a folder that can be written"):
        trainer.run()
    assert trainer.state.iteration == 0


def test_a_search_for_the_learning_rate_is_not_the_jobs_checkpoint(tmp_path):
    trainer, expected = (trainer_on(Dataset(records(8), Sample()), tmp_path / name) for name in "ab")
    to_save = {"network": trainer.network, "optimizer": trainer.optimizer}
    with FastaiLRFinder().attach(trainer, to_save, lambda output: output["loss"], diverge_th=1e9) as search:
        search.run()
    assert not (tmp_path / "a").exists()
    trainer.run(), expected.run()
    assert torch.equal(weights(trainer.network), weights(expected.network))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def save_shards(folder):
    network = fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    with prepare(DataLoader(range(4)), network=network) as loader:
        loader.resume(folder)
        for step in loader.steps():
            with step:
                pass


def load_shards(folder):
    network = model().apply(lambda layer: getattr(layer, "reset_parameters", int)())
    with prepare(DataLoader(range(4)), network=network) as loader:
        loader.resume(folder)
    return weights(network)


def test_the_metadata_of_shards_can_run_no_code(tmp_path):
    run_ranks(2, save_shards, tmp_path)
    with config.patch({"load.mmap": True, "load.calculate_storage_offsets": True, "save.storage_alignment": 4096}):
        assert torch.equal(load_shards(tmp_path), weights(model()))
    (metadata,) = tmp_path.glob("shards-*/.metadata")
    metadata.write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    with pytest.raises(EpochwiseError, match="No checkpoint in"):
        load_shards(tmp_path)
    assert not (tmp_path / "made").exists()


def load_patient(record):
    if record["id"] == 1:
        raise OSError(f"{record['name']} is damaged")
    image = MetaTensor(torch.full((1, 6), VOXEL, dtype=torch.float64), meta={"filename_or_obj": record["name"]})
    return record | {"image": image, "label": torch.full((1,), LABEL, dtype=torch.float64)}


WITH_RECORDS = ("MetricsSaver", "EpochOutputStore", "pixels", "state.kept")


def clinic(folder, decollate=True, asks=False, left_out=WITH_RECORDS):
    def patients():
        listed = [{"id": index, "name": f"{NAME} {index}"} for index in range(7)]
        return DataLoader(Dataset(listed, load_patient), batch_size=2)

    def samples(batch):
        return batch if decollate else [{"image": each} for each in batch["image"]]

    def images(_):
        return (torch.stack([each["image"].as_tensor() for each in samples(trainer.state.batch)]),) * 2

    network = model()
    evaluator = SupervisedEvaluator("cpu", patients(), network, val_handlers=[PipelineHandler(max_skipped=1)])
    saver = H.MetricsSaver(
        str(folder / "csv"), None, "*", batch_transform=lambda batch: [each["image"].meta for each in samples(batch)]
    )
    left_out = dict.fromkeys(left_out)
    resume = ResumeHandler(folder / "resume", every=1, parts=left_out | ({"saver": saver} if asks else {}))
    handlers = [PipelineHandler(max_skipped=1), H.ValidationHandler(1, evaluator), saver, resume]
    options = {"train_handlers": handlers, "decollate": decollate}
    trainer = SupervisedTrainer("cpu", 2, patients(), network, adam(network), torch.nn.MSELoss(), **options)
    EpochOutputStore().attach(trainer, "outputs")
    pixels = EpochMetric(lambda *_: 0.0, images)
    pixels._check_shape = lambda output: None
    pixels.attach(trainer, "pixels")
    if not asks:
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: setattr(trainer.state, "kept", trainer.state.batch))
    return trainer, evaluator


def content_in(folder):
    secrets = {"voxel": np.float64(VOXEL).tobytes(), "label": np.float64(LABEL).tobytes(), "name": NAME.encode()}
    return {name for path in folder.iterdir() for name, secret in secrets.items() if secret in path.read_bytes()}


@pytest.mark.filterwarnings("ignore:epochwise")
@pytest.mark.parametrize(("decollate", "asks"), [(True, False), (False, False), (True, True)])
def test_no_checkpoint_holds_a_record_unless_it_is_asked_for(tmp_path, decollate, asks):
    (trainer, evaluator), found = clinic(tmp_path, decollate, asks), set()
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: found.update(content_in(tmp_path / "resume")))
    evaluator.add_event_handler(Events.STARTED, lambda: found.update(content_in(tmp_path / "resume")))
    trainer.run()
    assert found | content_in(tmp_path / "resume") == ({"name"} if asks else set())


@pytest.mark.parametrize("name", WITH_RECORDS)
def test_what_would_lack_records_after_a_resume_is_an_error_until_it_is_left_out(tmp_path, name):
    trainer, _ = clinic(tmp_path, left_out=set(WITH_RECORDS) - {name})
    with pytest.raises(EpochwiseError, match=f"pass parts={{'{name}': None}}"):
        trainer.run()
    assert trainer.state.iteration <= 1


def test_a_handler_after_an_interrupted_validation_gets_the_real_last_step(tmp_path):
    def start(folder, crashes=False):
        (trainer, evaluator), seen = clinic(folder), []
        evaluator.add_event_handler(Events.STARTED, lambda: 1 / (not crashes))

        @trainer.on(Events.EPOCH_COMPLETED(once=1))
        def read():
            image, output = trainer.state.batch[0]["image"], trainer.state.output[0]
            seen.append((float(output["loss"]), float(trainer.state.step_loss), image.shape))
            seen.append((image.meta["filename_or_obj"], image.sum().item(), output["label"].item()))

        return seen, outcome(trainer.run)[1]

    expected, _ = start(tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        start(tmp_path, crashes=True)
    found, warnings = start(tmp_path)
    assert found == expected
    assert any("'MetricsSaver'" in each and "lacks the names" in each for each in warnings)
