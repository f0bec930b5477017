"""A model in one safetensors file: its programs as JSON in the metadata, beside its weights and state.

docs/serving.md has the format.
"""

import json
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError

from tilewright.api.models import Model, SizesRefused, Slot, Tree, filled, is_blank
from tilewright.compiler.pipeline import Lowered
from tilewright.compiler.request import Request
from tilewright.cpu.runtime.native import thread_count
from tilewright.ir import stored
from tilewright.ir.backend import Options, Precision, as_precision, frozen
from tilewright.ir.errors import ArgumentError, UnsupportedError
from tilewright.ir.layout import Layout
from tilewright.ir.program import Program, Role, Scalar
from tilewright.ir.sizes import Dim, Pattern, Region, Size, dims_of, same, sample, substituted
from tilewright.ir.stored import Json
from tilewright.runtime.arrays import ALIGNMENT_BYTES, NDArray, address_of, layout_of
from tilewright.runtime.executable import Convention
from tilewright.runtime.files import checksum, map_safetensors, write_aligned_safetensors

VERSION = 1

_KEY, _CHECKSUM_KEY = "tilewright", "tilewright.crc32"


class Variant(NamedTuple):
    """What a model does at the sizes of a region."""

    program: Program
    region: Region
    results: Tree
    scalars: Sequence[Scalar]


class Saved(NamedTuple):
    name: str
    target: str
    options: Options
    parameters: Mapping[str, Tree]
    arguments: Sequence[Layout]  # of the parameters' slots
    state: Mapping[str, NDArray]
    example: Mapping[Dim, int]


class _Loaded(Model):
    path: Path
    # As on a fused function, these are the defaults of `tw.plan`.
    target: str
    disable: frozenset[str]
    precision: Precision | None

    def __reduce__(self) -> tuple[Callable[[Path], Model], tuple[Path]]:
        """It travels as the name of its file, and arrives with the state that was saved."""
        return _model_in, (self.path,)


def _model_in(path: Path) -> Model:
    return read(path)[1]


def write(path: Path, saved: Saved, variants: Sequence[Variant]) -> None:
    tensors = _Tensors()
    description = {
        "version": VERSION,
        "name": saved.name,
        "target": saved.target,
        "disable": sorted(saved.options.disable),
        "template": saved.options.template,
        "precision": saved.options.precision,
        "tiling": dict(saved.options.tiling),
        "parameters": {name: _encode_tree(tree) for name, tree in saved.parameters.items()},
        "arguments": [stored.encode(layout, Layout) for layout in saved.arguments],
        "written": sorted(
            {x for y in variants for x in y.program.with_role(Role.STATE) if x < len(saved.arguments)}
        ),
        "example": {dim.name: size for dim, size in saved.example.items()},
        "state": {name: tensors.add(array, may_leave_out=True) for name, array in saved.state.items()},
        "variants": [
            {
                "region": stored.encode(region, Region),
                "results": _encode_tree(results),
                "scalars": stored.encode(tuple(scalars), tuple[Scalar, ...]),
                "weights": [[buffer, tensors.add(array)] for buffer, array in program.arrays.items()],
                "program": stored.to_json(program),
            }
            for program, region, results, scalars in variants
        ],
        "checksums": {name: checksum(array) for name, array in tensors.by_name.items()},
    }
    text = json.dumps(description, separators=(",", ":"), allow_nan=False)
    write_aligned_safetensors(
        path, tensors.by_name, {_KEY: text, _CHECKSUM_KEY: str(zlib.crc32(text.encode()))}
    )


