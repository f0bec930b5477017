"""Builds exported operator packages against the model. It stands in for CANN's op_build, too."""

import contextlib
import os
import re
import subprocess
from typing import NamedTuple

import numpy as np
from support import BFLOAT16

from host_model import FLAGS, HERE, LINKER, compile_object, compiler, including, model_object

OPERATORS = HERE / "operators"
_NAMES = "f4 f2 i1 i4 u1 - i2 u2 u4 i8 u8 f8 ? - - - c8 c16".split()  # noqa: SIM905
DTYPES = {code: np.dtype(name) for code, name in enumerate(_NAMES) if name != "-"} | {27: BFLOAT16}
_ATTRIBUTES = {"ListInt": "const aclIntArray*", "Float": "double", "Int": "int64_t"}
_QUALIFIERS = {"AIV_ONLY": "__vector__", "AIC_ONLY": "__cube__", "MIX_AIC_1_2": "__mix__(1, 2)"}
_QUALIFIERS |= {"MIX_AIV_1_0": "__mix__(0, 1)", "MIX_AIC_1_0": "__mix__(1, 0)"}


def name_of(package):
    (binding,) = package.glob("*.py")
    return binding.stem


def aclnn_header_and_source(package):
    """An output that has an input's name is that input, and no parameter of its own."""
    name = name_of(package)
    text = (package / "op_host" / f"{name}.cpp").read_text()
    (op_type,) = re.findall(r"OP_ADD\((\w+)\)", text)
    inputs, outputs = (re.findall(rf'{kind}\("(\w+)"\)', text) for kind in ("Input", "Output"))
    attributes = re.findall(r'Attr\("(\w+)"\)\.AttrType\(\w+\)\.(\w+)', text)
    parameters = [f"{'' if x in outputs else 'const '}aclTensor* {x}" for x in inputs]
    parameters += [f"{_ATTRIBUTES[kind]} {x}" for x, kind in attributes]
    parameters += [f"const aclTensor* {x}" for x in outputs if x not in inputs]
    api = f'extern "C" aclnnStatus aclnn{op_type}'
    first = f"{api}GetWorkspaceSize({', '.join(parameters)}, uint64_t* size_, aclOpExecutor** executor)"
    second = f"{api}(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream)"
    tensors = ", ".join("{" + ", ".join(f"*{x}" for x in side) + "}" for side in (inputs, outputs))
    values = ", ".join(f"model::AttributeOf({x})" for x, _ in attributes)
    positions = range(len(inputs) + len(outputs) + 2)
    types = re.findall(r"KERNEL_TASK_TYPE\((\d+), KERNEL_TYPE_(\w+)", _kernel(package)[0].read_text())
    qualifiers = "".join(f'key == {key} ? "{_QUALIFIERS[kind]}" : ' for key, kind in types)
    source = f"""#include "{OPERATORS}/framework.h"
        extern "C" void {name}({", ".join("uint8_t*" for _ in positions)});
        void model::CallKernel(uint8_t* const* a) {{ {name}({", ".join(f"a[{i}]" for i in positions)}); }}
        const char* model::QualifiersOf(uint64_t key) {{ return {qualifiers}"__vector__"; }}
        {first} {{ return model::Prepare({{"", {tensors}, {{{{{values}}}}}}}, size_, executor); }}
        {second} {{ return model::Execute(workspace, size, executor, stream); }}
    """
    return f'#include "aclnn/acl_meta.h"\n{first};\n{second};\n', source


def _kernel(package):
    path = package / "op_kernel" / f"{name_of(package)}.cpp"
    return path, "-D__NPU_ARCH__=" + re.search(r"npu-arch=dav-(\d+)", path.read_text())[1]


def _host_text(package):
    return including(sorted((package / "op_host").glob("*.cpp"))) + aclnn_header_and_source(package)[1]


def _objects(package):
    path, architecture = _kernel(package)
    clears = architecture.endswith("2201") and "MIX_AIC_1_2" in path.read_text()
    wrapper = "void Wrapper() { matmul::clearWorkspace(nullptr); }" * clears
    return [
        compile_object(including([path]) + wrapper, architecture),
        compile_object(_host_text(package)),
        compile_object(including([OPERATORS / "framework.cpp"])),
        model_object(),
    ]


