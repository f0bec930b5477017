"""Sizes, and regions of them, in C++. Each dimension is an int64_t."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tilewright.ascend.export.names import Namespace
from tilewright.ir.sizes import Dim, Limits, Region, Size
from tilewright.ir.sizes.expressions import Atom

HELPERS = """\
inline bool In(int64_t size, int64_t low, int64_t high) { return low <= size && size <= high; }
inline int64_t FloorDiv(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline int64_t FloorMod(int64_t a, int64_t b) { return a - FloorDiv(a, b) * b; }
inline int64_t CeilDiv(int64_t a, int64_t b) { return -FloorDiv(-a, b); }
inline int64_t Least(int64_t a, int64_t b) { return b < a ? b : a; }
inline int64_t Greatest(int64_t a, int64_t b) { return b > a ? b : a; }
""".splitlines()
_FUNCTIONS = {"//": "FloorDiv", "%": "FloorMod", "min": "Least", "max": "Greatest"}
_LOCALS = ("attributes", "call", "error", "index", "launch", "results", "stream", "tiling", "workspace")


class SizeSpeller:
    """What occurs twice among the `shared` sizes becomes a constant, which `declarations` then declare.

    A constant takes the name of a field that has its value, if there is one.
    """

    def __init__(
        self, dims: Sequence[Dim], shared: Iterable[int] = (), fields: Mapping[str, int] = {}
    ) -> None:
        self._namespace = Namespace(taken=_LOCALS)
        self.names = {dim: self._namespace.fresh(dim.name) for dim in dims}
        self.declarations: list[str] = []
        self._fields: dict[int, str] = {
            value: name for name, value in reversed([*fields.items()]) if isinstance(value, Size)
        }
        self._spelt: dict[Atom, int] = {dim: _named(name) for dim, name in self.names.items()}
        self._uses = Counter[Atom]()
        for size in shared:
            self._count(size)

    @property
    def parameters(self) -> list[str]:
        return [f"int64_t {name}" for name in self.names.values()]

    def __call__(self, size: int) -> str:
        return str(self._renamed(size))

    def as_double(self, size: int) -> str:
        """So that it cannot overflow."""
        renamed = self._renamed(size)
        return renamed.spelt("double({})".format) if isinstance(renamed, Size) else str(size)

    def any_of(self, regions: Iterable[Region]) -> str:
        """A test of the dimensions, once they are known to be in their declared ranges."""
        tests = [" && ".join(self._tests(region)) or "true" for region in _joined(regions)]
        return " || ".join(f"({test})" if len(tests) > 1 and "&&" in test else test for test in tests)

    def _tests(self, region: Region) -> Iterator[str]:
        for dim, low, high in region.limits:
            name = self.names[dim]
            if low == high and dim.min < dim.max:
                yield f"{name} == {low}"
            elif low > dim.min and high < dim.max:
                yield f"In({name}, {low}, {high})"
            elif (low, high) != (dim.min, dim.max):
                yield f"{name} >= {low}" if low > dim.min else f"{name} <= {high}"
        yield from (f"{self(size)} {relation} 0" for size, relation in region.conditions)

    def _count(self, size: int) -> None:
        for atom in (atom for atoms in size.terms for atom in atoms) if isinstance(size, Size) else ():
            self._uses[atom] += 1
            if self._uses[atom] == 1 and not isinstance(atom, Dim):
                for argument in atom.arguments:
                    self._count(argument)

    def _renamed(self, size: int) -> int:
        return size.mapped(self._atom) if isinstance(size, Size) else size

    def _atom(self, atom: Atom) -> int:
        """A dimension whose name is the atom's text, so that signs and terms are sorted as in any size."""
        if atom not in self._spelt:
            assert not isinstance(atom, Dim), f"{atom} is no parameter"
            left, right = map(self._renamed, atom.arguments)
            sign = -1 if atom.function == "//" and str(left).startswith("-") else 1
            text = f"{_FUNCTIONS[atom.function] if sign > 0 else 'CeilDiv'}({sign * left}, {right})"
            if self._uses[atom] > 1:
                name = self._namespace.fresh(self._fields.get(sign * Size.of(atom), "part"))
                self.declarations.append(f"const int64_t {name} = {text};")
                text = name
            self._spelt[atom] = sign * _named(text)
        return self._spelt[atom]


def _named(text: str) -> int:
    return Size.of(Dim(text, -(2**63), 2**63))


def _joined(regions: Iterable[Region]) -> list[Region]:
    """The same sizes in fewer regions: neighbours become one, along each dimension in turn."""
    joined = list(regions)
    for axis in reversed(range(len(joined[0].limits))):
        lines: dict[Region, list[Limits]] = defaultdict(list)
        for region in sorted(joined, key=lambda region: region.limits[axis]):
            own, limits = region.limits[axis], region.limits
            line = lines[Region((*limits[:axis], *limits[axis + 1 :]), region.conditions)]
            if line and own.low <= line[-1].high + 1:
                line[-1] = line[-1]._replace(high=max(own.high, line[-1].high))
            else:
                line.append(own)
        joined = [
            Region((*rest.limits[:axis], own, *rest.limits[axis:]), rest.conditions)
            for rest, line in lines.items()
            for own in line
        ]
    return joined