def read(path: Path) -> tuple[Saved, Model]:
    """A program is decoded and verified when a call first needs it."""
    try:
        _, tensors, metadata = map_safetensors(path)
    except SafetensorError as error:
        raise ArgumentError(
            f"{path} is truncated or damaged, or is not a safetensors file: {error}"
        ) from None
    if _KEY not in metadata:
        raise ArgumentError(f"{path} holds tensors, but no plan: it was not written by plan.save")
    with stored.as_damage(str(path)):
        description = json.loads(text := metadata[_KEY])
        is_later = description["version"] > VERSION
    if is_later:
        raise UnsupportedError(
            f"{path} has format version {description['version']}, and this Tilewright reads up to {VERSION}: "
            "upgrade it"
        )
    with stored.as_damage(str(path)):
        if metadata[_CHECKSUM_KEY] != str(zlib.crc32(text.encode())):
            raise ValueError("its description does not match its checksum")
        _verify_checksums(tensors, description["checksums"])
        arguments = [stored.decode(layout, Layout) for layout in description["arguments"]]
        dims = {dim.name: dim for dim in dims_of(arguments)}
        saved = Saved(
            str(description["name"]),
            str(description["target"]),
            Options(
                description["template"],
                frozenset(description["disable"]),
                as_precision(description["precision"]),
                tuple((x, frozen(value)) for x, value in description["tiling"].items()),
            ),
            {name: _decode_tree(tree) for name, tree in description["parameters"].items()},
            arguments,
            {name: _array(entry, tensors) for name, entry in description["state"].items()},
            {dims[name]: operator.index(size) for name, size in description.get("example", {}).items()},
        )
        hash(saved.options)  # they will be a key
        front_end = partial(_lowered, path, description["variants"], tensors, tuple(saved.arguments))
        written = frozenset(range(len(arguments))).intersection(description.get("written", ()))
        model = _Loaded(
            saved.name, front_end, saved.parameters, arguments, saved.state, written, saved.example
        )
        model.path, model.target = path.resolve(), saved.target
        model.disable, model.precision = saved.options.disable, saved.options.precision
        if model.inputs(model.arguments(saved.arguments), {}) != saved.arguments:
            raise ValueError("its parameters and its arguments differ")
    return saved, model


def _verify_checksums(tensors: Mapping[str, NDArray], expected: Mapping[str, int]) -> None:
    """This is where the weights' pages are mapped, which for a large model is much of its start."""
    with ThreadPoolExecutor(thread_count()) as pool:
        for name, found in zip(expected, pool.map(checksum, [tensors[x] for x in expected]), strict=True):
            if found != expected[name]:
                raise ValueError(f"its tensor {name} does not match its checksum")


def _lowered(
    path: Path,
    variants: Json,
    tensors: Mapping[str, NDArray],
    arguments: tuple[Layout, ...],
    request: Request,
) -> Lowered:
    """The front end of a loaded model. Whatever the file says, the result keeps within the call's arrays."""
    argument_count = len(arguments)
    if request.outs or request.aliases:
        raise UnsupportedError(
            "a loaded plan takes no out=, and what it writes may not overlap another argument"
        )
    with stored.as_damage(str(path)):
        sizes = (pattern := Pattern(arguments)).read(given := request.inputs[:argument_count]) or ()
        expected = substituted(arguments, dict(zip(pattern.dims, sizes, strict=False)))
    if not all(x.dtype == y.dtype and x.same_places(y) for x, y in zip(given, expected, strict=True)):
        planned, found = (", ".join(map(str, layouts)) for layouts in (arguments, sample(given)))
        raise ArgumentError(f"{path} takes {planned}, not {found}")
    with stored.as_damage(str(path)):
        variant = next((x for x in variants if stored.decode(x["region"], Region).holds(sizes)), None)
    if variant is None:
        shapes = ", ".join(map(str, sample(given)))
        ranges = ", ".join(f"{dim} from {dim.min} to {dim.max}" for dim in pattern.dims)
        raise SizesRefused(f"{path} holds no program for {shapes}. It was planned for {ranges}.")
    with stored.as_damage(str(path)):
        weights = {buffer: _array(entry, tensors) for buffer, entry in variant["weights"]}
        # The program for a size of 0 or 1 has that number in the dimension's place already.
        known = {
            dim: size
            for dim, size in zip(pattern.dims, sizes, strict=True)
            if not any(same(size, x) for x in (Size.of(dim), 0, 1))
        }
        program = stored.from_json(variant["program"], weights, known)
        scalars = stored.decode(variant["scalars"], tuple[Scalar, ...])
        _verify_convention(program, request, scalars)
        filled(results := _decode_tree(variant["results"]), program.results)
    state = range(argument_count, len(request.inputs))
    return Lowered(program, Convention(lambda _: scalars, partial(filled, results), state))


