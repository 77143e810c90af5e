"""The random programs, where values are compared on the device and the answers are read late."""

from collections import Counter

import test_random_programs as on_the_cpu
from oracle import generator

WITHOUT_NUMPY = {
    ".numpy().copy()": "",
    ".detach().numpy()": ".data",
    "torch.from_numpy(array)": "array.data",
}


def test_gradwatch_agrees_with_pytorch():
    kinds = Counter()
    for seed in generator.seeds(60):
        source = generator.straight(seed) if seed % 2 else generator.loop(seed // 2, 4)
        for old, new in WITHOUT_NUMPY.items():
            source = source.replace(old, new)
        alarms = on_the_cpu.shown_on_failure(on_the_cpu.check, source)
        kinds[alarms[0].kind if alarms else "clean"] += 1
    assert min(kinds[kind] for kind in ("error", "silent", "clean")) >= 3
