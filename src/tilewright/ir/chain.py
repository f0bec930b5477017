"""Chain: a product, a map-reduce along its rows, and a product of that. Attention is one."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from tilewright.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType
from tilewright.ir.mapreduce import Level, ancestry, sweeps_before
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op
from tilewright.ir.products import OUT, Map, Products
from tilewright.ir.view import View


@dataclass(frozen=True)
class Chain(Products):
    """out = middle(queries @ keys) @ values, for non-empty [m, k], [k, n] and [n, d] factors.

    The names are attention's, but `middle` is any body that reduces along n, or not at all. Its first result
    is the second product's factor. Any others are ROW values, and go to the views after `out`, which like all
    of its views are [m, n]. The three factors follow those. Neither [m, n] matrix need ever be in memory.
    """

    middle: Map

    @property
    def write_count(self) -> int:
        return len(self.middle.results)

    @property
    def factors(self) -> range:
        return range(self.write_count, self.write_count + 3)

    def own_axes(self) -> dict[int, str]:
        names = dict.fromkeys([*range(self.write_count), *self.middle.slots], "mn")
        return names | {OUT: "md"} | dict(zip(self.factors, ("mk", "kn", "nd"), strict=True))

    @property
    def queries(self) -> View:
        return self.views[self.factors[0]]

    @property
    def keys(self) -> View:
        return self.views[self.factors[1]]

    @property
    def values(self) -> View:
        return self.views[self.factors[2]]

    @property
    def k(self) -> int:
        return self.keys.shape[-2]

    @property
    def n(self) -> int:
        return self.keys.shape[-1]

    @property
    def d(self) -> int:
        return self.out.shape[-1]

    @cached_property
    def sums_dtype(self) -> DType:
        """Of both products."""
        dtypes = [
            self.middle.input_dtype,
            self.middle.result_dtype,
            *map(self.inner_dtype, (OUT, *self.factors)),
        ]
        return FLOAT64 if FLOAT64 in dtypes else FLOAT32

    def __str__(self) -> str:
        queries, keys, values = (f"{x.dtype}{list(x.shape[-2:])}" for x in self.reads[:3])
        return f"chain ({queries} @ {keys}) @ {values}, batch {list(self.batch)}"


class Softmax(NamedTuple):
    """The values of a middle whose sums and result are all exp(score - peak) times some ROW value.

    One sweep is then enough, with the peak so far in place of the peak. That ROW value is what the body gives
    for a score that is the peak, so whatever it does about a row that is all -inf still holds.
    """

    score: int
    peak: int


class _Form(Enum):
    ROW = auto()
    SHIFTED = auto()  # the score plus a ROW value
    WEIGHT = auto()  # exp(score) times a ROW value
    OTHER = auto()


_ROW, _SHIFTED, _WEIGHT, _OTHER = _Form
_RULES: dict[tuple[Op | _Form, ...], _Form] = {
    (Op.SUBTRACT, _SHIFTED, _ROW): _SHIFTED,
    (Op.ADD, _SHIFTED, _ROW): _SHIFTED,
    (Op.ADD, _ROW, _SHIFTED): _SHIFTED,
    (Op.EXP, _SHIFTED): _WEIGHT,
    (Op.MULTIPLY, _WEIGHT, _ROW): _WEIGHT,
    (Op.MULTIPLY, _ROW, _WEIGHT): _WEIGHT,
    (Op.DIVIDE, _WEIGHT, _ROW): _WEIGHT,
    (Op.CAST, _WEIGHT): _WEIGHT,
    (Op.WHERE, _ROW, _WEIGHT, _WEIGHT): _WEIGHT,
}


def softmax_in(work: Chain, *, rounds_weights: bool = False) -> Softmax | None:
    """A kernel that `rounds_weights` does so to the dtype of the middle's result, before it scales them."""
    middle, body, sums = work.middle, work.middle.body, work.sums_dtype
    peak, *totals = [value for value, x in enumerate(body) if x.op in REDUCTIONS] or [0]
    if body[peak].op is not Op.MAX or body[peak].dtype != sums:
        return None
    (score,) = body[peak].args
    forms: list[_Form] = []
    # Weights will be rounded otherwise than is written, which only a result as narrow can hide.
    narrow = [middle.result_dtype] if rounds_weights else [work.inner_dtype(OUT), work.out.dtype]

    def form_of(op: Op, position: int, value: int) -> _Form:
        """A 0 that is chosen in place of a weight is a multiple of it."""
        is_zero = body[value].op is Op.CONSTANT and middle.constants[body[value].slot] == 0
        return _WEIGHT if op is Op.WHERE and position and is_zero else forms[value]

    for value, (op, dtype, level, args, _) in enumerate(body):
        if value == score:
            forms.append(_SHIFTED)
        elif level is not Level.ELEMENT or op is Op.BROADCAST:
            forms.append(_ROW)
        else:
            rule = (op, *(form_of(op, *pair) for pair in enumerate(args)))
            is_precise = dtype == sums or (op is Op.CAST and dtype in narrow and dtype != FLOAT32)
            forms.append(_RULES.get(rule, _OTHER) if is_precise else _OTHER)
    weights = [middle.results[0], *(body[total].args[0] for total in totals)]
    is_softmax = all(body[x].op is Op.SUM for x in totals) and all(forms[x] is _WEIGHT for x in weights)
    return Softmax(score, peak) if is_softmax and sweeps_before(body)[peak] == 1 else None


# A finite number comes out of these as -inf only by overflow, or through the other operand.
_PASS_ON_MASKS = frozenset(
    {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.NEGATIVE, Op.TANH, Op.CAST, Op.WHERE}
)


class Mask(Enum):
    THRESHOLD = auto()  # a key's position is compared with one value for each row, and matters no further
    ANY = auto()


def mask_in(middle: Map, score: int) -> Mask | None:
    """What other than the product can make a score -inf, and would for any product."""
    body, from_product, has_mask = middle.body, {middle.input}, False
    for value in ancestry(body, [score], lambda _: False):
        op, dtype, _, args, _ = body[value]
        if from_product.isdisjoint(args):
            continue
        from_product.add(value)
        if op not in _PASS_ON_MASKS or dtype not in FLOATS or (op is Op.DIVIDE and args[1] in from_product):
            return None
        varies = any(x not in from_product and body[x].level is Level.ELEMENT for x in args)
        has_mask |= varies and op in (Op.ADD, Op.SUBTRACT, Op.WHERE)
    return None if not has_mask else Mask.THRESHOLD if _is_threshold(middle, score) else Mask.ANY


def _is_threshold(middle: Map, score: int) -> bool:
    body = middle.body

    def varies(value: int) -> bool:
        return body[value].level is Level.ELEMENT and body[value].op is not Op.BROADCAST

    def is_position(value: int) -> bool:
        """Narrower integers could wrap, and so fall where the key rises."""
        op, dtype, _, args, _ = body[value]
        is_wide = dtype in FLOATS or dtype == INT64 or (op is Op.IOTA and dtype == INT32)
        return is_wide and (op is Op.IOTA or (op is Op.CAST and is_position(args[0])))

    def is_comparison(value: int) -> bool:
        sides = list(filter(varies, body[value].args))
        return body[value].op in (Op.LESS, Op.LESS_EQUAL) and len(sides) == 1 and is_position(sides[0])

    needed = list(filter(varies, ancestry(body, [score], lambda x: is_comparison(x) or not varies(x))))
    return sum(map(is_comparison, needed)) == 1 and not any(body[x].op in ACCESSES for x in needed)
