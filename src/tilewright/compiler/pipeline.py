"""The compiler's table of contents: every stage between a call and its kernels, in order."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from tilewright.compiler.request import Request, lower_safely
from tilewright.frontends.numpy.formulas import Traced
from tilewright.graph.nodes import Graph
from tilewright.graph.partition import partition
from tilewright.graph.rewrites import fold_into_matmul, sink_concatenates
from tilewright.ir import verify
from tilewright.ir.backend import Backend, Options, Schedule
from tilewright.ir.layout import Layout
from tilewright.ir.program import Program
from tilewright.passes.in_place import update_in_place
from tilewright.passes.memory import plan_memory
from tilewright.runtime.executable import Convention, Executable
from tilewright.runtime.tensors import Device

# An operator's meaning for one request: a graph that it has traced, or the steps themselves.
FrontEnd: TypeAlias = Callable[[Request], Traced | Program]
# Is shown what each stage leaves, under the stage's name.
Observer: TypeAlias = Callable[[str, Graph | Program], None]

GRAPH_PASSES = (
    fold_into_matmul,  # first: sinking would put slices between a product and its bias
    sink_concatenates,
)


class Compiled(NamedTuple):
    schedule: Schedule
    backend: Backend
    convention: Convention

    def executable(self, *, as_tensor: bool, npu: Device | None = None) -> Executable:
        """Its first run makes the machine code and links it."""
        return Executable(*self, as_tensor=as_tensor, npu=npu)


def compile_request(
    front_end: FrontEnd, request: Request, backend: Backend, options: Options, observe: Observer | None = None
) -> Compiled:
    def passed(stage: str, left: Graph | Program) -> None:
        if verify.IS_ON and isinstance(left, Program):
            verify.verify_program(left, f"after {stage}")
        if observe is not None:
            observe(stage, left)

    # 1. What the call means.
    meaning = front_end(request)

    # 2. A graph is rewritten, and then cut into steps.
    if isinstance(meaning, Traced):
        passed("trace", graph := meaning.graph)
        for rewrite in GRAPH_PASSES:
            passed(rewrite.__name__, graph := rewrite(graph))
        program = lower_safely(partial(_partition, meaning._replace(graph=graph)), request)
        convention = Convention(meaning.compute_scalars, meaning.pack_results, meaning.written)
    else:
        program, convention = meaning, Convention()
    passed("lowering", program)

    # 3. The target adds the steps that its kernels need. Only then are all temporaries known.
    passed("staging", program := backend.stage(program))
    passed("plan_memory", program := plan_memory(program, backend.alignment_bytes))

    # 4. Each step gets a template and a tiling. A map-reduce goes through `KERNEL_PASSES` on the way.
    # A variant for aliased arrays may end in another kind of step, to which the user's choice cannot apply.
    schedule = backend.plan(program, options.unforced if request.aliases else options)
    return Compiled(schedule, backend, convention)


def _partition(traced: Traced, request: Request) -> Program:
    outputs = traced.graph.outputs[: len(traced.graph.outputs) - len(traced.written)]
    draft = request.start_program(*(Layout.dense(node.shape, node.dtype) for node in outputs))
    partition(traced.graph, draft, traced.arrays, traced.written)
    for buffer, order in zip(draft.results, traced.memory_orders, strict=False):
        layout = draft.whole(buffer).transposed([*map(order.index, range(len(order)))]).layout
        draft.buffers[buffer] = draft.buffers[buffer]._replace(layout=layout)
    return update_in_place(draft.finish())
