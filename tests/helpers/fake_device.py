"""A fake accelerator: the meta device, with each tensor's values stored on the CPU.

Like CUDA, it refuses operations that mix devices. It records each operation for which CUDA would synchronize.
"""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_SYNCHRONIZING_OPERATIONS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "_unique2",
    "unique_dim",
    "bincount",
}
_INDEXING_OPERATIONS = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _get_cpu_view(tensor):
    """Return a CPU tensor that shares the values of the meta tensor `tensor`."""
    if not tensor.is_meta:
        return tensor
    storage = tensor.untyped_storage()
    if not hasattr(storage, "cpu_storage"):
        storage.cpu_storage = torch.UntypedStorage(storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(storage.cpu_storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def _copy_to_meta(values):
    tensor = torch.empty_like(values, device="meta")
    _get_cpu_view(tensor).copy_(values)
    return tensor


class _FakeDeviceMode(TorchDispatchMode):
    def __init__(self, synchronizations):
        super().__init__()
        self.synchronizations = synchronizations

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        reads_device = any(tensor.is_meta for tensor in tensors)
        target_device = kwargs.get("device")
        writes_device = reads_device if target_device is None else target_device.type == "meta"
        if operation.is_view or not (reads_device or writes_device):
            return operation(*args, **kwargs)

        mixes_devices = reads_device and any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        if name in _INDEXING_OPERATIONS:
            assert all(tensor.is_meta or not tensor.ndim for tensor in (args[0], *args[2:3])), f"{name} mixes devices"
            synchronizes = mixes_devices or any(index is not None and index.dtype == torch.bool for index in args[1])
        elif name == "_to_copy":
            synchronizes = reads_device != writes_device and (reads_device or not kwargs.get("non_blocking"))
        else:
            assert not mixes_devices or name == "copy_", f"{name} mixes devices"
            synchronizes = mixes_devices or name in _SYNCHRONIZING_OPERATIONS
        if synchronizes:
            self.synchronizations.append(name)

        inputs_by_view_id = {}

        def unwrap(tensor):
            view = _get_cpu_view(tensor)
            inputs_by_view_id[id(view)] = tensor
            return view

        def wrap(tensor):
            if id(tensor) in inputs_by_view_id:  # an in-place operation returns its input
                return inputs_by_view_id[id(tensor)]
            return _copy_to_meta(tensor) if writes_device else tensor.clone()

        if target_device is not None:
            kwargs = kwargs | {"device": "cpu"}
        args, kwargs = tree_map_only(torch.Tensor, unwrap, (args, kwargs))
        return tree_map_only(torch.Tensor, wrap, operation(*args, **kwargs))


@contextmanager
def emulate_accelerator():
    """Make the meta device compute values, and yield the list of its synchronizations."""
    synchronizations = []
    original_constructor = torch.tensor
    with torch.device("cpu"):
        torch.empty(0)  # torch caches its list of constructors on first use, and must not cache the patched one

    def create_tensor(*data, device=None, **options):
        # On the meta device, `torch.tensor` would drop the data before any dispatch.
        return original_constructor(*data, device="cpu", **options).to(device or torch.empty(0).device)

    with (
        mock.patch("torch.tensor", create_tensor),
        mock.patch("torch.is_autocast_enabled", lambda *_: False),
        mock.patch("torch.autocast", mock.MagicMock()),
        _FakeDeviceMode(synchronizations),
    ):
        yield synchronizations


@contextmanager
def record_cuda_synchronizations():
    """Yield the list of a real GPU's synchronizations, as file names and line numbers."""
    synchronizations = []

    def record_warning(message, category, filename, line_number, *_):
        if "synchronizing CUDA" in str(message):
            synchronizations.append((filename, line_number))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = record_warning
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield synchronizations
        finally:
            torch.cuda.set_sync_debug_mode("default")
