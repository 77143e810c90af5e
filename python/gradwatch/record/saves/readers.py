"""Who uses a tensor after a write has spoiled it, which decides where that write may go."""

from torch import Tensor

from gradwatch.record.calls.storages import known
from gradwatch.record.torch import ops, tensors
from gradwatch.trace.model import Call

MOST_READERS = 40


def note(call: Call, operands: list[Tensor], addresses: tuple[int, ...]) -> None:
    parts: set[object] = set()
    for tensor, address in zip(operands, addresses, strict=True):
        memory = storage.memory if (storage := known.get(address)) else None
        if memory is None or memory.readers is None:
            continue
        if len(memory.readers) < MOST_READERS:
            memory.readers.append((call, tensors.identity(tensor)))
        if call.op in ops.JOINING and tensors.is_plain(tensor):
            if (part := (address, tensors.region(tensor))) in parts:
                memory.joined_to_itself_by = call
            parts.add(part)
