"""A trial: a short and guarded run of the user's script, as `epochwise verify` and `epochwise profile` make them."""

import os

VARIABLE = "EPOCHWISE_TRIAL"  # It names a file with the `Trial`, so that processes which the script starts join in.

if VARIABLE in os.environ:
    from epochwise.watch.trial.inside import join_trial

    join_trial()
