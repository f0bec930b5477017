"""The compiler's table of contents: every stage between a call and its kernels, in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from tilewright.compiler.request import Request, lower_safely
from tilewright.frontends.numpy.formulas import Traced
from tilewright.graph.nodes import Graph
from tilewright.graph.partition import partition
from tilewright.graph.rewrites import (
    drop_true_conditions,
    fold_into_matmul,
    join_updates,
    narrow_factors,
    sink_concatenates,
)
from tilewright.ir import verify
from tilewright.ir.backend import Backend, Options, Schedule
from tilewright.ir.constants import Constant
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import Layout
from tilewright.ir.program import Program
from tilewright.ir.sizes import sample
from tilewright.passes.folding import fold_constants
from tilewright.passes.fusion import fuse_products
from tilewright.passes.in_place import update_in_place
from tilewright.passes.memory import plan_memory
from tilewright.passes.weights import prepare_weights
from tilewright.runtime.arrays import NDArray
from tilewright.runtime.executable import Convention, Executable
from tilewright.runtime.tensors import Device

# What an operator means for a request: a graph that it has traced, its own steps, or a stored program.
Meaning: TypeAlias = "Traced | Program | Lowered"
FrontEnd: TypeAlias = Callable[[Request], Meaning]
# Is shown what each stage leaves, under the stage's name.
Observer: TypeAlias = Callable[[str, Graph | Program], None]
Left = TypeVar("Left", Graph, Program)

GRAPH_PASSES = (
    fold_into_matmul,  # first: sinking would put slices between a product and its bias
    drop_true_conditions,
    join_updates,
    sink_concatenates,
)


@dataclass(frozen=True)
class NamedFrontEnd:
    """One that any process knows by `name`, and so need not trace again. It may use these constants."""

    trace: Callable[[Request], Traced]
    name: str
    constants: Sequence[Constant]

    def __call__(self, request: Request) -> Traced:
        return self.trace(request)


class Lowered(NamedTuple):
    program: Program
    convention: Convention


class Compiled(NamedTuple):
    schedule: Schedule
    backend: Backend
    convention: Convention

    def executable(self, *, as_tensor: bool, npu: Device | None = None) -> Executable:
        """Its first run makes the machine code and links it."""
        return Executable(*self, as_tensor=as_tensor or bool(npu), npu=npu)


def compile_request(
    front_end: FrontEnd, request: Request, backend: Backend, options: Options, observe: Observer | None = None
) -> Compiled:
    """For fixed sizes. A `Family` runs the same stages: the first two once, and the last for each range."""
    # A variant for aliased arrays may end in another kind of step, to which the user's choice cannot apply.
    stages = Stages(backend, options.unforced if request.aliases else options, observe)
    meaning = front_end(request)
    program, convention = stages.lower(meaning, request)
    return Compiled(stages.schedule(program), backend, convention)


class Stages(NamedTuple):
    backend: Backend
    options: Options
    observe: Observer | None = None

    def lower(self, meaning: Meaning, request: Request) -> Lowered:
        """A graph is rewritten, and then cut into steps."""
        if isinstance(meaning, Lowered):
            return meaning
        if isinstance(meaning, Program):
            return Lowered(self._passed("lowering", meaning), Convention())
        return self.with_weights(self.lower_graph(meaning, request))

    def lower_graph(self, meaning: Traced, request: Request) -> Lowered:
        """The part that reads no constant's elements."""
        graph = self._passed("trace", meaning.graph)
        if self.options.precision == "bfloat16":
            if not self.backend.is_host:
                raise ArgumentError('precision="bfloat16" needs target="cpu": cast the factors with astype')
            graph = self._passed("narrow_factors", narrow_factors(graph))
        for rewrite in GRAPH_PASSES:
            graph = self._passed(rewrite.__name__, rewrite(graph))
        program = lower_safely(partial(self._partition, meaning._replace(graph=graph)), request)
        convention = Convention(meaning.compute_scalars, meaning.pack_results, meaning.written)
        return Lowered(self._fused(self._passed("lowering", program)), convention)

    def _fused(self, program: Program) -> Program:
        """Constants are folded first, or what is done to them would become a prologue, and be done anew."""
        if self.backend.is_host and "fold_constants" not in self.options.disable:
            program = self._passed("fold_constants", fold_constants(program, self._run_once))
        return self._passed("fuse_products", fuse_products(program, self.backend, self.options))

    def with_weights(self, lowered: Lowered) -> Lowered:
        program = prepare_weights(lowered.program, self.backend, self.options)
        return lowered._replace(program=self._passed("prepare_weights", program))

    def _run_once(self, program: Program, result: NDArray) -> None:
        stages = Stages(self.backend, Options(disable=frozenset(["prepack"]), precision="exact"))
        schedule = stages.schedule(prepare_weights(program, self.backend, stages.options))
        self.backend.link(schedule)(result, *schedule.program.arrays.values())

    def _partition(self, traced: Traced, request: Request) -> Program:
        program = self._passed("partition", _partitioned(traced, request))
        return self._passed("update_in_place", update_in_place(program))

    def schedule(self, program: Program) -> Schedule:
        """The target adds the steps that its kernels need, and only then are all temporaries known.

        Each step then gets a template and a tiling. A map-reduce goes through `KERNEL_PASSES` on the way.
        """
        program = self._passed("staging", self.backend.stage(program, self.options))
        program = self._passed("plan_memory", plan_memory(program, self.backend.alignment_bytes))
        return self.backend.plan(program, self.options)

    def _passed(self, stage: str, left: Left) -> Left:
        if verify.IS_ON and isinstance(left, Program):
            verify.verify_program(sample(left), f"after {stage}")
        if self.observe is not None:
            self.observe(stage, left)
        return left


def _partitioned(traced: Traced, request: Request) -> Program:
    outputs = traced.graph.outputs[: len(traced.graph.outputs) - len(traced.written)]
    draft = request.start_program(*(Layout.dense(node.shape, node.dtype) for node in outputs))
    partition(traced.graph, draft, traced.arrays, traced.written)
    for buffer, order in zip(draft.results, traced.memory_orders, strict=False):
        layout = draft.whole(buffer).transposed([*map(order.index, range(len(order)))]).layout
        draft.buffers[buffer] = draft.buffers[buffer]._replace(layout=layout)
    return draft.finish()
