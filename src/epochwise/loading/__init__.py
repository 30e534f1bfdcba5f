"""Turning records into batches, in worker processes, threads or the training process."""
