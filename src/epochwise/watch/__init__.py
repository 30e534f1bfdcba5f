"""Observers: hints, stall reports and deadlock reports. Without this package, every result is the same."""

import importlib
import pkgutil

# Each module subscribes to its events as it is imported.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
