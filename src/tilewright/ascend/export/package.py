"""A CANN custom-operator package. Its form is that of asc-devkit's sample `custom_op`."""

from __future__ import annotations

import json
import pprint
from collections.abc import Iterator, Sequence
from string import Template

from tilewright.ascend.chips import Chip
from tilewright.ascend.export import checking
from tilewright.ascend.export.branching import BranchingFiles
from tilewright.ascend.export.catalogue import Catalogue
from tilewright.ascend.export.folders import shipped
from tilewright.ascend.export.job import Array, Job, WorkspacePart
from tilewright.ascend.export.kernels import KernelFiles
from tilewright.ascend.export.matching import MatchingFiles
from tilewright.ascend.export.prototype import CANN_TYPES, USE_HF32, Prototype
from tilewright.ascend.export.text import block, comment, function, render
from tilewright.ascend.export.tiling import HostTiling
from tilewright.ascend.ir.spelling import INDENT, Speller
from tilewright.ir.exports import Interface, SampleCall
from tilewright.ir.sizes import substituted

_CONTEXTS = {"Tile": "Tiling", "InferShape": "InferShape", "InferDataType": "InferDataType"}
_DENSE_TENSOR = """\
// A dense tensor over device memory.
static aclTensor* Dense(void* address, aclDataType type, const std::vector<int64_t>& shape)
{
    std::vector<int64_t> strides(shape.size(), 1);
    for (size_t axis = shape.size(); axis > 1; --axis) {
        strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
    }
    const int64_t* extents = shape.data();
    const size_t rank = shape.size();
    return aclCreateTensor(extents, rank, type, strides.data(), 0, ACL_FORMAT_ND, extents, rank, address);
}
"""


def files(catalogue: Catalogue, interface: Interface, sample: SampleCall) -> dict[str, str | bytes]:
    job, prototype = catalogue.job, Prototype(catalogue, interface)
    tiling = HostTiling(catalogue, KernelFiles(job), is_operator=True)
    matching, branching = (
        MatchingFiles(catalogue, prototype, tiling),
        BranchingFiles(catalogue, prototype, tiling),
    )
    name = prototype.name
    helpers = ["#include <vector>", "", *_DENSE_TENSOR.splitlines(), ""]
    example = checking.files(job, sample, f"aclnn_{name}.h", _calling(job, prototype, sample), helpers)
    blanks = {"name": name, "op_type": prototype.op_type, "unit": _compute_unit(job.chip)}
    return {
        **{
            f"{folder}CMakeLists.txt": Template(shipped(f"{part}.cmake")).safe_substitute(blanks)
            for part, folder in {
                "package": "",
                "host": "op_host/",
                "kernel": "op_kernel/",
                "example": "example/",
            }.items()
        },
        f"op_host/{name}.cpp": _definition(prototype, matching, job.chip),
        f"op_host/{matching.header_name}": matching.header(),
        f"op_host/{matching.source_name}": matching.source(),
        **{f"op_host/{header}": shipped(header) for header in ("call.h", "contexts.h")},
        f"op_kernel/{name}.cpp": branching.source(matching.data_header_name),
        f"op_kernel/{matching.data_header_name}": branching.data_header(),
        **{f"example/{path}": contents for path, contents in example.items()},
        f"{name}.py": _binding(prototype),
    }


def _compute_unit(chip: Chip) -> str:
    """CANN builds for a family of parts, and tells those of one architecture apart by name."""
    if chip.architecture == 3510:
        return "ascend950"
    return "ascend910_93" if chip.name.lower().startswith("ascend910_93") else "ascend910b"


def _definition(prototype: Prototype, matching: MatchingFiles, chip: Chip) -> str:
    op_type = prototype.op_type
    lines = [
        *comment(f"The definition of {op_type}, of which CANN makes aclnn{op_type}."),
        '#include "contexts.h"',
        f'#include "{matching.header_name}"',
        "",
        "namespace ops {",
        "",
    ]
    for step, context in _CONTEXTS.items():
        signature = f"static ge::graphStatus {op_type}{step}(gert::{context}Context* context)"
        lines += function(signature, [f"return tilewright::{step}({matching.operator}, context);"])
    body = [
        *_parameters(prototype),
        f"SetInferShape({op_type}InferShape).SetInferDataType({op_type}InferDataType);",
        f'AICore().SetTiling({op_type}Tile).AddConfig("{_compute_unit(chip)}");',
    ]
    constructor = function(f"explicit {op_type}(const char* name) : OpDef(name)", body)[:-1]
    lines += [f"class {op_type} : public OpDef {{", "public:", *(INDENT + line for line in constructor), "};"]
    return render([*lines, "", f"OP_ADD({op_type});", "", "}  // namespace ops"])


