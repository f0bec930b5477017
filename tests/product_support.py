import numpy as np
from support import assert_close, fenced, random_floats

import tilewright as tw
from tilewright.cpu.host import Caches
from tilewright.ir import stored

SMALL_CACHES = Caches(2 << 10, 64 << 10, 256 << 10)


def floats(*shapes, dtype=np.float32):
    return [fenced(random_floats(shape, dtype, seed)) for seed, shape in enumerate(shapes)]


def widened(arrays):
    arrays = [np.asarray(x) if isinstance(x, tw.Constant) else x for x in arrays]
    return [
        x.astype(np.float64) if isinstance(x, np.ndarray) and x.dtype.kind not in "biu" else x for x in arrays
    ]


def notes(plan):
    return "\n".join(note for kernel in plan.kernels for note in kernel.notes)


def check(function, *arrays, kernels=1, **options):
    """Against NumPy in float64. The program must also survive being stored."""
    plan = tw.plan(tw.fuse(function), *arrays, **options)
    assert len(plan.kernels) == kernels, plan
    program = plan._schedule.program
    assert stored.from_json(stored.to_json(program), program.weights) == program
    results, expected = plan(*arrays), function(*widened(arrays))
    for pair in zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]:
        assert_close(*pair)
    return plan
