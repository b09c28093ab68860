"""Making `hpu` a torch device: PrivateUse1 under that name, with one `DeviceOp` for each aten op."""

import sys
import warnings
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import backend_registration

from gaudi_sim import doubts, op_table, recurrent
from gaudi_sim.execution import DeviceOp
from gaudi_sim.native import native
from gaudi_sim.storage import CPU_KEYS, rebind, resize_storage, to_host

KEY = "PrivateUse1"
_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")  # its kernels live as long as it does

# Their CPU kernels touch only a tensor's metadata, and so serve any device.
_METADATA_OPS = (
    _aten.as_strided.default,
    _aten.view.default,
    _aten._reshape_alias.default,
    _aten.unfold.default,
    _aten.view_as_real.default,
    _aten.view_as_complex.default,
    _aten.is_set_to.default,
    _aten.set_.source_Storage,
    _aten.set_.source_Tensor,
    _aten.set_.source_Storage_storage_offset,
)
# Views that are not marked as such, and ops that are built from others and deal in host tensors too.
_LEFT_TO_TORCH = (
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "is_pinned",
    "_pin_memory",
    "_pack_padded_sequence",
)
_KERNEL_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def register(hpu: ModuleType) -> None:
    # torch already has methods named after the HPU, and would refuse to generate them again.
    with mock.patch.object(torch.utils, "generate_methods_for_privateuse1_backend"):
        backend_registration._setup_privateuseone_for_python_backend("hpu", backend_module=hpu)
    sys.modules["torch.hpu"] = hpu
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding kernels
        for op in _METADATA_OPS:
            _library.impl(op, partial(op.redispatch, CPU_KEYS), KEY)
        _library.impl("view.dtype", doubts.view_as_dtype, KEY)
        _library.impl("resize_", _resize, KEY)
        _library.impl("_thnn_fused_lstm_cell", recurrent.lstm_cell, f"Autograd{KEY}")
        _library.impl("_thnn_fused_gru_cell", recurrent.gru_cell, f"Autograd{KEY}")
        for qualified_name in torch._C._dispatch_get_all_op_names():
            if op := _op_to_simulate(qualified_name):
                draws = (lambda *_, **__: True) if torch.Tag.nondeterministic_seeded in op.tags else None
                _library.impl(op, DeviceOp(op.overloadpacket.__name__, op, draws), KEY)
    _replace_allocator_calls()


def _op_to_simulate(qualified_name: str) -> Any:
    namespace, _, full_name = qualified_name.partition("::")
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified_name)
    # Implicit composites break up above autograd. A kernel for one would lose its gradient.
    if namespace != "aten" or has_kernel(KEY) or has_kernel("CompositeImplicitAutograd"):
        return None
    if not any(map(has_kernel, _KERNEL_KEYS)):
        return None
    name, _, overload = full_name.partition(".")
    if name.startswith("_foreach_") and name.removesuffix("_") not in op_table.ON_LISTS:
        return None
    op = getattr(getattr(_aten, name), overload or "default")
    # Views come down to the metadata ops, and must share the device's storage.
    return None if op.is_view or torch.Tag.inplace_view in op.tags or name in _LEFT_TO_TORCH else op


@native
def _resize(tensor: Tensor, size: list[int], memory_format: torch.memory_format | None = None) -> Tensor:
    view = to_host(tensor)
    if view.shape == torch.Size(size) and view.is_contiguous() and memory_format is None:
        return tensor
    return rebind(tensor, view.clone().resize_(size, memory_format=memory_format))


def _replace_allocator_calls() -> None:
    """A device defined in Python has no allocator, so whatever asks for one goes through tensors."""
    clone: Any = torch.UntypedStorage.clone
    to, resize = torch.UntypedStorage.to, torch.UntypedStorage.resize_

    def as_bytes(storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def clone_storage(storage: torch.UntypedStorage) -> Any:
        return as_bytes(storage).clone().untyped_storage() if storage.device.type == "hpu" else clone(storage)

    def move_storage(storage: torch.UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
        if torch.device(device).type == "hpu":
            return as_bytes(storage).to(device).untyped_storage()
        return to(storage, device=device, non_blocking=non_blocking)

    def resize_any(storage: torch.UntypedStorage, size: int) -> Any:
        return resize_storage(storage, size) if storage.device.type == "hpu" else resize(storage, size)

    replacements: dict[type, dict[str, Any]] = {
        torch.UntypedStorage: {"clone": clone_storage, "to": move_storage, "resize_": resize_any},
        Tensor: {
            "is_hpu": property(lambda tensor: tensor.device.type == "hpu"),
            "pin_memory": lambda tensor, device=None: tensor.clone(),
            "record_stream": lambda tensor, stream: None,  # work runs at once, so memory is never still in use
        },
    }
    for owner, attributes in replacements.items():
        for name, value in attributes.items():
            setattr(owner, name, value)