def _parameters(prototype: Prototype) -> Iterator[str]:
    """Column i of all the lists of dtypes is one signature."""
    yield f"const std::vector<ge::Format> dense({len(prototype.rows)}, ge::FORMAT_ND);"
    sides: dict[str, Sequence[Array | WorkspacePart]] = {
        "Input": prototype.inputs,
        "Output": prototype.outputs,
    }
    for side, (kind, tensors) in enumerate(sides.items()):
        for position, tensor in enumerate(tensors):
            types = ", ".join(f"ge::DT_{CANN_TYPES[row[side][position]].suffix}" for row in prototype.rows)
            last = ".InitValue(0)" * (tensor in prototype.statuses) + ".AutoContiguous()" * (kind == "Input")
            yield f'{kind}("{prototype.parameters[tensor.name]}").ParamType(REQUIRED).Format(dense){last}'
            yield f"{INDENT}.DataType({{{types}}});"
    if prototype.interface.takes_shape:
        yield 'Attr("shape").AttrType(REQUIRED).ListInt();'
    for name, value in prototype.attributes.items():
        yield f'Attr("{name}").AttrType(OPTIONAL).Float({Speller()(value)});'
    if prototype.interface.takes_math_type:
        yield f'Attr("cube_math_type").AttrType(OPTIONAL).Int({prototype.default_math_type});'


def _calling(job: Job, prototype: Prototype, sample: SampleCall) -> Iterator[str]:
    """The two phases of the aclnn call."""
    layouts = {array.name: substituted(array.layout, sample.sizes) for array in job.arrays}
    tensors = {name: (x.dtype.name, x.shape) for name, x in layouts.items()}
    for status in prototype.statuses:
        yield f'void* {status.name} = harness::Allocate("{status.name}", {status.size_bytes});'
        tensors[status.name] = f"int{8 * status.size_bytes}", (1,)
    yield ""
    for name, (dtype, shape) in tensors.items():
        extents = ", ".join(map(str, shape))
        yield f"aclTensor* {name}_tensor = Dense({name}, ACL_{CANN_TYPES[dtype].suffix}, {{{extents}}});"
    attributes = [f"/*{name}=*/{Speller()(value)}" for name, value in prototype.attributes.items()]
    if prototype.interface.takes_shape:
        extents = ", ".join(map(str, layouts[prototype.results[0].name].shape))
        yield f"const std::vector<int64_t> extents = {{{extents}}};"
        yield "aclIntArray* shape = aclCreateIntArray(extents.data(), extents.size());"
        attributes.insert(0, "shape")
    if prototype.interface.takes_math_type:
        attributes.append(f"/*cube_math_type=*/{USE_HF32 if job.has_hf32 else 0}")
    inputs, outputs = (
        [f"{x.name}_tensor" for x in side]
        for side in (prototype.inputs, prototype.outputs[len(prototype.written) :])
    )
    arguments, api = (
        [*inputs, *attributes, *outputs, "&workspace_bytes", "&executor"],
        f"aclnn{prototype.op_type}",
    )
    yield from ("uint64_t workspace_bytes = 0;", "aclOpExecutor* executor = nullptr;")
    yield f'harness::Check("tiling", {api}GetWorkspaceSize({", ".join(arguments)}));'
    yield 'void* workspace = harness::Allocate("workspace", workspace_bytes);'
    yield f'harness::Check("launch", {api}(workspace, workspace_bytes, executor, harness::Stream()));'
    yield "harness::Synchronize();"
    for status in prototype.statuses:
        for code, text in status.faults.items():
            yield from block(
                f'if (harness::Status("{status.name}") == {code})',
                ["harness::ReportFault(", f"{INDENT}{json.dumps(text)});"],
            )
    yield from (f"aclDestroyTensor({name}_tensor);" for name in tensors)
    yield from ["aclDestroyIntArray(shape);"] * prototype.interface.takes_shape


def _binding(prototype: Prototype) -> str:
    interface, names = prototype.interface, prototype.parameters
    attributes: dict[str, object] = {"shape": None} if interface.takes_shape else {}
    attributes |= prototype.attributes
    attributes |= {"cube_math_type": prototype.default_math_type} if interface.takes_math_type else {}
    parameters = [
        f"Tensor{f'(a{position}!)' * x.is_result} {names[x.name]}"
        for position, x in enumerate(prototype.inputs)
    ]
    parameters += (
        "int[] shape" if value is None else f"{type(value).__name__} {name}={value}"
        for name, value in attributes.items()
    )
    results = ", ".join(["Tensor"] * len(prototype.results))
    results = results if len(prototype.results) == 1 else f"({results})"
    constants = {
        "schema": f"({', '.join(parameters)}) -> {results}",
        "inputs": [names[x.name] for x in prototype.inputs],
        "outputs": [names[x.name] for x in prototype.outputs],
        "attributes": attributes,
        "faults": {names[x.name]: dict(x.faults) for x in prototype.statuses},
        "codes": {name: cann.code for name, cann in CANN_TYPES.items()},
    }
    blanks = {
        name: pprint.pformat(value, width=100, compact=True, sort_dicts=False)
        for name, value in constants.items()
    }
    return Template(shipped("binding.py.txt")).substitute(
        blanks, name=prototype.name, op_type=prototype.op_type
    )
