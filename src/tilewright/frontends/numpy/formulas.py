"""Tracing one of our own formulas, to a graph and the way in which it is called."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.frontends.numpy.scalars import Symbol
from tilewright.frontends.numpy.tape import Miss, Tape
from tilewright.frontends.numpy.trace import Trace
from tilewright.frontends.numpy.tracer import Tracer
from tilewright.frontends.numpy.trees import LEAF, flatten, unflatten
from tilewright.graph.nodes import Graph
from tilewright.ir.errors import ArgumentTypeError, Error
from tilewright.ir.layout import Layout
from tilewright.ir.program import Scalar, Weight

# From stand-ins for the input arrays, the structural arguments, and stand-ins for the scalars, to results.
Formula: TypeAlias = Callable[[Sequence[Tracer], Any, Sequence[Any]], object]

_NOT_THE_USERS = (Path(__file__).parents[2], Path(np.__file__).parent, Path(contextlib.__file__))


class Traced(NamedTuple):
    graph: Graph
    arrays: Sequence[Weight]  # what its ARRAY nodes stand for
    compute_scalars: Callable[[Sequence[Any]], Sequence[Scalar]] | None
    pack_results: Callable[[Sequence[Any]], Any] | None
    # Results are row-major. Where given, these say which of a result's axes each of its output's is.
    memory_orders: Sequence[tuple[int, ...]] = ()
    written: Sequence[int] = ()  # the inputs whose new contents are the graph's last outputs


def trace_function(
    build: Callable[[Trace], object], inputs: Sequence[Layout], scalars: Sequence[object]
) -> Traced:
    """`build` returns results that it has made of the trace's `inputs` and `symbols`, in any nesting."""
    trace = Trace(tape := Tape(scalars), inputs)
    slots = (tape.read("{}[{}]", *tape.arguments, position) for position in range(len(scalars)))
    trace.symbols = [Symbol(trace.numbers, slot, frozenset()) for slot in slots]
    with at_users_line():
        returned = build(trace)
        trace.finish()
    results: list[Tracer] = []
    tree = flatten(returned, lambda value: type(value) is Tracer, results)
    compute_scalars = partial(_replay, tape.compile(list(trace.numbers.exports))) if scalars else None
    written = {i: x for i, x in enumerate(trace.inputs) if x.storage.is_written}
    pack_results = None if tree is LEAF else partial(_pack, tree)
    graph = Graph([x.rounded() for x in (*results, *written.values())])
    return Traced(graph, trace.arrays, compute_scalars, pack_results, written=tuple(written))


def _replay(replay: Callable[..., Sequence[Scalar] | Miss], scalars: Sequence[object]) -> Sequence[Any]:
    if type(exported := replay(scalars)) is Miss:
        raise ArgumentTypeError(f"scalar arguments must be real numbers that suit the plan, not {scalars}")
    return exported


def _pack(tree: object, results: Sequence[object]) -> object:
    return unflatten(tree, iter(results))


@contextlib.contextmanager
def at_users_line() -> Iterator[None]:
    """Add to our errors the innermost line of the traceback that is not ours, NumPy's or PyTorch's."""
    try:
        yield
    except Error as error:
        libraries = *_NOT_THE_USERS, *getattr(sys.modules.get("torch"), "__path__", ())
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if not any(map(Path(frame.filename).is_relative_to, libraries)):
                source = f"\n    {frame.line}" if frame.line else ""
                error.args = (f"{error}\n  at {frame.filename}:{frame.lineno}, in {frame.name}{source}",)
                break
        raise
