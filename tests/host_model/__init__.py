"""Builds and runs exported projects against our C++ model of Ascend C, under the sanitizers.

The model is in this folder; include/kernel_operator.h introduces it.
"""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from support import assert_close, tool

HERE = Path(__file__).parent
FLAGS = [
    *("-std=c++17", "-Wall", "-Werror", "-Wno-unused-variable", "-ffp-contract=off"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{HERE / 'include'}"),
]
LINKER = ["-fuse-ld=gold"] if shutil.which("ld.gold") else []  # twice as fast, and every test links


def compiler(*arguments, text):
    """Runs g++ with `text` as one more source file."""
    command = [tool("g++"), *arguments, "-"]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@functools.cache
def _objects():
    return tempfile.TemporaryDirectory(prefix="tilewright-host-model-")


def compile_object(text, *flags, header=""):
    """Objects are kept by their text, so a kernel is compiled once however many tilings it is given."""
    path = Path(_objects().name, hashlib.sha256((header + text).encode()).hexdigest() + ".o")
    if not path.exists():
        compiler(*FLAGS, *flags, "-c", "-o", path, "-x", "c++", text=text)
    return path


def compile_kernels(text, *flags, header=""):
    """Only CANN's compiler reads chevrons and qualifiers, so a launch becomes a call that is given those."""

    def launch(match):
        kernel, configuration, without_arguments = match.groups()
        return (
            f"model::Launch<__NPU_ARCH__>({kernel}_is, {kernel}, {configuration}{without_arguments or ', '}"
        )

    architecture = re.search(r"npu-arch=dav-(\d+)", text)[1]
    text = re.sub(r"(.*__global__.*) void (\w+)\(", r'const char \2_is[] = "\1"; \g<0>', text)
    text = re.sub(r"(\w+)<<<(.*?)>>>\((\)?)", launch, text)
    return compile_object(text, f"-D__NPU_ARCH__={architecture}", *flags, header=header)


def kernels_object(project):
    (source,) = project.glob("*.asc")
    return compile_kernels(source.read_text(), f"-I{project}", header=source.with_suffix(".h").read_text())


def including(paths):
    return "".join(f'#include "{path}"\n' for path in paths)


def model_object():
    return compile_object(including(sorted(HERE.glob("*.cpp"))), "-Og")


def build(project):
    objects = [
        kernels_object(project),
        compile_object((project / "harness.cpp").read_text(), f"-I{project}"),
        model_object(),
    ]
    host = including([*project.glob("*_launch.cpp"), project / "main.cpp"])
    compiler(*FLAGS, *LINKER, *objects, "-o", project / "check", "-x", "c++", text=host)


def run(project, *, loads_first=False):
    # The leak checker needs ptrace, which containers often forbid.
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    environment |= {"MODEL_LOADS_FIRST": "1", "MODEL_SLICES": "1"} if loads_first else {}
    command = [project / "check", project / "data"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def passes(project):
    """Builds a project, whose own check must then pass with the pipes drained in either order.

    The second run also has arrays that start off every boundary but that of an element.
    """
    build(project)
    for loads_first in (False, True):
        result = run(project, loads_first=loads_first)
        assert result.returncode == 0, result.stdout + result.stderr
    return project


def output(project, name, dtype):
    return np.fromfile(project / "data" / f"{name}.actual.bin", dtype)


def check_arithmetic(plan, folder, args, *expected):
    """The exported plan gives the float64 results, by its own check and by ours."""
    project = passes(plan.export(folder, args, expected=expected, name="op"))
    for number, (values, layout) in enumerate(zip(expected, plan.to_dict()["outputs"], strict=True)):
        assert_close(output(project, f"output{number}", layout["dtype"]).reshape(values.shape), values)
    return project
