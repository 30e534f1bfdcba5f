"""Shapes of training loop, as people write them. Each runs on stock loaders too, which gives its oracle."""

import contextlib
import copy
import itertools
from collections import deque

import torch
from monai.data import DataLoader, Dataset, ThreadBuffer
from monai.utils import first
from torch import nn

from epochwise import prepare
from support.ranks import world
from support.toys import Sample, records, wrapped

BATCH = 6


class StockStep(contextlib.nullcontext):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch


class Job:
    """What a shape works with. With `options=None` nothing of epochwise is used."""

    def __init__(self, count, options, *, norm):
        self.count, self.options, self.norm = count, options, norm
        self.closing, self.networks, self.scores = contextlib.ExitStack(), [], []
        self.network, self.optimizer = self.new_network()

    def new_network(self, outputs=1):
        with torch.random.fork_rng():
            torch.default_generator.manual_seed(len(self.networks))
            norm = [nn.BatchNorm1d(1)] if self.norm else []
            bare = nn.Sequential(nn.Linear(6, 6), *norm, nn.Tanh(), nn.Linear(6, outputs)).double()
        self.networks.append(bare)
        # DDP's own broadcast of buffers would write to them between two forward passes.
        network = (
            nn.parallel.DistributedDataParallel(bare, broadcast_buffers=False) if self.norm and world() > 1 else None
        )
        return network or wrapped(bare), torch.optim.SGD(bare.parameters(), 0.1, momentum=0.5)

    def loader(self, count=None, *, start=0, batch=BATCH, drop_last=False, **options):
        data = Dataset(records(start + (count or self.count))[start:], Sample())
        loader = DataLoader(data, batch_size=batch // world(), drop_last=drop_last)
        if self.options is None:
            return loader
        options = options if "uneven" in options else {"network": self.network, **self.options, **options}
        return self.closing.enter_context(prepare(loader, **options))

    def steps(self, loader):
        return map(StockStep, loader) if self.options is None else loader.steps()

    def epochs(self, loader, count):
        return range(count) if self.options is None else loader.epochs(count)

    def loss(self, batch, network=None):
        return nn.functional.mse_loss((network or self.network)(batch["image"])[:, 0], batch["label"])

    def apply(self, loss, optimizer=None):
        optimizer = optimizer or self.optimizer
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def train(self, batch):
        self.apply(self.loss(batch))

    def validate(self, loader):
        self.network.eval()
        with torch.no_grad():
            values = [each for batch in loader for each in self.network(batch["image"]).flatten().tolist()]
        self.network.train()
        self.scores += values if self.options is None else loader.gather(values)

    def result(self):
        tensors = [each.double().flatten() for network in self.networks for each in network.state_dict().values()]
        return torch.cat([*tensors, torch.tensor(self.scores, dtype=torch.float64)])


def ahead(items, depth=1):
    waiting = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > depth:
            yield waiting.popleft()
    yield from waiting


def for_ever(make_epoch):
    while True:
        yield from make_epoch()


def run_steps(job, steps):
    for step in steps:
        with step:
            job.train(step.batch)


def plain(job):
    loader = job.loader()
    for _ in range(2):
        for batch in loader:
            job.train(batch)


def steps_in_turn(job):
    loader = job.loader()
    for _ in range(2):
        run_steps(job, job.steps(loader))


def steps_one_ahead(job):
    loader = job.loader()
    for _ in range(2):
        run_steps(job, ahead(job.steps(loader)))


def steps_all_fetched_first(job):
    loader = job.loader()
    for _ in range(2):
        run_steps(job, list(job.steps(loader)))


def steps_from_a_thread(job):
    loader = job.loader()
    for _ in range(2):
        run_steps(job, ThreadBuffer(job.steps(loader), 2))


def steps_fetched_across_epochs(job):
    loader = job.loader()
    run_steps(job, itertools.islice(ahead(for_ever(lambda: job.steps(loader)), 4), 8))


def steps_with_a_break_behind_a_prefetcher(job):
    loader = job.loader(job.count + 4 * BATCH)
    run_steps(job, itertools.islice(ahead(job.steps(loader), 2), 2))
    run_steps(job, ahead(job.steps(loader), 2))


def steps_of_two_loaders(job):
    for one, other in ahead(zip(job.steps(job.loader()), job.steps(job.loader(start=50)))):
        with one, other:
            job.apply(job.loss(one.batch) + job.loss(other.batch))


def steps_out_of_order(job):
    run_steps(job, list(job.steps(job.loader()))[::-1])


def steps_run_twice(job):
    run_steps(job, (each for step in job.steps(job.loader()) for each in (step, step)))


def batches_one_ahead(job):
    for batch in ahead(job.loader()):
        job.train(batch)


def batches_ahead_across_epochs(job):
    loader = job.loader()
    for batch in itertools.islice(ahead(for_ever(lambda: loader)), 7):
        job.train(batch)


def batches_all_fetched_first(job):
    for batch in list(job.loader()):
        job.train(batch)


def batches_from_a_thread(job):
    for batch in list(ThreadBuffer(job.loader(), 2)):
        job.train(batch)


def cycled_by_itertools(job):
    for batch in itertools.islice(itertools.cycle(job.loader()), 7):
        job.train(batch)


def cycled_by_a_generator(job):
    loader = job.loader()
    for batch in itertools.islice(for_ever(lambda: loader), 7):
        job.train(batch)


def iterator_restarted_by_hand(job):
    loader = job.loader()
    batches = iter(loader)
    for _ in range(7):
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        job.train(batch)


def next_len_times(job):
    loader = job.loader()
    for _ in range(2):
        batches = iter(loader)
        for _ in range(len(loader)):
            job.train(next(batches))
        job.scores.append(job.count if job.options is None else loader.report["records"])


def a_new_iterator_for_each_step(job):
    loader = job.loader()
    for _ in range(3):
        job.train(next(iter(loader)))


def a_look_before_the_epochs(job):
    loader = job.loader()
    first(loader)
    for _ in job.epochs(loader, 3):
        for batch in loader:
            job.train(batch)


def a_look_inside_the_loop(job):
    loader = job.loader()
    for batch in loader:
        job.train(batch)
        first(loader)


def the_first_batch_left_out(job):
    for number, batch in enumerate(job.loader()):
        if number > 0:
            job.train(batch)


def a_break_in_each_epoch(job):
    loader = job.loader()
    for _ in job.epochs(loader, 2):
        for number, batch in enumerate(loader):
            job.train(batch)
            if number == 1:
                break


def gradients_accumulated_past_the_loop(job):
    for batch in job.loader():
        job.loss(batch).backward()
    job.optimizer.step()


def prepared_anew_in_each_epoch(job):
    for _ in range(2):
        for batch in job.loader():
            job.train(batch)


def two_loaders_in_turn(job):
    for batch in itertools.chain(job.loader(), job.loader(8, start=50)):
        job.train(batch)


def zipped_alike(job):
    labelled, unlabelled = job.loader(), job.loader(start=50)
    for _ in range(2):
        for one, other in zip(labelled, unlabelled):
            job.apply(job.loss(one) + job.network(other["image"]).square().mean())


def zipped_unlike(job):
    for one, other in zip(job.loader(), job.loader(30, start=50)):
        job.apply(job.loss(one) + job.network(other["image"]).square().mean())


def zipped_unlike_with_drop_last(job):
    labelled, unlabelled = job.loader(drop_last=True), job.loader(61, start=50, batch=2 * BATCH, drop_last=True)
    for one, other in zip(for_ever(lambda: labelled), unlabelled):
        job.apply(job.loss(one) + job.network(other["image"]).square().mean())


def zipped_behind_a_prefetcher(job):
    for one, other in ahead(zip(job.loader(), job.loader(start=50))):
        job.apply(job.loss(one) + job.loss(other))


def zipped_with_a_cycle(job):
    for one, other in zip(itertools.cycle(job.loader(6, start=50)), job.loader()):
        job.apply(job.loss(one) + job.loss(other))


def zipped_with_an_evaluation_loader(job):
    for one, other in zip(job.loader(12), job.loader(30, start=50, uneven="free")):
        job.apply(job.loss(one) + job.loss(other))


def a_copied_batch_of_another_loader_in_each_step(job):
    other = job.loader(12, start=50)
    for batch in job.loader():
        job.train(copy.deepcopy(next(iter(other))))
        job.train(batch)


def losses_summed_over_steps(job):
    losses = []
    for number, batch in enumerate(job.loader()):
        losses.append(job.loss(batch))
        if number == 2:
            job.apply(sum(losses))


def a_backward_pass_after_the_step(job):
    for step in job.steps(job.loader()):
        with step:
            loss = job.loss(step.batch)
        job.apply(loss)


def steps_that_are_never_begun(job):
    for step in job.steps(job.loader()):
        job.train(step.batch)


def a_second_network_that_is_not_named(job):
    head, optimizer = job.new_network()
    head.eval()
    for batch in job.loader():
        job.train(batch)
        job.apply(job.loss(batch, head), optimizer)


def saliency_between_epochs(job):
    loader = job.loader()
    for _ in range(2):
        for batch in loader:
            job.train(batch)
        job.network.eval()(torch.ones(2, 1, 6, dtype=torch.float64)).sum().backward()
        job.network.train()


def two_loaders_alternating(job):
    loaders = job.loader(), job.loader(30, start=50)
    sources = [for_ever(lambda each=each: each) for each in loaders]
    for number in range(8):
        job.train(next(sources[number % 2]))


def a_gan_that_toggles(job):
    generator, generator_optimizer = job.new_network(outputs=6)
    critic = job.networks[0]
    for batch in job.loader(network=[job.network, generator]):
        critic.requires_grad_(True)
        job.apply(job.network(generator(batch["image"]).detach()).mean() + job.loss(batch))
        critic.requires_grad_(False)
        job.apply(-critic(generator(batch["image"])).mean(), generator_optimizer)


def mean_teacher(job, *, mode="eval", names_teacher=False):
    teacher = copy.deepcopy(job.networks[0]).requires_grad_(False).train(mode == "train")
    job.networks.append(teacher)
    for batch in job.loader(network=[job.network, teacher] if names_teacher else job.network):
        job.apply(job.loss(batch) + (job.network(batch["image"]) - teacher(batch["image"])).square().mean())
        for own, students in zip(teacher.parameters(), job.network.parameters()):
            own.lerp_(students.detach(), 0.5)


def mean_teacher_in_training_mode(job):
    mean_teacher(job, mode="train", names_teacher=True)


def k_folds(job):
    for fold in range(2):
        job.network, job.optimizer = job.new_network()
        for batch in job.loader(start=20 * fold):
            job.train(batch)
        job.validate(job.loader(2, start=90, uneven="free"))


def validation_before_training(job):
    loader, validation = job.loader(), job.loader(1, start=90, uneven="free")
    job.validate(validation)
    for batch in loader:
        job.train(batch)
    job.validate(validation)


def validation_in_mid_epoch(job):
    validation = job.loader(7, start=90, uneven="free")
    for batch in job.loader():
        job.train(batch)
        job.validate(validation)


def a_validation_iterator_that_stays_open(job):
    validation = job.loader(60, start=90, uneven="free")
    batches = iter(validation)
    for batch in job.loader():
        next(batches)
        job.train(batch)


def gather_inside_the_validation_loop(job):
    validation, ids = job.loader(18, uneven="free"), []
    for batch in validation:
        ids += batch["id"].tolist()
        job.scores = ids if job.options is None else validation.gather(ids)


def copies_cycled_by_itertools(job):
    for batch in itertools.islice(itertools.cycle(job.loader()), 7):
        job.train(copy.deepcopy(batch))


def copies_one_ahead(job):
    for batch in ahead(job.loader()):
        job.train(copy.deepcopy(batch))
