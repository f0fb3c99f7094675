"""A torch device named "simulated" that computes on the CPU and enforces an accelerator's rules.

It rejects mixed devices, as CUDA does, and float64 and asynchronous copies from pageable memory,
which fail on MPS. Registration changes torch for the whole process, so use a dedicated process.
"""

from functools import partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
DEVICE_TYPE = "simulated"
# These accept CPU indices, or copy between devices.
MIXED_DEVICE_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host waits for their result, or for its size.
SYNCHRONIZING_OPERATORS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten._unique2}


class SimulatedTensor(torch.Tensor):
    host_read_count = operation_count = 0
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The simulated accelerator has no float64.")
        layout = values.shape, values.stride(), values.storage_offset()
        device = torch.device(DEVICE_TYPE, 0)
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=values.dtype, device=device
        )
        tensor.host_values = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.host_values.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs, packet = dict(kwargs or {}), operator.overloadpacket
        is_to_host = kwargs.get("device") == torch.device("cpu")
        if packet is aten.copy_:
            is_to_host = args[0].is_cpu
            if args[1].is_cpu and args[2:] == (True,):
                raise RuntimeError("non_blocking copy from pageable memory, which may be freed.")
        else:
            checked = (args[0], args[2:]) if packet in MIXED_DEVICE_OPERATORS else args
            if has_host_tensor([checked, *kwargs.values()]):
                raise RuntimeError(f"{operator} got tensors on both the CPU and the accelerator.")
        has_mask = packet is aten.index and any(
            isinstance(index, cls) and index.dtype == torch.bool for index in args[1]
        )
        cls.host_read_count += is_to_host or has_mask or packet in SYNCHRONIZING_OPERATORS
        cls.operation_count += 1
        result = operator(*move_to_host(args), **{k: move_to_host(v) for k, v in kwargs.items()})
        if torch.Tag.inplace in operator.tags:
            return args[0]
        return result if is_to_host else move_to_accelerator(result)


# These three run for every operator, and torch's pytree functions are several times slower.
def has_host_tensor(value):
    if isinstance(value, list | tuple):
        return any(map(has_host_tensor, value))
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dim() > 0


def move_to_accelerator(value):
    if isinstance(value, list | tuple):
        return type(value)(map(move_to_accelerator, value))
    return SimulatedTensor(value) if isinstance(value, torch.Tensor) else value


def move_to_host(value):
    if isinstance(value, list | tuple):
        return [move_to_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.host_values if isinstance(value, SimulatedTensor) else value


def register_backend():
    def run_kernel(operator, *args, **kwargs):
        """Handle calls that bypass `__torch_dispatch__`, such as factory functions."""
        return SimulatedTensor.__torch_dispatch__(operator, (), args, kwargs)

    def copy_from(source, target, non_blocking=False):
        return run_kernel(aten.copy_.default, target, source, non_blocking)

    _setup_privateuseone_for_python_backend(DEVICE_TYPE)
    torch.simulated.get_amp_supported_dtype = list
    torch.library.impl("aten::_copy_from", "PrivateUse1", copy_from)
    for name in ("empty.memory_format", "empty_strided.default", "arange.start_step"):
        packet, overload = name.split(".")
        operator = getattr(getattr(aten, packet), overload)
        torch.library.impl(operator.name(), "PrivateUse1", partial(run_kernel, operator))
