"""Tracing a Python function of arrays, to a graph and the way in which it is called."""

import traceback
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.frontends.numpy.scalars import Symbol
from tilewright.frontends.numpy.tracer import Trace, Tracer
from tilewright.frontends.numpy.trees import LEAF, flatten, is_container, unflatten
from tilewright.graph.nodes import Graph
from tilewright.ir.errors import Error, TraceError
from tilewright.ir.layout import Layout
from tilewright.ir.program import Scalar
from tilewright.runtime.arrays import NDArray, is_tensor

# From stand-ins for the input arrays, the structural arguments, and stand-ins for the scalars, to results.
Formula: TypeAlias = Callable[[Sequence[Any], Any, Sequence[Any]], Any]

_NOT_THE_USERS = (Path(__file__).parents[2], Path(np.__file__).parent)
# What can hide no traced array, and is handed back as it is.
_PLAIN_RESULTS = (type(None), int, float, str, bytes, Enum, np.dtype, type)


class Traced(NamedTuple):
    graph: Graph
    arrays: Sequence[NDArray]  # what its ARRAY nodes stand for
    compute_scalars: Callable[[Sequence[Any]], Sequence[Scalar]] | None
    pack_results: Callable[[Sequence[Any]], Any] | None
    # Results are row-major. Where given, these say which of a result's axes each of its output's is.
    memory_orders: Sequence[tuple[int, ...]] = ()
    written: Sequence[int] = ()  # the inputs whose new contents are the graph's last outputs


def trace_function(build: Callable[[Trace], Any], inputs: Sequence[Layout], scalars: Sequence[Any]) -> Traced:
    """`build` returns results that it has made in a trace of these inputs."""
    trace = Trace(inputs, scalars)
    try:
        returned = build(trace)
        trace.finish()
    except Error as error:
        _point_at_users_line(error)
        raise
    trace.tape.replay(scalars)  # so that a plan refuses the scalars that its call would
    results: list[Any] = []
    tree = flatten(returned, _is_result, results)
    graph = Graph([trace.lift(result).rounded() for result in results])
    pack_results = None if tree is LEAF else partial(_pack, tree)
    return Traced(graph, trace.arrays, trace.tape.replay if scalars else None, pack_results)


def _is_result(value: object) -> bool:
    if isinstance(value, Tracer | np.ndarray | np.generic) or type(value) is Symbol or is_tensor(value):
        return True
    if not is_container(value) and not isinstance(value, _PLAIN_RESULTS):
        raise TraceError(
            f"a fused function cannot return a {type(value).__name__}: "
            "return arrays, alone or in tuples, lists, dicts and dataclasses"
        )
    return False


def _pack(tree: Any, results: Sequence[Any]) -> Any:
    return unflatten(tree, iter(results))


def _point_at_users_line(error: Error) -> None:
    """Add the innermost line of the traceback that is neither ours nor NumPy's."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(map(Path(frame.filename).is_relative_to, _NOT_THE_USERS)):
            source = f"\n    {frame.line}" if frame.line else ""
            error.args = (f"{error}\n  at {frame.filename}:{frame.lineno}, in {frame.name}{source}",)
            return
