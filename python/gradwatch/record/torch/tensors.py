"""Looking at a tensor of any kind. Looking never raises, and changes nothing."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from gradwatch.record.torch import modes
from gradwatch.record.weak import forgetting
from gradwatch.trace.model import Region

_C: Any = torch._C

set_storage = _C.TensorBase.set_
_shape: Callable[[Tensor], torch.Size] = _C.TensorBase.shape.__get__
"""Past any subclass's own property, such as the one that raises for a lazy parameter."""
_version: Callable[[Tensor], int] = attrgetter("_version")
_storage_address: Callable[[Tensor], int] = _C._storage_address
_holders: Callable[[Tensor], int] = _C.TensorBase._use_count
COUNTS_HOLDERS = hasattr(_C, "_storage_Use_Count")
"""Before 2.8, only builds for CUDA can say how many tensors hold a storage."""
_storage_holders: Callable[[int], int] = _C._storage_Use_Count if COUNTS_HOLDERS else lambda _: 0
_is_functorch_wrapper = _C._functorch.is_functorch_wrapped_tensor
_unwrap_functorch = _C._functorch.get_unwrapped
_SEQUENCES = (list, tuple)
# Asking `isinstance` about Tensor is slow for every other type, so these are told apart first.
_ORDINARY = frozenset((Tensor, torch.nn.Parameter))
_SCALARS = frozenset((int, float, bool, str, slice, type(None), torch.dtype, torch.Size))
_SPARSE_LAYOUTS = frozenset(
    getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc", "bsr", "bsc")
)
_distributed: set[type] = set()
"""DTensor and its subclasses, once one of them has been met."""
_local_storages: dict[int, ref[Any]] = {}
_NOTHING = torch.empty(0, device="cpu")


