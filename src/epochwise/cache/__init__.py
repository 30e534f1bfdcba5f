"""The shared cache: store, codec, keys and dataset."""
