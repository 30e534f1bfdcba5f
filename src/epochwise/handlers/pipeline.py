"""`PipelineHandler`: the one handler that most users need."""

from epochwise.feed.options import PipelineOptions, pipeline_request
from epochwise.feed.signatures import method_with
from epochwise.handlers.base import Handler


class PipelineHandler(Handler):
    """Makes every epoch of an engine hold every record exactly once, on any number of ranks and workers.

    Attach one to each engine, on every rank. After each epoch, `engine.state.data_report` says what the epoch held.
    It does the work of `EpochHandler`, `ShardHandler`, `CacheHandler` and `StallHandler` together.

    Args:
        restart: A function that returns fresh data, as you would give it to `engine.run`. It is called for each pass
            over the data after the first. Use it when the data is a one-shot iterator.
        cache: `True`, or a `SharedCache`, caches the results of the deterministic transforms. A `CacheDataset` with
            `runtime_cache` uses the shared cache even without this option.
        local: Set it if this rank runs the engine alone, such as an evaluator on rank 0.
        invariant: Makes dropout, BatchNorm and a MONAI trainer's loss give the results of one process, on any number
            of ranks. The ranks then exchange a few numbers for each BatchNorm layer and for the loss.
        max_skipped: How many records of an epoch, on all ranks together, may fail to load and be left out.
        uneven: What happens when one rank has fewer records than the others. `"exact"` scales each rank's gradient by
            its share of the samples, `"drop"` ends the epoch on all ranks, `"pad"` repeats records, and `"free"` lets
            each rank go at its own pace. `"auto"` means `"exact"` for a MONAI trainer or with `network`, and `"free"`
            for a MONAI evaluator.
        network: The module or modules that are trained. It is needed if the engine has no `.network`.
        reduction: What a rank's loss is: the `"mean"` or the `"sum"` over its samples, or `"global"` for a sum that you
            divide by the ranks' mean count, as in detection. `None` means `"mean"`, unless a MONAI trainer's loss is
            one of torch's or MONAI's that sums.
        epoch_length: A fixed number of steps for each epoch. The data then continues from one epoch into the next,
            and starts again when it runs out.
        roll_call_timeout: How many seconds to wait for the other ranks when the engine first runs. `None` waits as
            long as the process group would, with a warning after 45 s.
        seed: The seed of the shuffle and of the random transforms. `None` takes the checkpoint's seed, or else the
            one that `set_determinism` or `torch.manual_seed` has set on rank 0.
        presharded: Set it if each rank has data of its own already, so that epochwise does not split it again.
        key: A function from a record to what must be equal on all ranks. Use it if records differ between machines,
            as paths may.
        group: The process group whose ranks share the data. `None` means all ranks.
        device_bytes: How many bytes of each rank's GPU may hold cached results. It applies if the pipeline moves its
            data to the GPU before the first random transform.
        warn_after: After waiting this many seconds for one batch, log where loading is stuck. `None` logs nothing.
        abort_after: After waiting this many seconds for one batch, end the workers and raise an error. `None` waits
            without a limit.

    Example:
        handlers = [epochwise.PipelineHandler(cache=True)]
        SupervisedTrainer(device, 2, loader, network, optimizer, loss, train_handlers=handlers).run()
    """

    @method_with(PipelineOptions)
    def __init__(self, options: PipelineOptions) -> None:
        super().__init__(pipeline_request(options))