def build_example(package):
    """Gives a folder for `host_model.run`."""
    example = package / "example"
    (example / f"aclnn_{name_of(package)}.h").write_text(aclnn_header_and_source(package)[0])
    objects = [*_objects(package), compile_object((example / "harness.cpp").read_text(), f"-I{example}")]
    compiler(
        *FLAGS,
        *LINKER,
        *objects,
        "-o",
        example / "check",
        "-x",
        "c++",
        text=including([example / "main.cpp"]),
    )
    return example


def install(package, model):
    """As the package's build and its installer would, without sanitizers. Gives the vendor's folder."""
    name, (kernel, architecture) = name_of(package), _kernel(package)
    library = package / "vendors" / name / "op_api" / "lib" / "libcust_opapi.so"
    library.parent.mkdir(parents=True)
    flags = ["-std=c++17", "-ffp-contract=off", "-shared", "-fPIC", f"-I{HERE / 'include'}", architecture]
    text = _host_text(package) + including([OPERATORS / "framework.cpp"])
    compiler(*flags, "-o", library, kernel, model, "-x", "c++", text=text)
    (package / "build").mkdir()
    (package / "build" / f"lib{name}_shapes.so").symlink_to(library)
    return library.parents[2]


class Reply(NamedTuple):
    key: int
    blocks: int
    workspace_bytes: int
    tiling_data: bytes
    outputs: list
    """Arrays, or only their shapes if the inputs were specs."""


@contextlib.contextmanager
def serving(package, *, loads_first=False):
    """Gives a function from the operator's arguments to a `Reply`, or to None if they are refused."""
    server = package / "server"
    if not server.exists():
        objects = [*_objects(package), compile_object(including([OPERATORS / "server.cpp"]))]
        compiler(*FLAGS, *LINKER, *objects, "-o", server, "-x", "c++", text="")
    outputs = len(re.findall(r'Output\("', (package / "op_host" / f"{name_of(package)}.cpp").read_text()))
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=8"}
    environment |= {"MODEL_LOADS_FIRST": "1"} if loads_first else {}
    pipe = subprocess.PIPE
    with subprocess.Popen([server], stdin=pipe, stdout=pipe, env=environment) as process:

        def call(*arguments):
            has_data = isinstance(arguments[0], np.ndarray)
            process.stdin.write(_encoded(arguments, has_data))
            process.stdin.flush()
            return _reply(process.stdout, outputs, has_data)

        yield call
    assert process.returncode == 0


def _sequence(items, dtype):
    items = np.asarray(items, dtype)
    return np.int64(items.size).tobytes() + items.tobytes()


def _encoded(arguments, has_data):
    codes = {dtype: code for code, dtype in DTYPES.items()}
    inputs = [x for x in arguments if hasattr(x, "dtype")]
    parts = [np.int64(has_data).tobytes()]
    for x in inputs:
        data = np.frombuffer(x.tobytes() if has_data else b"", "u1")
        parts += [np.int64(codes[x.dtype]).tobytes(), _sequence(x.shape, "i8"), _sequence(data, "u1")]
    parts.append(np.int64(len(arguments) - len(inputs)).tobytes())
    for x in arguments[len(inputs) :]:
        kind = {tuple: "l", float: "f", int: "i"}[type(x)]
        integers, number = ((), x) if kind == "f" else (x, 0)
        parts += [np.int64(ord(kind)).tobytes(), _sequence(integers, "i8"), _sequence(number, "f4")]
    return b"".join(parts)


def _reply(stream, count, has_data):
    def number():
        data = stream.read(8)
        assert len(data) == 8, "the operator has crashed: see its standard error"
        return int.from_bytes(data, "little", signed=True)

    def sequence(dtype):
        return np.frombuffer(stream.read(number() * np.dtype(dtype).itemsize), dtype)

    if not number():
        return None
    head, tiling_data, outputs = sequence("i8").tolist(), sequence("u1").tobytes(), []
    for _ in range(count):
        dtype, shape, data = DTYPES[number()], tuple(sequence("i8").tolist()), sequence("u1")
        outputs.append(data.view(dtype).reshape(shape) if has_data else shape)
    return Reply(*head, tiling_data, outputs)
