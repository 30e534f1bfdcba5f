"""Bytes under keys, in a folder that any number of processes share."""