def among(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among these values, and in the lists and tuples among them."""
    found = []
    for value in values:
        if type(value) in _SCALARS:
            continue
        if type(value) in _ORDINARY:
            found.append(value)
        elif isinstance(value, Tensor):
            if type(value) not in _distributed and hasattr(type(value), "_local_tensor"):
                _follow_local_parts(type(value))
            found.append(value)
        elif isinstance(value, _SEQUENCES) and value and not _is_plain_data(value):
            found += among(value)
    return found


def _follow_local_parts(kind: type) -> None:
    """A DTensor's own storage is empty. `to_local()` does not share it, nor `.data` before 2.8.

    So it goes by the storage of its local part. A program that has none is spared the question.
    """
    global _storage_address
    _distributed.add(kind)
    _storage_address = _local_address


def _local_address(tensor: Tensor) -> int:
    part = _local_part(tensor)
    found: int = _C._storage_address(part)
    if part is not tensor and found not in _local_storages:
        _local_storages[found] = ref(part.untyped_storage(), forgetting(_local_storages, found))
    return found


def is_local_part(address: int) -> bool:
    """A DTensor keeps its values there, so a node can hold them with no reference of its own."""
    return address in _local_storages


def _local_part(tensor: Any) -> Any:
    return tensor._local_tensor if type(tensor) in _distributed else tensor


Survey = tuple[list[Tensor], tuple[int, ...], tuple[int, ...]]


def survey(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Survey:
    """A call's tensors, their addresses, and the address of each positional argument."""
    try:
        if _ORDINARY.issuperset(map(type, args)):
            found = [*args]
            where = by_position = (*map(_storage_address, args),)
        else:
            found, where, by_position = [], (), ()
            for value in args:
                if type(value) in _ORDINARY:
                    found.append(value)
                    where += (at := (_storage_address(value),))
                    by_position += at
                elif type(value) in _SCALARS or not among((value,)):
                    by_position += (0,)
                else:
                    return _survey_any(args, kwargs)
        if kwargs and not _SCALARS.issuperset(map(type, kwargs.values())):
            found += among(kwargs.values())
            where = (*map(_storage_address, found),)
    except RuntimeError:
        return _survey_any(args, kwargs)
    return found, where, by_position


def _survey_any(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Survey:
    found = among((*args, *kwargs.values()))
    return found, tensor_addresses(found), addresses(args)


def _is_plain_data(values: Sequence[Any]) -> bool:
    # The argument of torch.tensor can be a very long list, or a list of such lists.
    if len(values) <= 8:
        return False
    first = values[0]
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return isinstance(first, int | float)


def version(tensor: Tensor) -> int:
    """-1 for an inference tensor, which has no counter."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [*map(_version, tensors)]
    except RuntimeError:
        return [*map(version, tensors)]


def is_plain(tensor: Tensor) -> bool:
    """Its values can be read with any op, and no subclass has a say."""
    is_dense = tensor.layout is torch.strided and not tensor.is_meta
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter) and not is_emptied(tensor)


def is_emptied(tensor: Tensor) -> bool:
    """Offloading has shrunk its storage. To read it would kill the process."""
    if is_wrapper(tensor):
        return False
    try:
        room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        if room >= tensor.numel() or not tensor.numel():
            return False
        return room <= sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))  # noqa: B905
    except RuntimeError:  # it has no storage of its own
        return False


def is_continuous(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_hooks_after_gradient(tensor: Tensor) -> bool:
    """As for an optimizer that steps within backward."""
    return bool(tensor._post_accumulate_grad_hooks)


def is_parameter(tensor: Tensor) -> bool:
    """`isinstance` alone would run Python code for each plain tensor."""
    return type(tensor) is not Tensor and isinstance(tensor, torch.nn.Parameter)


def identity(tensor: Tensor) -> int:
    """The same for as long as the tensor lives, whatever becomes of its Python object."""
    return tensor._cdata


def base(tensor: Tensor) -> Tensor:
    found = tensor._base
    return tensor if found is None else found


def unwrap(tensor: Tensor) -> Tensor:
    """The plain tensor under the wrappers of `torch.func`."""
    while _is_functorch_wrapper(tensor):
        tensor = _unwrap_functorch(tensor)
    return tensor


def stored_values(tensor: Tensor) -> Tensor:
    """The dense tensor that holds the values of a sparse one, or of a wrapper of `torch.func`."""
    if (tensor := unwrap(tensor)).layout not in _SPARSE_LAYOUTS:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.detach().values()


def layers(tensor: Tensor) -> list[Tensor]:
    """The tensor, and those that `torch.func` wrapped in it. Each may have a graph of its own."""
    found = [tensor]
    while _is_functorch_wrapper(found[-1]):
        found.append(_unwrap_functorch(found[-1]))
    return found


def is_wrapper(tensor: Tensor) -> bool:
    """A subclass that keeps its data in other tensors. Its aliases do not share its storage."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def storage(tensor: Tensor) -> Any:
    try:
        return (_local_part(tensor) if _distributed else tensor).untyped_storage()
    except RuntimeError:
        return unwrap(tensor).untyped_storage()


def address(tensor: Tensor) -> int:
    """The identity of a tensor's storage, or 0 if it has none."""
    try:
        return _storage_address(tensor)
    except RuntimeError:
        return address(unwrap(tensor)) if _is_functorch_wrapper(tensor) else 0


def addresses(values: Sequence[Any]) -> tuple[int, ...]:
    """The address of each value that is a tensor, and 0 for the others."""
    found: tuple[int, ...] = ()
    for value in values:
        try:
            found += (_storage_address(value) if isinstance(value, Tensor) else 0,)
        except RuntimeError:
            found += (address(value),)
    return found


def tensor_addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """The same for tensors alone, at half the cost."""
    try:
        return (*map(_storage_address, tensors),)
    except RuntimeError:
        return (*map(address, tensors),)


def shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else _shape(tensor)


def region(tensor: Tensor) -> Region:
    try:
        tensor = unwrap(tensor)
        offset: Any = tensor.storage_offset()
        local = region(_local_part(tensor)) if type(tensor) in _distributed else None
        return Region(offset, _shape(tensor), tensor.stride(), tensor.dtype, local)
    except RuntimeError:  # not strided
        return Region(0, shape(tensor), (), tensor.dtype)


def indexed_region(tensor: Tensor, index: Any) -> Region:
    """What `tensor[index] = ...` writes to. For an index that is no plain slice, all of it."""
    parts = index if type(index) is tuple else (index,)
    if type(tensor) in (Tensor, torch.nn.Parameter) and all(map(_is_plain_slice, parts)):
        whole = region(tensor)
        try:
            with modes.unobserved():
                blank = torch.empty_strided(whole.shape, whole.stride, device="meta")
                part = region(blank[index])
            return Region(whole.offset + part.offset, part.shape, part.stride, whole.dtype)
        except (RuntimeError, IndexError, ValueError, TypeError):
            pass
    return region(tensor)


def _is_plain_slice(part: Any) -> bool:
    ends = (part.start, part.stop, part.step) if type(part) is slice else (part,)
    return all(end is None or end is Ellipsis or type(end) is int for end in ends)


def other_holders(tensor: Tensor) -> int:
    """How many references PyTorch has to this memory, beyond those that this tensor needs."""
    try:
        held, whole = tensor.untyped_storage(), tensor._base
    except RuntimeError:
        return 0
    count = _storage_holders(held._cdata) - 2 + _holders(tensor) - 1
    return count if whole is None else count - 1 + _holders(whole) - 2


def is_sole_holder(tensor: Tensor) -> bool:
    """Whether PyTorch's reference counts prove that no node holds this memory.

    A node holds either the tensor itself or another one on its storage. Each count includes the
    Python object, which is why the storage's is kept in a variable.
    """
    try:
        held, whole = tensor.untyped_storage(), tensor._base
    except RuntimeError:
        return False
    if _distributed and is_local_part(address(tensor)):
        return False
    holders = _storage_holders(held._cdata)
    if whole is None:
        return holders == 2 and _holders(tensor) == 1
    return holders == 3 and _holders(tensor) == 1 and _holders(whole) == 2


def counter_of(tensor: Tensor) -> Tensor | None:
    """A tensor that shares this one's version counter but keeps none of its memory alive."""
    if modes.is_transforming() or tensor.is_nested:
        return None
    try:
        if type(tensor) is Tensor and not modes.dispatch_mode_count():
            counter = tensor.detach()
        else:
            with modes.no_python_dispatch():
                counter = tensor.detach()
        counter.data = _NOTHING
    except RuntimeError:  # meta and wrapper tensors take no other storage
        return _sparse_counter(tensor) if "sparse" in str(tensor.layout) else None
    return counter


def _sparse_counter(tensor: Tensor) -> Tensor | None:
    """A sparse tensor's indices are a view that shares its counter."""
    compressed_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    try:
        with modes.no_python_dispatch():
            plain = tensor.detach()
            if plain.is_sparse:
                return counter_of(plain._indices())
            return counter_of(plain.col_indices() if compressed_rows else plain.row_indices())
    except RuntimeError:
        return None
