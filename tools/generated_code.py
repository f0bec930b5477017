"""Shows what a change does to the generated code: `python tools/generated_code.py BASE [OTHER]`.

It records the templates, the tilings and the LLVM IR or Ascend C of a hundred or so plans at each commit,
and prints the differences. Without OTHER, BASE is compared with the working tree. Only the public
interface is used, so any commit since the first release can be recorded.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw

ROOT = Path(__file__).resolve().parent.parent
TARGETS = ("cpu", "ascend950", "ascend910b")

Case = tuple[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def swish_norm(x: Any, gain: Any, eps: float) -> Any:
    y = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * gain
    return y / (1 + np.exp(-y))


def attention(q: Any, k: Any, v: Any) -> Any:
    return tw.softmax(q @ k.swapaxes(-1, -2) * 0.125) @ v


def rotary(x: Any, cos: Any, sin: Any) -> Any:
    low, high = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-high, low], axis=-1) * sin


def perceptron(x: Any, w1: Any, b1: Any, w2: Any) -> Any:
    return np.tanh(x @ w1 + b1) @ w2 + x


def standardise(x: Any) -> Any:
    return (x - x.mean(axis=0)) / x.std(axis=0), x.max(axis=0), x.min(axis=1)


def cases() -> Iterator[Case]:
    def spec(*shape: int, dtype: str = "float32", strides: tuple[int, ...] | None = None) -> Any:
        return tw.spec(shape, dtype, strides)

    def half(*shape: int) -> Any:
        return spec(*shape, dtype="float16")

    yield "fill", tw.broadcast_to, (spec(1), (300, 70)), {}
    yield "broadcast-rows", tw.broadcast_to, (half(1, 768), (64, 768)), {}
    yield "broadcast-columns", tw.broadcast_to, (spec(4096, 1), (4096, 33)), {}
    yield "broadcast-middle", tw.broadcast_to, (spec(50, 1, 3, dtype="uint8"), (50, 7, 3)), {}
    yield "tile", tw.tile, (spec(5, 7), (3, 4)), {}
    yield "transpose", tw.contiguous, (spec(500, 300, strides=(4, 2000)),), {}
    yield "channels", tw.contiguous, (spec(3, 64, 64, dtype="uint8", strides=(1, 192, 3)),), {}
    yield "reversed", tw.contiguous, (spec(40, 100, strides=(800, -4)),), {}
    yield "overlapping", tw.copy, (spec(30, 40, strides=(8, 4)), spec(30, 40)), {}
    views = (spec(4096), (8, 16), (100, 2), 5, spec(2048), (8, 16), (1, 8), 3)
    yield "view-copy", tw.view_copy, views, {}
    yield "view-copy-out", tw.view_copy, views, {"out": spec(4096)}
    yield "view-copy-metadata", tw.view_copy, views, {"device_metadata": True}
    yield "matmul", tw.matmul, (spec(300, 200), spec(200, 500), spec(500)), {}
    yield "matmul-crossed", tw.matmul, (half(13, 1, 32, 64), half(1, 17, 64, 32)), {}
    yield "matmul-shared", tw.matmul, (half(64, 16, 128), half(128, 96)), {}
    yield "matmul-tiny", tw.matmul, (spec(1000, 4, 4), spec(1000, 4, 4)), {}
    yield "matmul-vector", tw.matmul, (spec(700, 300), spec(300)), {}
    yield "matmul-transposed", tw.matmul, (spec(96, 80, strides=(4, 384)), spec(80, 72, strides=(4, 320))), {}
    yield (
        "matmul-strided",
        tw.matmul,
        (spec(3, 40, 50, strides=(16000, 400, 8)), half(50, 60), spec(40, 1)),
        {},
    )
    yield "matmul-out", tw.matmul, (half(2, 33, 48), half(48, 20)), {"out": half(2, 33, 20)}
    yield "layer-norm", tw.layer_norm, (spec(512, 768), spec(768), spec(768)), {}
    yield "layer-norm-stats", tw.layer_norm, (half(4, 100, 72),), {"return_stats": True}
    yield "layer-norm-long", tw.layer_norm, (spec(3, 200_000),), {}
    yield "rms-norm", tw.rms_norm, (spec(2048, 4096, dtype="bfloat16"), spec(4096, dtype="bfloat16")), {}
    yield "softmax", tw.softmax, (half(1000, 130),), {}
    yield "softmax-columns", tw.softmax, (spec(16, 300, 40),), {"axis": 1}
    yield "log-softmax", tw.log_softmax, (spec(64, 5000),), {}
    yield "erf", tw.erf, (spec(100_000),), {}
    yield "swish-norm", tw.fuse(swish_norm), (spec(512, 768), spec(768), 1e-6), {}
    yield "attention", tw.fuse(attention), (half(2, 4, 128, 64),) * 3, {}
    yield "rotary", tw.fuse(rotary), (spec(8, 100, 64), spec(100, 64), spec(100, 64)), {}
    yield "perceptron", tw.fuse(perceptron), (spec(64, 96), spec(96, 384), spec(384), spec(384, 96)), {}
    yield "standardise", tw.fuse(standardise), (spec(900, 48),), {}
    yield "sum-of-all", tw.fuse(lambda x: np.abs(x).sum()), (spec(1 << 20),), {}
    yield "mask", tw.fuse(lambda x, y: np.where(x > y, x, 0.1 * y)), (spec(300, 1), spec(300, 200)), {}
    yield "integers", tw.fuse(lambda x: (x * 3 + 1).max(axis=1)), (spec(70, 90, dtype="int32"),), {}


def record(folder: Path) -> None:
    for name, op, args, kwargs in cases():
        for target in TARGETS:
            try:
                plan = tw.plan(op, *args, target=target, **kwargs)
                choices = [json.dumps({kernel.template: kernel.tiling}) for kernel in plan.kernels]
                text = "\n".join([*choices, plan.source()])
            except tw.UnsupportedError:
                text = "refused"
            (folder / f"{name}.{target}").write_text(text + "\n")


def record_commit(commit: str | None, folder: Path) -> None:
    """In a process of its own, which imports that commit's source."""
    folder.mkdir()
    with tempfile.TemporaryDirectory() as checkout:
        if commit is not None:
            archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        source = (ROOT if commit is None else Path(checkout)) / "src"
        command = [sys.executable, __file__, "--record", str(folder)]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", nargs="?", default="HEAD")
    parser.add_argument("other", nargs="?")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="only record what is imported")
    arguments = parser.parse_args()
    if arguments.record:
        arguments.record.mkdir(exist_ok=True)
        record(arguments.record)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        record_commit(arguments.base, Path(folder, "before"))
        record_commit(arguments.other, Path(folder, "after"))
        status = subprocess.run(["git", "diff", "--no-index", "before", "after"], cwd=folder).returncode
        if not status:
            print(f"{len(list(Path(folder, 'after').iterdir()))} plans give the same code")
    return status


if __name__ == "__main__":
    sys.exit(main())
