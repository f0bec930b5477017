"""Rules for what slides a window: a convolution is a copy of its windows, and a product.

Channels come last in between, so that a window is a few long runs and one layer's result suits the next.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from tilewright.frontends.numpy import Tracer
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.ops import Op
from tilewright.library.products import product
from tilewright.library.traced import Operand, rounded, xp
from tilewright.torch_backend.rules.context import Context, Maybe, translates_exported

# From this many pixels, a window's row is a long enough run in an image whose channels come first.
_LONG_ROW = 8


def _for_each_axis(rank: int, *settings: Sequence[int]) -> list[Sequence[int]]:
    return [[*setting] * rank if len(setting) == 1 else setting for setting in settings]


def _windows(
    x: Tracer,
    kernel: Sequence[int],
    stride: Sequence[int],
    margins: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    filling: Operand = 0,
) -> Tracer:
    """[batch, *pixels, channels] as [batch, *positions, channels, *kernel]. A negative margin crops."""
    widths = [(max(before, 0), max(after, 0)) for before, after in margins]
    x = xp.pad(x, [(0, 0), *widths, (0, 0)], constant_values=filling)
    x = x[:, *(slice(max(-before, 0), min(after, 0) or None) for before, after in margins)]
    spans = [(extent - 1) * gap + 1 for extent, gap in zip(kernel, dilation, strict=True)]
    axes = tuple(range(1, len(kernel) + 1))
    every = cast(Tracer, np.lib.stride_tricks.sliding_window_view(x, spans, axes))
    return every[:, *(slice(None, None, step) for step in (*stride, 1, *dilation))]


@translates_exported("convolution")
def _convolution(
    c: Context,
    x: Tracer,
    weight: Tracer,
    bias: Maybe,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tracer:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation, extra = _for_each_axis(rank, stride, padding, dilation, output_padding)
    x, weight = xp.moveaxis(rounded(x), 1, -1), weight.reshape(groups, -1, *weight.shape[1:])
    margins = [(width, width) for width in padding]
    if is_transposed:  # the mirrored kernel slides over the pixels, spread out
        x, weight, stride = _spread(x, stride), xp.flip(weight.swapaxes(1, 2), range(3, 3 + rank)), [1] * rank
        reaches = ((n - 1) * gap - width for n, gap, width in zip(kernel, dilation, padding, strict=True))
        margins = [(reach, reach + more) for reach, more in zip(reaches, extra, strict=True)]
    windows = _windows(x, kernel, stride, margins, dilation)
    positions, (_, filters, channels, *_) = windows.shape[: rank + 1], weight.shape
    windows = windows.reshape(*positions, groups, channels, *kernel)
    if channels == 1 and groups > 1:  # too thin for a product
        total = xp.sum(c.wide(windows) * c.wide(weight)[:, :, 0], tuple(range(-rank, 0)))
    else:
        if kernel[-1] < _LONG_ROW:
            windows, weight = (xp.moveaxis(factor, -1 - rank, -1) for factor in (windows, weight))
        rows = windows.reshape(math.prod(positions), groups, channels * math.prod(kernel)).swapaxes(0, 1)
        columns = weight.reshape(groups, filters, -1).mT
        total = product(rows[0], columns[0]) if groups == 1 else product(rows, columns).swapaxes(0, 1)
        total = total.reshape(math.prod(positions), groups * filters)
    if bias is not None:
        total = total + c.wide(bias).reshape(total.shape[-1:] if total.ndim == 2 else (groups, filters))
    return xp.moveaxis(total.astype(c.dtype).reshape(*positions, groups * filters), -1, 1)


def _spread(x: Tracer, stride: Sequence[int]) -> Tracer:
    """With zeros between neighbouring pixels."""
    pixels = ((extent - 1) * step + 1 for extent, step in zip(x.shape[1:-1], stride, strict=True))
    result = xp.zeros_like(x, shape=(x.shape[0], *pixels, x.shape[-1]))
    result[:, *(slice(None, None, step) for step in stride)] = x
    return result


def _max_pool(
    rank: int,
    c: Context,
    x: Tracer,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tracer:
    kernel, stride, padding, dilation = _for_each_axis(rank, kernel, stride or kernel, padding, dilation)
    margins = []
    for extent, size, step, width, gap in zip(
        x.shape[-rank:], kernel, stride, padding, dilation, strict=True
    ):
        overhang = -(extent + 2 * width - (size - 1) * gap - 1) % step if ceil_mode else 0
        starts_inside = overhang and width + overhang < (size - 1) * gap + 1
        margins.append((width, width + overhang if starts_inside else width))
    images = xp.moveaxis(rounded(x).reshape(-1, *x.shape[-rank - 1 :]), 1, -1)
    windows = _windows(images, kernel, stride, margins, dilation, Op.MAX.identity(x.dtype))
    pooled = xp.moveaxis(xp.max(windows, tuple(range(-rank, 0))), -1, 1)
    return pooled.reshape(*x.shape[:-rank], *pooled.shape[-rank:])


def _average_pool(
    rank: int,
    c: Context,
    x: Tracer,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tracer:
    if ceil_mode:
        raise UnsupportedError("an average with ceil_mode")
    kernel, stride, padding = _for_each_axis(rank, kernel, stride or kernel, padding)

    def totals(images: Tracer) -> Tracer:
        windows = _windows(images, kernel, stride, [(width, width) for width in padding], [1] * rank)
        return xp.sum(windows, tuple(range(-rank, 0)))

    images = xp.moveaxis(c.wide(x).reshape(-1, *x.shape[-rank - 1 :]), 1, -1)
    counts = math.prod(kernel) if counts_padding else totals(xp.ones_like(images[:1, ..., :1]))
    pooled = xp.moveaxis(totals(images) / (divisor or counts), -1, 1)
    return pooled.reshape(*x.shape[:-rank], *pooled.shape[-rank:])


for _rank in (2, 3):
    translates_exported(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    translates_exported(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
translates_exported("max_pool1d")(partial(_max_pool, 1))
