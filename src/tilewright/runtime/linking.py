"""A schedule as one function, in which Python launches each kernel in turn."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from tilewright.ir.backend import Launcher, Schedule
from tilewright.ir.dtypes import UINT8
from tilewright.ir.layout import Layout
from tilewright.ir.program import Program, Role
from tilewright.runtime.arrays import address_of, allocator, array_at


def link_in_python(schedule: Schedule) -> Launcher:
    program, kernels = schedule
    parameters, temporaries = program.parameters, program.with_role(Role.TEMPORARY)
    # The operands are the parameters, sizes and scalars, then the temporaries, counted from the end.
    positions = {buffer: position for position, buffer in enumerate(parameters)}
    positions |= {buffer: position for position, buffer in enumerate(temporaries, -1 - len(temporaries))}
    # An iota's address, 0, comes last of all.
    positions |= dict.fromkeys(program.with_role(Role.IOTA), -1)
    first_scalar = len(parameters) + len(program.region.dims)
    launches = [
        (
            kernel.load(),
            picker([*map(positions.__getitem__, x.buffers), *(first_scalar + i for i in x.scalars)]),
        )
        for x, kernel in zip(program.steps, kernels, strict=True)
    ]
    offsets_bytes = [program.buffers[buffer].offset_bytes for buffer in temporaries]
    allocate = allocator(Layout.dense((program.arena_bytes,), UINT8))

    def launch(*operands: Any) -> None:
        if temporaries:
            arena = allocate()
            if type(operands[0]) is int:  # the kernels of a call with tensors are told so by their handles
                operands += tuple(map(address_of(arena).__add__, offsets_bytes))
            else:
                operands += tuple([arena[offset:] for offset in offsets_bytes])
        operands += (0,)
        for launch_kernel, pick in launches:
            launch_kernel(*pick(operands))

    return launch


def undone_on_error(launch: Launcher, program: Program) -> Launcher:
    """For kernels that may refuse when some of the caller's arrays are written already: put those back."""
    layouts = {buffer: program.buffers[buffer].layout for buffer in program.with_role(Role.STATE)}

    def launch_or_undo(*operands: Any) -> None:
        states = [array_at(operands[buffer], layout) for buffer, layout in layouts.items() if layout.nbytes]
        contents = [state.copy() for state in states]
        try:
            launch(*operands)
        except BaseException:
            for state, before in zip(states, contents, strict=True):
                state[...] = before
            raise

    return launch_or_undo


def picker(indices: list[int]) -> Callable[[Any], Any]:
    """A function that picks these items of a list or tuple, as a sequence however few they are."""
    start = min(indices, default=0)
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(start, start + len(indices) or (None if indices else 0)))
