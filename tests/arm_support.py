"""Running a kernel that was planned for Arm under QEMU, as a program of its own with one thread."""

import subprocess
from collections.abc import Sequence

import numpy as np
from support import tool

from tilewright.cpu.jit import llvm
from tilewright.cpu.kernels.frame import ENTRY_POINT
from tilewright.cpu.kernels.kernel import Helper

_WRITE, _EXIT = 64, 93


def emulate(kernel, arrays, folder):
    """What it leaves in the first of `arrays`, which are dense, and are its step's buffers."""
    data, objects = [], []

    def run(program, *arguments):
        return subprocess.run(
            [tool(program), *arguments], cwd=folder, check=True, stdout=subprocess.PIPE
        ).stdout

    def define(directive):
        data.append(f".balign 4096\ndata{len(data)}: {directive}")
        return f"data{len(data) - 1}"

    def table(words):
        return define(f".quad {', '.join(map(str, [*words, 0]))}")

    def word(param):
        if isinstance(param, Helper):
            return table(bind(param))
        return table(param) if isinstance(param, Sequence) else param

    def bind(call):
        module, names = kernel._build(call.routine)
        objects.append(name := f"routine{len(objects)}")
        (folder / name).write_bytes(llvm.object_file(module))
        run("aarch64-linux-gnu-objcopy", "--redefine-sym", f"{ENTRY_POINT}={name}", name)
        return [name, *(word(call.params[x]) for x in names)]

    def set_arguments(*words):
        return [f"ldr x{register}, ={x}" for register, x in enumerate(words)]

    for number, array in enumerate(arrays):
        array.tofile(folder / f"array{number}")
    buffers = [define(f'.incbin "array{number}"') for number in range(len(arrays))]
    operands = table(f"{x} + {offset}" for x, offset in zip(buffers, kernel.offsets_bytes, strict=True))
    scratch, shared = (define(f".skip {size + 1}") for size in (kernel.scratch_bytes, kernel.shared_bytes))
    code = [".global _start", "_start:"]
    for stage in kernel.stages:
        function, *params = bind(stage)
        code += *set_arguments(table(params), operands, 0, stage.items, scratch, shared, 0), f"bl {function}"
    for call, *arguments in ((_WRITE, 1, buffers[0], arrays[0].nbytes), (_EXIT, 0)):
        code += *set_arguments(*arguments), f"mov x8, {call}", "svc 0"
    (folder / "main.s").write_text("\n".join([*code, ".data", *data, ""]))
    run("aarch64-linux-gnu-as", "main.s", "-o", "main.o")
    run("aarch64-linux-gnu-ld", "-z", "noexecstack", "main.o", *objects, "-o", "main")
    return np.frombuffer(run("qemu-aarch64", "-cpu", "max", "main"), arrays[0].dtype).reshape(arrays[0].shape)
