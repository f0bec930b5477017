"""`tw.matmul`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.api.dispatch import Operator
from tilewright.compiler.request import Request, lower_safely
from tilewright.compiler.targets import Target
from tilewright.ir.dtypes import INT32, UINT8, DType, promote, require_float
from tilewright.ir.layout import Layout
from tilewright.ir.matmul import Matmul, product_shape
from tilewright.ir.program import Program
from tilewright.runtime.arrays import Array

_BYTES = np.dtype(np.int8), UINT8


def matmul(a: Array, b: Array, bias: Array = None, *, out: Array = None, target: Target = "cpu") -> Array:
    """`a @ b + bias` by numpy.matmul's shape rules. `bias` broadcasts to the product's shape.

    The operands are floats, or else int8 or uint8, which give int32.
    """
    return _MATMUL((a, b) if bias is None else (a, b, bias), (), (), out, target)


def _result_dtype(*dtypes: DType) -> DType:
    """Bytes multiply exactly into int32."""
    if all(dtype in _BYTES for dtype in dtypes[:2]) and all(x in (*_BYTES, INT32) for x in dtypes[2:]):
        return INT32
    for name, dtype in zip(("a", "b", "bias"), dtypes, strict=False):
        require_float(name, dtype)
    return promote(*dtypes)


def _lower(request: Request) -> Program:
    dtype, (a, b, *bias) = _result_dtype(*(x.dtype for x in request.inputs)), request.inputs
    result = Layout.dense(product_shape(a.shape, b.shape), dtype)
    if bias:
        bias[0].broadcast_to(result.shape, "bias")
    draft = request.start_program(result)
    if result.size:
        draft.steps.append(Matmul.between(*map(draft.whole, (*draft.results, *range(len(request.inputs))))))
    return draft.finish()


def _formula(arrays: Sequence[Any], statics: Any, scalars: Any) -> Any:
    a, b, *bias = arrays
    product = a.astype(INT32) @ b.astype(INT32) if a.dtype in _BYTES and b.dtype in _BYTES else a @ b
    return product + np.broadcast_to(bias[0], product.shape) if bias else product


_MATMUL = Operator("matmul", partial(lower_safely, _lower), _formula)
