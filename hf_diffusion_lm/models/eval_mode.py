"""A context manager for inference with a model that may be in training mode."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_LOCK = threading.Lock()
# For each module that was switched out of training mode, the number of open contexts that contain it.
_OPEN_CONTEXT_COUNTS: Counter[nn.Module] = Counter()


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout and gradients, and restore each submodule's mode on exit.

    Contexts are reference-counted, so that a thread that exits does not enable dropout for one that is still running.

    Args:
        model (`nn.Module`): The model to switch to evaluation mode.
    """
    with _LOCK:
        modules = [module for module in model.modules() if module.training or module in _OPEN_CONTEXT_COUNTS]
        for module in modules:
            _OPEN_CONTEXT_COUNTS[module] += 1
            module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        with _LOCK:
            for module in modules:
                _OPEN_CONTEXT_COUNTS[module] -= 1
                if not _OPEN_CONTEXT_COUNTS[module]:
                    del _OPEN_CONTEXT_COUNTS[module]
                    module.training = True
