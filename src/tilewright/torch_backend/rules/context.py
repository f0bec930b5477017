"""The table of rules, and what a rule is given besides its operator's own arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from tilewright.frontends.numpy import Trace, Tracer
from tilewright.ir.dtypes import DType, working_dtype
from tilewright.library.traced import Operand, xp

Dims = int | Sequence[int] | None
Maybe = Tracer | None
Results = Tracer | Sequence[Tracer]
Rule = TypeVar("Rule", bound=Callable[..., Results])

Rules = dict[torch._ops.OpOverload, Callable[..., Results]]

RULES: Rules = {}
# For exported models alone. `torch.compile` never sees these, or does better to leave them to PyTorch.
EXPORT_RULES: Rules = {}


def translates(*names: str, into: Rules = RULES) -> Callable[[Rule], Rule]:
    """Register a rule for overloads such as "add.Tensor". A bare name stands for the default overload."""

    def register(rule: Rule) -> Rule:
        for name in names:
            packet, _, overload = name.partition(".")
            into[getattr(getattr(torch.ops.aten, packet), overload or "default")] = rule
        return rule

    return register


translates_exported = partial(translates, into=EXPORT_RULES)


class Context(NamedTuple):
    """`dtype` is that of the operator's result, or of its first one."""

    trace: Trace
    dtype: DType

    def wide(self, value: Operand) -> Tracer:
        """A tensor or a number, in the precision in which the result is computed."""
        return self.trace.converted(value, working_dtype(self.dtype))

    def full(self, shape: Sequence[int], value: Operand) -> Tracer:
        """Rounded to the result's dtype, as a stored value would be."""
        return xp.broadcast_to(self.wide(value).astype(self.dtype), shape)

    def result(self, value: Tracer) -> Tracer:
        """`value` as the result. One that was computed in float32 is not yet rounded to 16 bits."""
        is_exact = value.node.dtype == self.dtype
        return Tracer(self.trace, value.node if is_exact else self.trace.node(value, self.dtype), self.dtype)
