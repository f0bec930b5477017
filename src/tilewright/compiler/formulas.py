"""Lowering a Python function of arrays: trace it, run the graph passes, partition it into steps."""

import traceback
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tilewright.compiler.request import Request, lower_safely
from tilewright.frontends.numpy import Symbol, Trace, Tracer
from tilewright.frontends.numpy.trees import LEAF, flatten, is_container, unflatten
from tilewright.graph.nodes import Graph
from tilewright.graph.partition import partition
from tilewright.graph.rewrites import GRAPH_PASSES
from tilewright.ir.errors import Error, TraceError
from tilewright.ir.layout import Layout
from tilewright.ir.ops import Op
from tilewright.ir.program import Program
from tilewright.runtime.arrays import is_tensor, layout_of

# From stand-ins for the input arrays, the structural arguments, and stand-ins for the scalars, to results.
Formula: TypeAlias = Callable[[Sequence[Any], Any, Sequence[Any]], Any]

_NOT_THE_USERS = (Path(__file__).parent.parent, Path(np.__file__).parent)
# What can hide no traced array, and is handed back as it is.
_PLAIN_RESULTS = (type(None), int, float, str, bytes, Enum, np.dtype, type)


def lower_formula(formula: Formula, request: Request) -> Program:
    return lower_trace(lambda trace: formula(trace.inputs, request.statics, trace.tape.symbols), request)


def lower_trace(build: Callable[[Trace], Any], request: Request) -> Program:
    """`build` returns results that it has made in a trace of the request's inputs."""
    trace = Trace(request.inputs, request.scalars)
    try:
        returned = build(trace)
        trace.finish()
    except Error as error:
        _point_at_users_line(error)
        raise
    trace.tape.replay(request.scalars)  # so that a plan refuses the scalars that its call would
    results: list[Any] = []
    tree = flatten(returned, _is_result, results)
    graph = Graph([trace.lift(result).rounded() for result in results])
    dumps: list[tuple[str, Callable[[], str]]] = [("trace", graph.listing)]
    for run in GRAPH_PASSES:
        graph = run(graph)
        dumps.append((run.__name__, graph.listing))

    def lower(request: Request) -> Program:
        program = request.start_program(*(Layout.dense(node.shape, node.dtype) for node in graph.outputs))
        buffers = {node: node.attribute for node in graph.nodes if node.op is Op.INPUT}
        for node in graph.nodes:
            if node.op is Op.ARRAY:
                buffers[node] = program.add_buffer(layout_of(trace.arrays[node.attribute]))
                program.constants[buffers[node]] = trace.arrays[node.attribute]
        partition(graph, program, buffers)
        program.reuse_temporaries()
        program.compute_scalars = trace.tape.replay if request.scalars else None
        program.pack_results = None if tree is LEAF else partial(_pack, tree)
        program.dumps += dumps
        return program

    return lower_safely(lower, request)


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
