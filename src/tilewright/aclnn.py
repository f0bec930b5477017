"""CANN's two-phase calling convention over plans, with the vendor's names, argument order and status codes.

What C returns through pointers is returned in a tuple here. docs/aclnn.md is the reference.
"""

import enum
import numbers
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.api.copies import broadcast_to, view_copy
from tilewright.api.fuse import fuse
from tilewright.api.matmul import matmul
from tilewright.api.norms import layer_norm
from tilewright.api.plan import Plan, plan
from tilewright.compiler.targets import Target
from tilewright.ir.backend import Precision
from tilewright.ir.copy import METADATA_NAMES
from tilewright.ir.dtypes import require_float
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, Error, InternalError, UnsupportedError
from tilewright.ir.layout import as_integers
from tilewright.runtime.arrays import Array, layout_of
from tilewright.runtime.dynamo import hide_from_dynamo

__all__ = [
    "ACLNN_ERR_INNER",
    "ACLNN_ERR_INNER_TILING_ERROR",
    "ACLNN_ERR_PARAM_INVALID",
    "ACLNN_ERR_PARAM_NULLPTR",
    "ACLNN_ERR_RUNTIME_ERROR",
    "ACLNN_SUCCESS",
    "Executor",
    "Prepared",
    "Status",
    "aclGetRecentErrMsg",
    "aclnnBatchMatMul",
    "aclnnBatchMatMulGetWorkspaceSize",
    "aclnnBroadcastTo",
    "aclnnBroadcastToGetWorkspaceSize",
    "aclnnExpand",
    "aclnnExpandGetWorkspaceSize",
    "aclnnLayerNorm",
    "aclnnLayerNormGetWorkspaceSize",
    "aclnnViewCopy",
    "aclnnViewCopyGetWorkspaceSize",
]

_HF32_MATH_TYPES = (1, 3)  # ALLOW_FP32_DOWN_PRECISION and USE_HF32


class Status(enum.IntEnum):
    """`aclnnStatus`."""

    ACLNN_SUCCESS = 0
    ACLNN_ERR_PARAM_NULLPTR = 161001
    ACLNN_ERR_PARAM_INVALID = 161002
    ACLNN_ERR_RUNTIME_ERROR = 361001
    ACLNN_ERR_INNER = 561000
    ACLNN_ERR_INNER_TILING_ERROR = 561002


ACLNN_SUCCESS = Status.ACLNN_SUCCESS
ACLNN_ERR_PARAM_NULLPTR = Status.ACLNN_ERR_PARAM_NULLPTR
ACLNN_ERR_PARAM_INVALID = Status.ACLNN_ERR_PARAM_INVALID
ACLNN_ERR_RUNTIME_ERROR = Status.ACLNN_ERR_RUNTIME_ERROR
ACLNN_ERR_INNER = Status.ACLNN_ERR_INNER
ACLNN_ERR_INNER_TILING_ERROR = Status.ACLNN_ERR_INNER_TILING_ERROR


class Executor:
    """`aclOpExecutor`: a plan with the arrays of one launch."""

    def __init__(self, operator: str, plan: Plan, args: Sequence[Any], out: Any) -> None:
        self.plan = plan
        self._operator = operator
        self._unused = [(args, out)]  # a list, since popping from one is atomic

    def _launch(self, operator: str, workspace: Any, workspace_bytes: int) -> None:
        if operator != self._operator:
            raise ArgumentError(f"this executor is for aclnn{self._operator}, not aclnn{operator}")
        if needed := self.plan.workspace_bytes:
            _require(workspace=workspace)
            given = min(_one_integer("workspaceSize", workspace_bytes), layout_of(workspace).nbytes)
            if given < needed:
                raise ArgumentError(f"the workspace has {given} B, and this call needs {needed} B")
        try:
            args, out = self._unused.pop()
        except IndexError:
            raise ArgumentError(
                f"an executor runs once: call aclnn{operator}GetWorkspaceSize again"
            ) from None
        self.plan(*args, out=out)


class Prepared(NamedTuple):
    """What the first phase returns. Unless it succeeded, the size is 0 and there is no executor."""

    status: Status
    workspaceSize: int
    executor: Executor | None


