"""A call that was planned with named dimensions, and its traces: one for each region of their values."""

from collections.abc import Callable, Sequence

from tilewright.frontends.numpy.state.calls import Arguments, Keywords, TracedCall
from tilewright.frontends.numpy.state.extents import Declaration
from tilewright.frontends.numpy.state.mirror import is_array_argument
from tilewright.frontends.numpy.trees import flatten, unflatten
from tilewright.ir.errors import ArgumentTypeError
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import MAX_REGIONS, Pattern, Size, dims_of, substituted
from tilewright.runtime.arrays import Array, layout_of


def arrays_in(args: Arguments, kwargs: Keywords) -> tuple[object, list[Array]]:
    """The structure of a call's arguments, and their arrays in the order of a trace's inputs."""

    def is_leaf(value: object) -> bool:
        if type(value) is Size:
            raise ArgumentTypeError(
                f"the dimension {value} must be an extent of a spec: read it from a shape"
            )
        return is_array_argument(value)

    arrays: list[Array] = []
    return flatten((args, kwargs), is_leaf, arrays), arrays


class Declared:
    """`trace` traces the function on given arguments."""

    def __init__(
        self,
        args: Arguments,
        kwargs: Keywords,
        trace: Callable[[Arguments, Keywords, Declaration], TracedCall],
    ) -> None:
        self._tree, arrays = arrays_in(args, kwargs)
        self.specs: list[Layout] = [*map(layout_of, arrays)]
        self._shapes = tuple(spec.shape for spec in self.specs)
        self._pattern = Pattern(self._shapes)
        self.dims = self._pattern.dims
        self._trace = trace
        self._calls: list[TracedCall] = []
        if dims_of(self.specs) != self.dims:
            raise ArgumentTypeError(
                "each dimension of a fused function's plan must be in an argument's shape"
            )

    def declaration_for(self, args: Arguments, kwargs: Keywords) -> Declaration | None:
        """None if the call is not one that the plan serves."""
        shapes = tuple(layout_of(array).shape for array in arrays_in(args, kwargs)[1])
        sizes = self._pattern.read(shapes)
        if sizes is None or self._pattern.expected(*sizes) != shapes:
            return None
        is_within = all(dim.min <= size <= dim.max for dim, size in zip(self.dims, sizes, strict=True))
        return Declaration(self._pattern, self._shapes, sizes) if is_within else None

    def arguments_at(self, sizes: Sequence[int]) -> tuple[Arguments, Keywords]:
        specs = substituted(self.specs, dict(zip(self.dims, sizes, strict=True)))
        args, kwargs = unflatten(self._tree, iter(specs))
        return args, kwargs

    def at(self, sizes: tuple[int, ...]) -> TracedCall:
        """A trace on specs, which serves to show and to export the plan."""
        call = next((call for call in self._calls if call.region.holds(sizes)), None)
        if call is None:
            call = self._trace(*self.arguments_at(sizes), Declaration(self._pattern, self._shapes, sizes))
            self._calls[:] = call, *self._calls[:MAX_REGIONS]
        return call
