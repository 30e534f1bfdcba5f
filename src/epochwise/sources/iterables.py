"""Adapters for iterable datasets. One whose loading methods are overridden stays opaque."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from monai.data import CSVIterableDataset, GridPatchDataset, IterableDataset, PatchDataset, ShuffleBuffer
from monai.transforms import Compose, RandomizableTrait

from epochwise.order.position import PassPosition
from epochwise.order.seeds import derive
from epochwise.sources.load import Load, Loadable, as_load
from epochwise.sources.opaque import Opaque
from epochwise.sources.protocol import Order, Serve, Source
from epochwise.sources.scanned import Scanned, scan_of, shuffled
from epochwise.sources.seeding import RecordSeeder
from epochwise.sources.stream import Stream, source_of_stream
from epochwise.utils.pipeline import chain
from epochwise.utils.walk import inherits, length_of, replaced


def source_of_iterable(dataset: Loadable, serve: Serve, start: PassPosition) -> Source:
    """The source for an iterable dataset. `serve` adds the cache to any load that the scan has to run itself."""
    source = _adapt(dataset, serve, start)
    if source is None:
        return Opaque(load=Load(), dataset=dataset, length=length_of(dataset), users_order=True)
    # Workers get their keys from the training process, so the source need not survive pickling.
    bare = {name: None for name in ("source", "data", "iters", "src") if name in vars(dataset)}
    return replace(source, dataset=replaced(dataset, **bare))


def _adapt(dataset: Any, serve: Serve, start: PassPosition) -> Source | None:
    def inner(data: object) -> Scanned:
        source = _adapt(data, serve, start)
        return source if isinstance(source, Scanned) else scan_of(data, start)

    if inherits(dataset, Stream, "__iter__"):
        return source_of_stream(dataset, inner)
    if inherits(dataset, IterableDataset, "__iter__"):
        return _transformed(inner(dataset.data), dataset.transform)
    if inherits(dataset, ShuffleBuffer, "__iter__", "generate_item", "randomized_pop", "randomize"):
        source = _repeated(shuffled(inner(dataset.data), dataset.size), dataset.epochs)
        return _transformed(source, dataset.transform)
    if inherits(dataset, CSVIterableDataset, "__iter__", "_flattened", "reset"):
        return _transformed(shuffled(_csv(dataset), dataset.buffer_size if dataset.shuffle else 0), dataset.transform)
    if inherits(dataset, GridPatchDataset, "__iter__", "_generate_patches") or inherits(
        dataset, PatchDataset, "__iter__"
    ):
        return _patches(dataset, inner(dataset.data), serve)
    return None


def _transformed(source: Scanned, transform: Callable[[object], object] | None) -> Scanned:
    if transform is not None and not isinstance(transform, Compose):
        # MONAI's iterables map a transform over the items of a list, so the same is done here.
        transform = chain(transform, map_items=True)
    return replace(source, load=as_load(source.load).then(transform))


def _repeated(source: Scanned, times: int) -> Scanned:
    if times == 1:
        return source

    def scan(order: Order) -> Iterator[object]:
        for turn in range(times) if times >= 0 else itertools.count():
            empty = True
            for key in source.scan(replace(order, seeds=order.seeds.derived(turn))):
                empty = False
                yield key
            if empty:
                return

    return replace(source, scan=scan, length=source.length * times if source.length and times >= 0 else None)


def _csv(dataset: CSVIterableDataset) -> Scanned:
    given = dataset.src if isinstance(dataset.src, list | tuple) else [dataset.src]
    # Take the paths from the open readers, because `reset(src=...)` changes the readers but not `src`.
    paths = [getattr(getattr(getattr(each, "handles", None), "handle", None), "name", None) for each in dataset.iters]
    reopenable = all(isinstance(each, str) for each in given)
    files = paths if reopenable and all(isinstance(path, str) for path in paths) else given

    def scan(order: Order) -> Iterator[object]:
        reader = replaced(dataset)
        reader.reset(files)
        try:
            yield from reader._flattened()
        finally:
            if reopenable:
                reader.close()

    return Scanned(load=Load(), scan=scan, iterator=next((each for each in given if isinstance(each, Iterator)), None))


@dataclass
class Patch:
    """A patch on its way to a worker."""

    origin: tuple[object, int]  # the image's record and the patch's number
    patch: object
    coordinates: tuple[object, ...]


@dataclass
class _FinishPatch(RandomizableTrait):
    """Applies the patch transform. It is marked as random, so that the cache holds the images and not each patch."""

    transform: Callable[[object], object] | None

    def __call__(self, patch: Patch) -> object:
        result = patch.patch if self.transform is None else self.transform(patch.patch)
        return (result, *patch.coordinates) if patch.coordinates else result


@dataclass
class _Cutter:
    """`cutter[key, seed]` is that image's patches."""

    load: Loadable
    cut: Callable[[object], Iterable[object]]

    def __getitem__(self, task: tuple[object, int]) -> list[object]:
        seeder = RecordSeeder((self.load, self.cut))
        with seeder.active():
            seeder.seed(task[1])
            return list(self.cut(self.load[task[0]]))


def _patches(dataset: Any, images: Scanned, serve: Serve) -> Scanned:
    """A scan over patches. It must load every image, because only that shows how many patches the image has."""
    grid = isinstance(dataset, GridPatchDataset)
    cutter = _Cutter(serve(images.load), dataset.patch_iter if grid else dataset.patch_func)

    def scan(order: Order) -> Iterator[Patch]:
        numbered = enumerate(images.scan(order))
        tasks = ((key, derive(order.seed, "image", position)) for position, key in numbered)
        cut: Iterable[Any] = order.map_ahead(cutter, tasks) if order.map_ahead else ((x, cutter[x]) for x in tasks)
        for (key, _), pieces in cut:
            if not grid and len(pieces) != dataset.samples_per_image:
                raise ValueError(
                    f"patch_func must return samples_per_image={dataset.samples_per_image} patches, got {len(pieces)}."
                )
            image = key if images.record is None else images.record(key)
            for index, piece in enumerate(pieces):
                patch, *rest = piece if grid else (piece,)
                yield Patch((image, index), patch, tuple(rest[:1]) if grid and dataset.with_coordinates else ())

    return Scanned(
        load=Load(None, _FinishPatch(dataset.patch_transform)),
        length=None if grid else length_of(dataset),
        scan=scan,
        record=operator.attrgetter("origin"),
        iterator=images.iterator,
        users_order=images.users_order,
    )
