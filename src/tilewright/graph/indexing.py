"""Affine indices over a kernel's loop variables, and how views and reductions transform them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.graph.nodes import Node
from tilewright.ir.layout import Shape
from tilewright.ir.ops import Op
from tilewright.ir.sizes import at_most, divides, maximum, minimum, same


class Affine(NamedTuple):
    """constant + the sum of coefficient x variable. Terms are (variable, coefficient), by variable."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()


Index: TypeAlias = tuple[Affine, ...]  # a coordinate for each axis of a node


class Space:
    """A kernel's loop variables. One is split in two whenever a reshape needs its quotient and remainder.

    Indices made before a split stay valid: `resolve` rewrites them in the current variables.
    """

    def __init__(self) -> None:
        self.extents: list[int] = []
        self.variables: list[int] = []  # the current ones, slowest first
        self._splits: dict[int, Affine] = {}
        self._reduced: list[int] | None = None

    def new_index(self, shape: Shape) -> Index:
        """An index that runs over `shape`, with a new variable for each axis longer than 1."""
        first = len(self.extents)
        index = tuple(Affine(0, ((self._new_variable(extent), 1),) if extent > 1 else ()) for extent in shape)
        self.variables += range(first, len(self.extents))
        return index

    def _new_variable(self, extent: int) -> int:
        self.extents.append(extent)
        return len(self.extents) - 1

    def _split(self, variable: int, inner_extent: int) -> None:
        outer, inner = map(self._new_variable, (self.extents[variable] // inner_extent, inner_extent))
        self._splits[variable] = Affine(0, ((outer, inner_extent), (inner, 1)))
        for variables in (self.variables, self._reduced or []):
            if variable in variables:
                position = variables.index(variable)
                variables[position : position + 1] = outer, inner

    def combine(self, index: Sequence[Affine], weights: Iterable[int], constant: int = 0) -> Affine:
        """The weighted sum of coordinates, in the current variables."""
        pending, terms = list(zip(index, weights, strict=True)), dict[int, int]()
        while pending:
            coordinate, weight = pending.pop()
            constant += coordinate.constant * weight
            for variable, coefficient in coordinate.terms:
                if variable in self._splits:
                    pending.append((self._splits[variable], coefficient * weight))
                else:
                    terms[variable] = terms.get(variable, 0) + coefficient * weight
        return Affine(constant, tuple(sorted(term for term in terms.items() if term[1])))

    def resolve(self, index: Index) -> Index:
        return tuple(self.combine([coordinate], [1]) for coordinate in index) if self._splits else index

    @property
    def reduced(self) -> list[int]:
        return self._reduced or []

    def absent_from(self, index: Index) -> list[int]:
        present = {variable for coordinate in self.resolve(index) for variable, _ in coordinate.terms}
        return [variable for variable in self.variables if variable not in present]

    def trips(self, variables: Iterable[int]) -> int:
        return math.prod(self.extents[variable] for variable in variables)

    def covers(self, node: Node, index: Index) -> bool:
        """Whether `index` meets each element of `node` once per element or once per row of the kernel.

        Views never send two values of a variable to one element, so counting is enough.
        """
        absent = self.absent_from(index)
        if not same(self.trips(self.variables), node.size * self.trips(absent)):
            return False
        if absent and self._reduced is None and node.is_statistic:
            self._reduced = absent  # the reduction that it comes from is about to ask for the same
        return not absent or absent == self._reduced

    def behind_view(self, view: Node, index: Index) -> Index | None:
        """The index into a view's input, if it is affine."""
        shape = view.inputs[0].shape
        match view.op:
            case Op.BROADCAST:
                aligned = index[len(index) - len(shape) :]
                return tuple(Affine() if extent == 1 else i for extent, i in zip(shape, aligned, strict=True))
            case Op.TRANSPOSE:
                return tuple(index[view.attribute.index(axis)] for axis in range(len(shape)))
            case Op.SLICE:
                axes = zip(index, view.attribute, strict=True)
                return tuple(self.combine([i], [chosen.step], chosen.start) for i, chosen in axes)
        return self._unravel(self._ravel(index, view.shape), shape)

    def behind_reduction(self, reduction: Node, index: Index) -> Index | None:
        """The index into a reduction's input, if the kernel can reduce once per row along its rows."""
        shape = tuple(reduction.inputs[0].shape[axis] for axis in reduction.attribute)
        absent = self.absent_from(index)
        if not absent and self._reduced is None:
            self.new_index(shape)
            absent = self.absent_from(index)
        if not same(self.trips(absent), math.prod(shape)) or self._reduced not in (None, absent):
            return None
        along_row = tuple(Affine(0, ((variable, 1),)) for variable in absent)
        coordinates = self._unravel(self._ravel(along_row, tuple(self.extents[v] for v in absent)), shape)
        if coordinates is None:
            return None
        self._reduced = self.absent_from(index)
        reduced = dict(zip(reduction.attribute, coordinates, strict=True))
        return tuple(reduced.get(axis, coordinate) for axis, coordinate in enumerate(index))

    def _ravel(self, index: Index, shape: Shape) -> Affine:
        return self.combine(index, (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def _unravel(self, position: Affine, shape: Shape) -> Index | None:
        coordinates = []
        for extent in reversed(shape):
            for variable, coefficient in position.terms:
                if divides(abs(coefficient), extent):
                    period, trips = extent // abs(coefficient), self.extents[variable]
                    if period > 1 and divides(period, trips) and trips // period > 1:
                        self._split(variable, period)
            constant, terms = self.combine([position], [1])
            remainder = Affine(constant % extent, tuple((v, c) for v, c in terms if not divides(extent, c)))
            reaches = [
                coefficient * (self.extents[variable] - 1) for variable, coefficient in remainder.terms
            ]
            low, high = (remainder.constant + sum(pick(x, 0) for x in reaches) for pick in (minimum, maximum))
            if not (at_most(0, low) and at_most(high + 1, extent)):
                return None
            coordinates.append(remainder)
            position = Affine(
                constant // extent, tuple((v, c // extent) for v, c in terms if divides(extent, c))
            )
        return tuple(reversed(coordinates))
