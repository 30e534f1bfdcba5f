"""A hint on the draws that escape `invariant=True`."""

from collections.abc import Iterator

from epochwise.feed.epoch import StepInEpoch
from epochwise.utils.events import on
from epochwise.utils.generators import GlobalState, device_states

_DRAWS = "draws that escape"


@on(StepInEpoch)
def _look_for_stray_draws(event: StepInEpoch) -> Iterator[None]:
    setting = event.running.setting
    if not setting.invariant or setting.once.has(_DRAWS):
        return
    host, devices = GlobalState.capture(), device_states()
    yield
    if (host.moved(but_for_the_seed=True) or device_states()[: len(devices)] != devices) and setting.once.first(_DRAWS):
        setting.once.warn(
            "A global random generator has moved in a step with invariant=True, so the result depends on the number of "
            "ranks. Use torch's dropout layers and MONAI's DropPath, pass every network as network=, set the dropout "
            "of MultiheadAttention and RNNs to 0, and draw other numbers with epochwise.per_sample. `epochwise verify` "
            "names the layer."
        )