def aclnnBroadcastToGetWorkspaceSize(
    self: Array, shape: Sequence[int], out: Array, *, target: Target = "cpu"
) -> Prepared:
    """Plan `out[...] = self`, where `out` has `shape`."""
    return _first_phase(lambda: _broadcast("BroadcastTo", self, "shape", shape, out, target))


def aclnnExpandGetWorkspaceSize(
    self: Array, size: Sequence[int], out: Array, *, target: Target = "cpu"
) -> Prepared:
    """Plan `out[...] = self`, where `out` has the shape `size`: CANN's public entry to BroadcastTo."""
    return _first_phase(lambda: _broadcast("Expand", self, "size", size, out, target))


def _broadcast(
    operator: str, self: Array, shape_name: str, shape: Sequence[int], out: Array, target: Target
) -> Executor:
    _require(self=self, **{shape_name: shape}, out=out)
    args = (self, as_integers(shape_name, shape))
    _require_rank(shape_name, len(args[1]), 0, 8)
    return Executor(operator, plan(broadcast_to, *args, out=out, target=target), args, out)


def aclnnViewCopyGetWorkspaceSize(
    dst: Array,
    dstSize: Any,
    dstStride: Any,
    dstStorageOffset: Any,
    src: Array,
    srcSize: Any,
    srcStride: Any,
    srcStorageOffset: Any,
    dstOut: Array,
    *,
    device_metadata: bool = False,
    target: Target = "cpu",
) -> Prepared:
    """Plan `tw.view_copy` into `dstOut`, which may be `dst`."""

    def prepare() -> Executor:
        metadata = [dstSize, dstStride, dstStorageOffset, srcSize, srcStride, srcStorageOffset]
        _require(dst=dst, src=src, dstOut=dstOut, **dict(zip(METADATA_NAMES, metadata, strict=True)))
        _require_rank("dstSize", len(as_integers("dstSize", dstSize)), 1, 8)
        # In place, the plan has no kernel that copies the rest of the storage.
        out = None if dstOut is dst else dstOut
        options = {"out": out, "device_metadata": device_metadata, "target": target}
        planned = plan(view_copy, dst, *metadata[:3], src, *metadata[3:], **options)
        if not device_metadata:
            metadata = list(map(as_integers, METADATA_NAMES, metadata))
        return Executor("ViewCopy", planned, (dst, *metadata[:3], src, *metadata[3:]), out)

    return _first_phase(prepare)


def aclnnBatchMatMulGetWorkspaceSize(
    self: Array, mat2: Array, out: Array, cubeMathType: int, *, target: Target = "cpu"
) -> Prepared:
    """Plan `out[...] = self @ mat2`. With a `cubeMathType` of 1 or 3, a chip multiplies float32 in HF32."""

    def prepare() -> Executor:
        _require(self=self, mat2=mat2, out=out)
        _require_rank("self", layout_of(self).ndim, 2, 6)
        _require_rank("mat2", layout_of(mat2).ndim, 2, 6)
        if _one_integer("cubeMathType", cubeMathType) not in range(4):
            raise ArgumentError(f"cubeMathType must be 0, 1, 2 or 3, not {cubeMathType}")
        precision: Precision | None = "hf32" if cubeMathType in _HF32_MATH_TYPES else None
        planned = plan(matmul, self, mat2, out=out, target=target, precision=precision)
        return Executor("BatchMatMul", planned, (self, mat2), out)

    return _first_phase(prepare)


def aclnnLayerNormGetWorkspaceSize(
    input: Array,
    normalizedShape: Sequence[int],
    weightOptional: Array,
    biasOptional: Array,
    eps: float,
    out: Array,
    meanOutOptional: Array,
    rstdOutOptional: Array,
    *,
    target: Target = "cpu",
) -> Prepared:
    """Plan `tw.layer_norm` over the last axes, which have `normalizedShape`. An optional may be None."""

    def prepare() -> Executor:
        _require(input=input, normalizedShape=normalizedShape, out=out)
        shape, normalized = layout_of(input).shape, as_integers("normalizedShape", normalizedShape)
        _require_rank("input", len(shape), 1, 8)
        if not normalized or shape[-len(normalized) :] != normalized:
            raise ArgumentError(f"normalizedShape {list(normalized)} is not the end of {list(shape)}")
        if not isinstance(eps, numbers.Real):
            raise ArgumentTypeError(f"eps must be a number, not {eps!r}")
        optional = {"meanOutOptional": meanOutOptional, "rstdOutOptional": rstdOutOptional}
        wanted = {name: layout_of(array).dtype for name, array in optional.items() if array is not None}
        for name, dtype in wanted.items():
            require_float(name, dtype)

        def norm(x: Any, weight: Any, bias: Any) -> tuple[Any, ...]:
            axes = range(-len(normalized), 0)
            y, mean, _, rstd = layer_norm(x, weight, bias, axis=axes, eps=eps, return_stats=True)
            if 0 in normalized:  # CANN's mean of no elements is 0, and its rstd NaN
                mean = np.zeros_like(mean)
            statistics = dict(zip(optional, (mean, rstd), strict=True))
            return y, *(statistics[name].astype(dtype) for name, dtype in wanted.items())

        args, outs = (input, weightOptional, biasOptional), (out, *(optional[name] for name in wanted))
        return Executor("LayerNorm", plan(fuse(norm), *args, out=outs, target=target), args, outs)

    return _first_phase(prepare)


