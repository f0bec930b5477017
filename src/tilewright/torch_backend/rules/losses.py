"""Rules for losses, and their gradients."""

from tilewright.frontends.numpy import Tracer
from tilewright.torch_backend.rules.context import Context, translates

_NONE, _MEAN, _SUM = range(3)  # ATen's numbers for `reduction`


@translates("mse_loss")
def _mse_loss(c: Context, x: Tracer, target: Tracer, reduction: int = _MEAN) -> Tracer:
    squares = (c.wide(x) - c.wide(target)) ** 2
    return squares if reduction == _NONE else squares.mean() if reduction == _MEAN else squares.sum()
