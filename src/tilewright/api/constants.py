"""`tw.constant` and `tw.quantize`."""

import math
from typing import Literal

import numpy as np

from tilewright.frontends.numpy import Tracer
from tilewright.frontends.numpy.trace import contents_of
from tilewright.ir.constants import Constant
from tilewright.ir.dtypes import require_float
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, TraceError
from tilewright.ir.layout import Layout, as_axes
from tilewright.ir.packing import GROUP_UNIT, MAX_GROUP
from tilewright.ir.quantised import BITS, USUAL_GROUPS, Codes, quantise
from tilewright.runtime.arrays import Array, NDArray, is_tensor, layout_of


def constant(array: Array) -> Constant:
    """A snapshot of `array`, which may stand wherever an input array does.

    Products pack it once, and what depends on constants alone is computed once.
    """
    return array if type(array) is Constant else Constant.of(_contents(array))


def quantize(
    array: Array, dtype: Literal["int8", "int4"], axis: int = -1, group: int | None = None
) -> Constant:
    """A constant that keeps only integer codes of `array`, and their scales.

    `group` neighbours along `axis` share a scale: by default 32 for int4, and all of them for int8. Products
    are quickest, and most accurate, if that is the axis that they sum over.
    """
    if not isinstance(dtype, str) or dtype not in BITS:
        raise ArgumentError(f'the codes\' dtype must be "int8" or "int4", not {dtype!r}')
    group = USUAL_GROUPS[BITS[dtype]] if group is None else group
    if group is not None and (
        not isinstance(group, int | np.integer) or group not in range(GROUP_UNIT, MAX_GROUP + 1, GROUP_UNIT)
    ):
        raise ArgumentError(f"group must be a multiple of {GROUP_UNIT} up to {MAX_GROUP}, not {group!r}")
    elements = _contents(array)
    require_float("array", elements.dtype)
    if not isinstance(axis, int | np.integer):
        raise ArgumentTypeError(f"axis must be one integer, not {axis!r}")
    (along,) = as_axes(axis, elements.ndim)
    if not elements.size:
        return Constant.of(elements)
    order = [*(other for other in range(elements.ndim) if other != along), along]
    shape = elements.transpose(order).shape
    channels = elements.transpose(order).reshape(math.prod(shape[:-1]), shape[-1])
    store = Codes(quantise(channels, BITS[dtype], group and int(group)), *channels.shape)
    return Constant(store, Layout.dense(shape, elements.dtype)).transpose(np.argsort(order))


def _contents(array: Array) -> NDArray:
    if type(array) is Tracer:
        raise TraceError("a constant is made outside a fused function, which may then take or capture it")
    elements = contents_of(array.detach() if is_tensor(array) else array)
    layout_of(elements)  # refuses references
    return elements
