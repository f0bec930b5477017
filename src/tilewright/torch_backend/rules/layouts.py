"""Rules for views, copies, joins and fills. A tensor of rank 0 takes the axes 0 and -1, as in PyTorch."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch

from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import FLOAT64, FLOATS, INT64, working_dtype
from tilewright.ir.errors import UnsupportedError
from tilewright.library.traced import Operand, rounded, xp
from tilewright.torch_backend.rules.context import RULES, Context, Dims, translates

Position = int | Tracer  # a tracer of rank 0 if it comes with each call
Key = tuple[Position | slice, ...]


def _along(x: Tracer, dim: int, index: Position | slice) -> Key:
    return (*[slice(None)] * (dim % x.ndim), index)


def _run(x: Tracer, dim: int, start: Position | None, count: int, step: int = 1) -> Key:
    if isinstance(start, Tracer):
        return _along(x, dim, start + x.trace.iota(count) * step)
    first = 0 if start is None else start if start >= 0 else max(start + x.shape[dim], 0)
    return _along(x, dim, slice(first, first + count * step - (step - 1) * (count > 0), step))


@translates("alias", "detach", "clone", "lift_fresh_copy")
def _same(c: Context, x: Tracer, **_: object) -> Tracer:
    return x


@translates("view", "_unsafe_view")
def _view(c: Context, x: Tracer, size: Sequence[int]) -> Tracer:
    return x.reshape(size)


@translates("view.dtype")
def _bit_cast(c: Context, x: Tracer, dtype: object) -> Tracer:
    return rounded(x).view(c.dtype)


@translates("permute")
def _permute(c: Context, x: Tracer, dims: Sequence[int]) -> Tracer:
    return x.transpose(dims)


@translates("t", "transpose.int")
def _transpose(c: Context, x: Tracer, first: int = 0, second: int = -1) -> Tracer:
    return x.swapaxes(first, second) if x.ndim else x


@translates("expand")
def _expand(c: Context, x: Tracer, size: Sequence[int], **_: object) -> Tracer:
    return xp.broadcast_to(x, [x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))])


@translates("unsqueeze")
def _unsqueeze(c: Context, x: Tracer, dim: int) -> Tracer:
    return xp.expand_dims(x, dim)


@translates("squeeze", "squeeze.dim", "squeeze.dims")
def _squeeze(c: Context, x: Tracer, dim: Dims = None) -> Tracer:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze([axis for axis in dims if x.ndim and x.shape[axis] == 1])


@translates("slice.Tensor")
def _slice(c: Context, x: Tracer, dim: int = 0, *bounds: int | None) -> Tracer:
    return x[_along(x, dim, slice(*bounds, *[None] * (3 - len(bounds))))]


@translates("narrow")
def _narrow(c: Context, x: Tracer, dim: int, start: Position, length: int) -> Tracer:
    return x[_run(x, dim, start, length)]


@translates("select.int")
def _select(c: Context, x: Tracer, dim: int, index: Position) -> Tracer:
    return x[_along(x, dim, index)]


@translates("unbind.int")
def _unbind(c: Context, x: Tracer, dim: int = 0) -> list[Tracer]:
    return [_select(c, x, dim, index) for index in range(x.shape[dim])]


@translates("split.Tensor")
def _split(c: Context, x: Tracer, size: int, dim: int = 0) -> list[Tracer]:
    return list(xp.split(x, range(size, x.shape[dim], max(size, 1)), dim))


@translates("split_with_sizes")
def _split_with_sizes(c: Context, x: Tracer, sizes: Sequence[int], dim: int = 0) -> list[Tracer]:
    return list(xp.split(x, list(itertools.accumulate(sizes[:-1])), dim))


@translates("_to_copy")
def _convert(c: Context, x: Tracer, **_: object) -> Tracer:
    """A 16-bit value is rounded before it becomes an integer, since its last bit can move that by 1."""
    return (x if c.dtype in FLOATS else rounded(x)).astype(c.dtype)


# AOTAutograd adds these itself, where it has made a tensor of a Python float that may vary.
RULES[torch.ops.prims.convert_element_type.default] = lambda c, x, dtype: _convert(c, x)


@translates("copy", "copy_")
def _copy(c: Context, destination: Tracer, source: Operand, non_blocking: bool = False) -> Tracer:
    """For `copy_` too, this is only the new content. Translation has the program store it."""
    return xp.broadcast_to(_convert(c, c.trace.lift(source)), destination.shape)


@translates("flip")
def _flip(c: Context, x: Tracer, dims: Sequence[int]) -> Tracer:
    return xp.flip(x, tuple(dims)) if x.ndim else x


@translates("repeat")
def _repeat(c: Context, x: Tracer, repeats: Sequence[int]) -> Tracer:
    return xp.tile(x, repeats)


@translates("cat")
def _cat(c: Context, tensors: Sequence[Tracer], dim: int = 0) -> Tracer:
    pieces = [x.astype(c.dtype) for x in tensors]
    joined = [x for x in pieces if x.shape != (0,)]  # PyTorch skips these, whatever the others' rank
    return xp.concatenate(joined, dim) if joined else pieces[0]


@translates("stack")
def _stack(c: Context, tensors: Sequence[Tracer], dim: int = 0) -> Tracer:
    return xp.stack([x.astype(c.dtype) for x in tensors], dim)


@translates("constant_pad_nd")
def _constant_pad(c: Context, x: Tracer, widths: Sequence[int], value: float = 0) -> Tracer:
    return _padded(x, widths, constant_values=c.full((), value))


def _padded(x: Tracer, widths: Sequence[int], **how: object) -> Tracer:
    """`widths` are in pairs from the last axis back. A negative one crops, once the others have padded."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + [*zip(widths[::2], widths[1::2], strict=True)][::-1]
    grown = xp.pad(x, [[max(width, 0) for width in pair] for pair in pairs], **how) if pairs else x
    return grown[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]


