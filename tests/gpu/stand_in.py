"""Makes `device="cuda"` work on a CPU build of PyTorch, with the engine's real device thread.

Memory and kernels are the host's. There is one device and one stream, and what cuDNN and the
transfers between GPUs do is imitated here, so it is no proof for a GPU.
"""

import ctypes
import hashlib
import runpy
import subprocess
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

SOURCE = Path(__file__).with_suffix(".cpp")
BUILDS = Path(__file__).parents[2] / "build"
TORCH = Path(find_spec("torch").origin).parent
BUILD_OF_TORCH = runpy.run_path(str(TORCH / "version.py"))
IS_NEEDED = not (BUILD_OF_TORCH["cuda"] or BUILD_OF_TORCH["hip"])

_library = None


def install():
    """Before torch is imported, which looks for its devices only once."""
    global _library
    _library = ctypes.CDLL(str(_compiled()))
    _imitate_the_runtime()
    _imitate_transfers()
    _imitate_cudnn()
    _imitate_foreach()


def waits():
    """How often the host has asked for a value, for which it would have to wait on a GPU."""
    return _library.stand_in_waits()


def fail():
    """As after a kernel's failed assertion: from now on, every wait raises."""
    _library.stand_in_fail()


def _compiled():
    key = hashlib.sha256(f"{TORCH}{BUILD_OF_TORCH['__version__']}{SOURCE.read_text()}".encode())
    path = BUILDS / f"stand_in-{key.hexdigest()[:12]}.so"
    if not path.exists():
        BUILDS.mkdir(exist_ok=True)
        compiling = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{TORCH}/include"]
        linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *compiling, SOURCE, *linking, "-o", path], check=True)
    return path


def _imitate_the_runtime():
    import torch.utils.checkpoint

    cuda = torch.cuda
    cuda._lazy_init = lambda: None
    cuda.is_available = lambda: True
    cuda.is_current_stream_capturing = lambda: False
    cuda.current_device = lambda: 0
    cuda._exchange_device = lambda _: 0
    cuda._maybe_exchange_device = lambda _: 0
    cuda.get_device_properties = lambda _: SimpleNamespace(total_memory=1, multi_processor_count=1)
    # Random numbers come from the CPU's generator.
    cuda.get_rng_state = lambda *_: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    # A graph runs its calls as they are captured, and its replay does nothing.
    native = cuda.CUDAGraph.__base__
    native.__new__ = lambda kind, *_: object.__new__(kind)
    for method in ("__init__", "capture_begin", "capture_end", "replay"):
        setattr(native, method, lambda *_, **__: None)


def _imitate_transfers():
    """Those of `DataParallel(device_ids=[0, 0])`. The first device keeps the originals."""
    import torch

    def broadcast(tensors, devices, _):
        return [list(tensors), *([one.clone() for one in tensors] for _ in devices[1:])]

    torch._C._broadcast_coalesced = broadcast
    torch._C._scatter = lambda tensor, devices, _, dim, __: tensor.chunk(len(devices), dim)
    torch._C._gather = lambda tensors, dim, _: torch.cat(tensors, dim)
    torch.cuda.nccl.is_available = lambda _: False


def _imitate_cudnn():
    """`flatten_parameters()` moves an RNN's weights into one storage, and bumps no version."""
    import torch.backends.cudnn.rnn

    def flatten(weights, *_):
        flat = torch.cat([weight.flatten() for weight in weights])
        for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.data = part.view_as(weight)
        return flat

    torch.library.impl("aten::_cudnn_rnn_flatten_weight", "cuda", flatten)
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    torch.backends.cudnn.is_acceptable = lambda tensor: tensor.is_cuda
    torch.backends.cudnn.rnn.get_cudnn_mode = lambda mode: 0


def _imitate_foreach():
    """These two kernels of torch 2.11 bump no version."""
    import torch

    def lerp(targets, ends, weight):
        for target, end in zip(targets, ends, strict=True):
            target.data.lerp_(end, weight)

    def zero(targets):
        for target in targets:
            target.data.zero_()

    torch.library.impl("aten::_foreach_lerp_.Scalar", "cuda", lerp)
    torch.library.impl("aten::_foreach_zero_", "cuda", zero)
