"""Rules for common operators that PyTorch could spell in others, so that it need not be asked to."""

from collections.abc import Sequence
from typing import cast

import torch

from tilewright.frontends.numpy import Tracer
from tilewright.ir.errors import UnsupportedError
from tilewright.torch_backend.rules.context import RULES, Context, Maybe, Results, translates_exported

aten = torch.ops.aten

translates_exported("reshape")(lambda c, x, shape: x.reshape(shape))
translates_exported("contiguous")(lambda c, x, **_: x)
translates_exported("__and__.Tensor")(lambda *args: RULES[aten.bitwise_and.Tensor](*args))


@translates_exported("to.dtype", "to.device", "to.dtype_layout")
def _to(c: Context, x: Tracer, *_: object, **__: object) -> Results:
    return x if x.dtype == c.dtype else RULES[aten._to_copy.default](c, x)


@translates_exported("dropout")
def dropout(c: Context, x: Tracer, p: float, train: bool) -> Tracer:
    if p and train:
        raise UnsupportedError("dropout is for training: call model.eval() before exporting")
    return x


@translates_exported("layer_norm")
def _layer_norm(
    c: Context,
    x: Tracer,
    shape: Sequence[int],
    weight: Maybe = None,
    bias: Maybe = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tracer:
    return cast(Sequence[Tracer], RULES[aten.native_layer_norm.default](c, x, shape, weight, bias, eps))[0]