for _kind, _mode in (("reflection", "reflect"), ("replication", "edge")):
    translates(*(f"{_kind}_pad{rank}d" for rank in (1, 2, 3)))(
        lambda c, x, widths, mode=_mode: _padded(x, widths, mode=mode)
    )


@translates("pixel_shuffle")
def _pixel_shuffle(c: Context, x: Tracer, factor: int) -> Tracer:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(*batch, channels // factor**2, factor, factor, height, width)
    return xp.moveaxis(blocks, (-4, -3), (-3, -1)).reshape(
        *blocks.shape[:-4], height * factor, width * factor
    )


@translates("pixel_unshuffle")
def _pixel_unshuffle(c: Context, x: Tracer, factor: int) -> Tracer:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(*batch, channels, height // factor, factor, width // factor, factor)
    moved = xp.moveaxis(blocks, (-3, -1), (-4, -3))
    return moved.reshape(*batch, channels * factor**2, *moved.shape[-2:])


@translates("roll")
def _roll(c: Context, x: Tracer, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tracer:
    return xp.roll(x, shifts, dims or None) if x.ndim else x


translates("tril")(lambda c, *args: xp.tril(*args))
translates("triu")(lambda c, *args: xp.triu(*args))


@translates("slice_scatter")
def _slice_scatter(
    c: Context,
    x: Tracer,
    patch: Tracer,
    dim: int = 0,
    start: Position | None = None,
    end: object = None,
    step: int = 1,
) -> Tracer:
    return _patched(x, _run(x, dim, start, patch.shape[dim], step), patch)


@translates("select_scatter")
def _select_scatter(c: Context, x: Tracer, patch: Tracer, dim: int, index: Position) -> Tracer:
    return _patched(x, _along(x, dim, index), patch)


def _patched(x: Tracer, key: Key, patch: Tracer) -> Tracer:
    result = x.copy()
    result[key] = patch
    return result


@translates("slice_backward")
def _slice_backward(c: Context, grad: Tracer, size: Sequence[int], *where: int) -> Tracer:
    return _slice_scatter(c, c.full(size, 0), grad, *where)


@translates("select_backward")
def _select_backward(c: Context, grad: Tracer, size: Sequence[int], dim: int, index: int) -> Tracer:
    return _select_scatter(c, c.full(size, 0), grad, dim, index)


def _fills(name: str, *number: int) -> None:
    """Register a function that fills a new tensor, with its `new_` and `_like` forms.

    The value is either `number` or, without one, the operator's last argument.
    """
    translates(name)(lambda c, size, *value, **_: c.full(size, *number, *value))
    translates(f"new_{name}")(lambda c, x, size, *value, **_: c.full(size, *number, *value))
    translates(f"{name}_like")(lambda c, x, *value, **_: c.full(x.shape, *number, *value))


_fills("full")
_fills("zeros", 0)
_fills("ones", 1)
translates("fill.Scalar", "fill.Tensor")(lambda c, x, value: c.full(x.shape, value))
translates("zero")(lambda c, x: c.full(x.shape, 0))


@translates("scalar_tensor")
def _scalar_tensor(c: Context, value: float, **_: object) -> Tracer:
    return c.full((), value)


@translates("arange.start", "arange.start_step")
def arange(c: Context, start: float, end: float, step: float = 1, **_: object) -> Tracer:
    is_whole = not isinstance(start, float) and not isinstance(step, float)
    if c.dtype in FLOATS:
        dtype = working_dtype(c.dtype) if is_whole and (start, step) == (0, 1) else FLOAT64
    elif is_whole and not isinstance(end, float):
        dtype = INT64
    else:
        raise UnsupportedError("how a range of integers rounds its bounds is PyTorch's to define")
    is_exact = is_whole and not isinstance(end, float)
    count = cast(int, -((start - end) // step)) if is_exact else math.ceil((end - start) / step)
    values = c.trace.iota(count, dtype)
    return (values if (start, step) == (0, 1) else start + values * step).astype(c.dtype)


translates("arange")(lambda c, end, **_: arange(c, 0, end))