def aclnnBroadcastTo(workspace: Any, workspaceSize: int, executor: Executor | None, stream: Any) -> Status:
    """Run what `aclnnBroadcastToGetWorkspaceSize` planned."""
    return _second_phase("BroadcastTo", workspace, workspaceSize, executor)


def aclnnExpand(workspace: Any, workspaceSize: int, executor: Executor | None, stream: Any) -> Status:
    """Run what `aclnnExpandGetWorkspaceSize` planned."""
    return _second_phase("Expand", workspace, workspaceSize, executor)


def aclnnViewCopy(workspace: Any, workspaceSize: int, executor: Executor | None, stream: Any) -> Status:
    """Run what `aclnnViewCopyGetWorkspaceSize` planned."""
    return _second_phase("ViewCopy", workspace, workspaceSize, executor)


def aclnnBatchMatMul(workspace: Any, workspaceSize: int, executor: Executor | None, stream: Any) -> Status:
    """Run what `aclnnBatchMatMulGetWorkspaceSize` planned."""
    return _second_phase("BatchMatMul", workspace, workspaceSize, executor)


def aclnnLayerNorm(workspace: Any, workspaceSize: int, executor: Executor | None, stream: Any) -> Status:
    """Run what `aclnnLayerNormGetWorkspaceSize` planned."""
    return _second_phase("LayerNorm", workspace, workspaceSize, executor)


_recent = threading.local()


def aclGetRecentErrMsg() -> str | None:
    """Why this thread's last failed call failed. Reading the message clears it."""
    message: str | None = vars(_recent).pop("message", None)
    return message


class _NullPointer(ArgumentError):
    """A required argument is None."""


def _first_phase(prepare: Callable[[], Executor]) -> Prepared:
    try:
        executor = prepare()
    except UnsupportedError as error:
        return Prepared(_report(error, ACLNN_ERR_PARAM_INVALID), 0, None)
    except Error as error:
        return Prepared(_report(error, ACLNN_ERR_INNER_TILING_ERROR), 0, None)
    return Prepared(ACLNN_SUCCESS, executor.plan.workspace_bytes, executor)


def _second_phase(operator: str, workspace: Any, workspace_bytes: int, executor: Executor | None) -> Status:
    try:
        _require(executor=executor)
        if not isinstance(executor, Executor):
            raise ArgumentTypeError(f"executor must come from the first phase, and {executor!r} does not")
        executor._launch(operator, workspace, workspace_bytes)
    except Error as error:
        return _report(error, ACLNN_ERR_RUNTIME_ERROR)
    return ACLNN_SUCCESS


def _report(error: Error, otherwise: Status) -> Status:
    _recent.message = str(error)
    if isinstance(error, _NullPointer):
        return ACLNN_ERR_PARAM_NULLPTR
    if isinstance(error, ArgumentError | TypeError):
        return ACLNN_ERR_PARAM_INVALID
    return ACLNN_ERR_INNER if isinstance(error, InternalError) else otherwise


def _require(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None:
            raise _NullPointer(f"{name} is None, and is not optional")


def _require_rank(name: str, rank: int, least: int, most: int) -> None:
    if not least <= rank <= most:
        raise ArgumentError(f"{name} has {rank} axes, and aclnn takes {least} to {most}")


def _one_integer(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    return int(value)


hide_from_dynamo(globals()[name] for name in __all__)
