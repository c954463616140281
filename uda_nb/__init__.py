"""Unsupervised domain adaptation for medical image segmentation."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Imported on first use, so that `import uda_nb` does not load torch.
_HOMES = {
    "adapt": "own_data",
    "load_model": "evaluation.model",
    "read_scan": "data.readers",
    "register": "methods.registry",
    "sweep": "sweeps.sweep",
    "train": "training.experiment",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
