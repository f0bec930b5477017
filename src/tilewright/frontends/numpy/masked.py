"""`x[mask]`, for a mask that depends on the call.

How many elements it has is not known, so it is kept as all of `x` beside the mask. That is enough to compute
with it element by element, to reduce it, and to assign it through the same mask.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilewright.frontends.numpy.scalars import TracedArray
from tilewright.frontends.numpy.tracer import DTypeLike, Tracer, UntraceableAttribute
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import TraceError

UNKNOWN_COUNT = (
    "a traced mask picks a number of elements that is not known. They can be computed with, summed, "
    "averaged, and assigned through the same mask; for anything else use np.where"
)
_REDUCTIONS = frozenset({"sum", "prod", "mean", "var", "std", "any", "all"})


class Masked(NDArrayOperatorsMixin, TracedArray):
    """The mask covers the leading axes of `whole`."""

    def __init__(self, whole: Tracer, mask: Tracer) -> None:
        self.whole = whole
        self.mask = mask

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property
    def spread_mask(self) -> Tracer:
        return self.mask.reshape(self.mask.shape + (1,) * (self.whole.ndim - self.mask.ndim))

    def beside(self, operand: Any) -> Any:
        """What stands for another operand among all the elements. It must not vary along the picked ones."""
        if type(operand) is Masked:
            if operand.mask.node is not self.mask.node or operand.whole.ndim != self.whole.ndim:
                self._refuse()
            return operand.whole
        if np.ndim(operand) > self.whole.ndim - self.mask.ndim:
            self._refuse()
        return operand

    def astype(self, dtype: DTypeLike) -> "Masked":
        return Masked(self.whole.astype(dtype), self.mask)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Masked":
        out = options.pop("out", None)
        out = out[0] if type(out) is tuple else out
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or not (out is None or out is self):
            self._refuse()
        result = ufunc(*map(self.beside, operands), **options, out=None if out is None else self.whole)
        return Masked(result, self.mask) if out is None else self

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> object:
        return self.apply(function.__name__, *args, **kwargs)

    def apply(self, name: str, /, *args: Any, **kwargs: Any) -> object:
        trace = self.whole.trace
        if name in ("where", "clip"):
            return Masked(trace.apply(name, *map(self.beside, args), **kwargs), self.mask)
        if name not in _REDUCTIONS or len(args) > 1 or kwargs.keys() - {"ddof", "dtype"}:
            self._refuse()
        return trace.call(name, getattr(np, name), self.whole, where=self.spread_mask, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name not in {*_REDUCTIONS, "clip"}:
            raise UntraceableAttribute(UNKNOWN_COUNT)
        return partial(self.apply, name, self)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(UNKNOWN_COUNT)

    __array__ = __len__ = __iter__ = __getitem__ = __setitem__ = __bool__ = __float__ = _refuse
