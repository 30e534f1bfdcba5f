"""`epochwise profile`. `timer.py` runs inside the script, and `command.py` reports what it has noted."""
