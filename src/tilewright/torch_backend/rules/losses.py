"""Rules for losses, and their gradients."""

from tilewright.frontends.numpy import Tracer
from tilewright.library.traced import xp
from tilewright.torch_backend.rules.context import Context, Maybe, Results, translates
from tilewright.torch_backend.rules.indexing import elementwise_indices, gathered

_NONE, _MEAN, _SUM = range(3)  # ATen's numbers for `reduction`


@translates("mse_loss")
def _mse_loss(c: Context, x: Tracer, target: Tracer, reduction: int = _MEAN) -> Tracer:
    squares = (c.wide(x) - c.wide(target)) ** 2
    return squares if reduction == _NONE else squares.mean() if reduction == _MEAN else squares.sum()


def _classes(
    c: Context, x: Tracer, target: Tracer, weight: Maybe, ignored: int
) -> tuple[int, Tracer, Tracer, Tracer]:
    """The axis of classes and, keeping that dim, which targets count, their classes and their weights."""
    axis = min(1, x.ndim - 1)
    target = target.astype("int64").reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    counts = target != ignored
    classes = xp.where(counts, target, 0)
    weights = c.wide(1 if weight is None else gathered(weight.ravel(), {0: classes}))
    return axis, counts, classes, xp.where(counts, weights, 0)


@translates("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(c: Context, x: Tracer, target: Tracer, weight: Maybe, reduction: int, ignored: int) -> Results:
    """The loss, and the total of the weights."""
    axis, counts, classes, weights = _classes(c, x, target, weight, ignored)
    losses = xp.where(counts, -c.wide(gathered(x, elementwise_indices(classes, axis))) * weights, 0)
    total = weights.sum()
    if reduction == _NONE:
        return losses.squeeze(axis), total if x.ndim == 1 else c.full((), 0)
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


@translates("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(
    c: Context,
    grad: Tracer,
    x: Tracer,
    target: Tracer,
    weight: Maybe,
    reduction: int,
    ignored: int,
    total: Tracer,
) -> Tracer:
    axis, counts, classes, weights = _classes(c, x, target, weight, ignored)
    grad = c.wide(grad).reshape(classes.shape if reduction == _NONE else ())
    is_target = c.trace.iota(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis)) == classes
    return xp.where(is_target & counts, -weights * (grad / total if reduction == _MEAN else grad), 0)
