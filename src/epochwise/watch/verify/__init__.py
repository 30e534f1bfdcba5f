"""`epochwise verify`. `recorder.py` runs inside the script, and `command.py` compares what it has noted."""
