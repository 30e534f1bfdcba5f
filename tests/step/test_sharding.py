"""FSDP2 trains, evaluates and resumes as one process does."""

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss
from monai.data import DataLoader, Dataset
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from epochwise import EpochwiseError, PipelineHandler, ResumeHandler, prepare
from support.ranks import rank, run_ranks, world
from support.toys import Sample, adam, chunks, gap, model, outcome, plain_loop, records, samples_for

PAIR = {"prepare_batch": lambda batch, **_: (batch["image"], batch["label"])}


def loader_of(count):
    return DataLoader(Dataset(records(count), Sample()), batch_size=6 // world())


def train(folder=None, crash=None, invariant=False):
    network = model(norm=invariant)
    if world() > 1:
        mesh = init_device_mesh("cpu", (world(),))
        for module in (network[1], network):
            fully_shard(module, mesh=mesh)
    optimizer = adam(network)
    trainer = create_supervised_trainer(network, optimizer, torch.nn.MSELoss(), gradient_accumulation_steps=2, **PAIR)
    evaluator, scores = create_supervised_evaluator(network, {"mse": Loss(torch.nn.MSELoss())}, **PAIR), []
    PipelineHandler(network=network, invariant=invariant).attach(trainer)
    PipelineHandler(uneven="free").attach(evaluator)
    if folder is not None:
        ResumeHandler(folder, every=1, parts={"network": network, "optimizer": optimizer}).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: 1 / (trainer.state.iteration != crash))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scores.append(evaluator.run(loader_of(7)).metrics["mse"]))
    trainer.run(loader_of(14), max_epochs=2)
    validation = prepare(loader_of(1), network=network, uneven="free")
    with torch.no_grad():
        outputs = validation.gather([each for batch in validation for each in network(batch["image"])])
    whole = [getattr(each, "full_tensor", each.clone)().flatten() for each in network.parameters()]
    return torch.cat([*whole[: 1 if invariant else None], *outputs]).detach(), scores[-1]


def train_both_ways():
    return [train(invariant=each) for each in (False, True)]


def test_short_steps_and_uneven_evaluation():
    for found in run_ranks(3, train_both_ways):
        for (values, score), (expected, expected_score) in zip(found, train_both_ways()):
            assert gap(values, expected) < 1e-7
            assert score == pytest.approx(expected_score)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_a_resume_across_a_resize(tmp_path, before, after):
    assert all(
        "ZeroDivision" in each.traceback
        for each in run_ranks(before, train, tmp_path, 4 + before % 2 * 2, may_fail=True)
    )
    assert all(gap(found, train()[0]) < 1e-9 for found, _ in run_ranks(after, train, tmp_path))
    kept = {torch.load(path)["shards"] for path in tmp_path.glob("resume*.pt")}
    assert {path.name for path in tmp_path.glob("shards-*")} == kept - {None}


class Shadowing(torch.nn.Module):
    """Trains other tensors than its parameters, as a sharding wrapper does."""

    def __init__(self):
        super().__init__()
        self.shown, self.hidden = model(), [model()]

    def forward(self, images):
        return self.hidden[0](images)


class Flattening(FullyShardedDataParallel):
    def __init__(self):
        torch.nn.Module.__init__(self)  # FSDP 1 itself needs an accelerator.
        self._fsdp_wrapped_module, self.training_state = model(), None


def train_unknown_wrappers():
    network = Shadowing()
    optimizer = adam(network.hidden[0])
    with pytest.raises(EpochwiseError, match="none reached the parameters of Shadowing"):
        for batch in prepare(loader_of(3), network=network):
            network(batch["image"]).sum().backward()
            optimizer.step()
    return outcome(list, prepare(loader_of(3), network=Flattening()))[0]


def test_a_wrapper_that_cannot_be_weighed_is_refused_by_name():
    assert all("With Flattening" in each for each in run_ranks(2, train_unknown_wrappers))


def train_in_pairs(folder, crash):
    """Two jobs side by side, of which only the second has checkpoints."""
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    group, network = pairs[rank() // 2], model()
    fully_shard(network, mesh=DeviceMesh.from_group(group, "cpu"))
    optimizer = adam(network)
    loader = prepare(DataLoader(Dataset(records(14), Sample()), batch_size=3), network=network, group=group)
    if rank() >= 2:
        loader.resume(folder, every=1, parts={"optimizer": optimizer})
    for _ in loader.epochs(1):
        for batch in loader:
            if crash in batch["id"] // 6:
                return None
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(network(batch["image"]), batch["label"]).backward()
            optimizer.step()
    return torch.cat([each.full_tensor().flatten() for each in network.parameters()]).detach()


def stop_and_go_on_in_pairs(folder):
    train_in_pairs(folder, crash=1)
    found = train_in_pairs(folder, crash=-1)
    dist.barrier()  # Rank 0 serves the store that the other pair needs.
    return found


def test_the_shards_of_a_checkpoint_are_saved_and_loaded_by_the_jobs_own_group(tmp_path):
    expected = plain_loop(samples_for([chunks(range(14), 6)]))
    assert all(gap(found, expected) < 1e-9 for found in run_ranks(4, stop_and_go_on_in_pairs, tmp_path))
    assert list(tmp_path.glob("shards-*"))
