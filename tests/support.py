"""What tests of every layer share: the tolerance, samples, outside cases, fenced memory, new processes."""

import ctypes
import json
import mmap
import os
import random
import shutil
import subprocess
import sys
import textwrap
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
EXHAUSTIVE = os.environ.get("TILEWRIGHT_EXHAUSTIVE") == "1"
SEED = int(os.environ.get("TILEWRIGHT_SEED") or 0)

exhaustive_only = pytest.mark.skipif(not EXHAUSTIVE, reason="only with TILEWRIGHT_EXHAUSTIVE=1")


def sample(cases, count):
    """All `cases` in an exhaustive run. Otherwise SEED picks one from each of `count` equal stretches."""
    cases = list(cases)
    if EXHAUSTIVE or len(cases) <= count:
        return cases
    generator = random.Random(SEED)
    bounds = (len(cases) * n // count for n in range(count + 1))
    return [generator.choice(cases[start:stop]) for start, stop in pairwise(bounds)]


def needs_torch(feature, *, since="2.13", before=None):
    """Skip the rest of a test under a PyTorch that lacks the feature. The default is the pinned one."""
    import torch

    if torch.__version__ < since or (before and torch.__version__ >= before):
        pytest.skip(f"only with a PyTorch that {feature}")


def tool(*names):
    """The path of the first of these programs that is installed. Without one the test skips, or fails CI."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


def assert_close(actual, expected):
    """|error| <= t x (|value| + RMS) against a float64 reference, with NaNs and infinities in its places."""
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    values, finite = actual.astype(np.float64), np.isfinite(expected)
    np.testing.assert_array_equal(values[~finite], expected[~finite])
    if finite.any():
        values, expected = values[finite], expected[finite]
        peak = np.abs(expected).max() or 1.0
        rms = peak * np.sqrt(np.mean((expected / peak) ** 2))
        # No result can be nearer than the dtype's smallest step.
        floor = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal)
        excess = np.abs(values - expected) / (
            TOLERANCES[actual.dtype.name] * (np.abs(expected) + rms) + floor
        )
        worst = np.argmax(np.where(np.isnan(excess), np.inf, excess))
        assert excess[worst] <= 1, (
            f"{values[worst]} for {expected[worst]}: {excess[worst]:.3g} x the tolerance"
        )


def random_floats(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def outside_cases(table):
    """The rows of a table of outside cases, or none if TILEWRIGHT_CASES names no folder that holds it."""
    path = Path(os.environ.get("TILEWRIGHT_CASES", os.devnull)) / f"{table}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.is_file() else []


def fenced(array, side="end"):
    """A dense copy of `array` that ends (or starts) at a page which it is fatal to touch."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE if side == "start" else (pages + 1) * mmap.PAGESIZE - array.nbytes
    result = np.ndarray(array.shape, array.dtype, memory, start)
    result[...] = array
    return result


def start_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def output_of(process):
    try:
        stdout, stderr = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return stdout.strip()


def run_python(code, **environment):
    """What `code` prints in a new process, which must succeed."""
    return output_of(start_python(code, **environment))