def _verify_convention(program: Program, request: Request, scalars: Sequence[Scalar]) -> None:
    given = [program.buffers[buffer].layout for buffer in program.with_role(Role.INPUT, Role.STATE)]
    for mine, theirs in zip(given, request.inputs, strict=True):
        if mine.dtype != theirs.dtype or mine.shape != theirs.shape or mine.byte_range != theirs.byte_range:
            raise ValueError(f"its program takes {mine} for {theirs}")
    if not all(program.buffers[buffer].layout.is_dense for buffer in program.with_role(Role.RESULT)):
        raise ValueError("a result has gaps")
    if not all(type(x) in (int, float) for x in scalars) or any(
        not 0 <= x < len(scalars) for step in program.steps for x in step.scalars
    ):
        raise ValueError("a step lacks a scalar")


class _Tensors:
    """Arrays as dense tensors in their own order of memory. Those that are one array are stored once."""

    def __init__(self) -> None:
        self.by_name: dict[str, NDArray] = {}
        self._entries: dict[tuple[int, Layout], Json] = {}

    def add(self, array: NDArray, *, may_leave_out: bool = False) -> Json:
        layout = layout_of(array)
        entry = {"layout": stored.encode(layout, Layout)}
        if may_leave_out and is_blank(array):
            return entry
        if (key := (address_of(array), layout)) not in self._entries:
            self.by_name[name := f"t{len(self.by_name)}"] = _memory_of(array, layout)
            self._entries[key] = entry | {"tensor": name}
        return self._entries[key]


def _memory_of(array: NDArray, layout: Layout) -> NDArray:
    """The bytes from its lowest to its highest. Gaps hold zeros, and not whatever else the user had there."""
    slowest_first = array.transpose(np.argsort(layout.strides, kind="stable")[::-1])
    if array.flags.c_contiguous or slowest_first.flags.c_contiguous:
        return array if array.flags.c_contiguous else slowest_first
    start, stop = layout.byte_range
    memory = np.zeros(stop - start, np.uint8)
    _laid_out(layout, memory)[...] = array
    return memory


def _laid_out(layout: Layout, memory: NDArray) -> NDArray:
    """NumPy refuses a layout that leaves the memory."""
    return np.ndarray(layout.shape, layout.dtype, memory, -layout.byte_range[0], layout.strides)


def _array(entry: Json, tensors: Mapping[str, NDArray]) -> NDArray:
    layout = stored.decode(entry["layout"], Layout)
    start, stop = layout.byte_range
    memory = tensors[entry["tensor"]] if "tensor" in entry else _zeros(stop - start)
    if memory.size != stop - start:
        raise ValueError(f"a tensor of {memory.size} B stands for {layout}")
    return _laid_out(layout, memory)


def _zeros(size_bytes: int) -> NDArray:
    """They start on a cache line, and a large array's pages take no memory until they are written."""
    block = np.zeros(size_bytes + ALIGNMENT_BYTES, np.uint8)
    return block[-address_of(block) % ALIGNMENT_BYTES :][:size_bytes]


def _encode_tree(tree: Tree) -> Json:
    if isinstance(tree, Slot):
        return {"count" if tree.is_count else "slot": tree.position}
    if isinstance(tree, dict):
        return {"dict": [[_encode_tree(key), _encode_tree(item)] for key, item in tree.items()]}
    if isinstance(tree, tuple | list):
        return {"list" if isinstance(tree, list) else "tuple": list(map(_encode_tree, tree))}
    if isinstance(tree, np.generic):
        tree = tree.item()
    if isinstance(tree, float):
        return {"float": repr(tree)}
    if not isinstance(tree, int | str | Size | None):
        raise UnsupportedError(
            "a saved plan takes and returns arrays, numbers and strings, in tuples, lists and dicts. "
            f"This one has a {type(tree).__name__} there: reach it through self or a closure."
        )
    return str(tree) if isinstance(tree, Size) else tree


def _decode_tree(data: Json) -> Tree:
    match data:
        case {"slot": int(position)}:
            return Slot(position)
        case {"count": int(position)}:
            return Slot(position, is_count=True)
        case {"dict": items}:
            return {_decode_tree(key): _decode_tree(item) for key, item in items}
        case {"list": items}:
            return list(map(_decode_tree, items))
        case {"tuple": items}:
            return tuple(map(_decode_tree, items))
        case {"float": text}:
            return float(text)
    return data
