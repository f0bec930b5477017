"""The passes that finish a program. Each is a function from a program to a new one."""

from tilewright.ascend.ir.program import Program
from tilewright.ascend.language.passes.barriers import insert_barriers
from tilewright.ascend.language.passes.buffers import assign_buffers
from tilewright.ascend.language.passes.sync import insert_sync


def finish(program: Program, *, sync: bool) -> Program:
    program = assign_buffers(program)  # first: two buffers at one address are a hazard too
    return program.map_parts(lambda part: insert_sync(insert_barriers(part))) if sync else program
