"""The passes that finish a program. Each is a function from a program to a new one."""

from tilewright.ascend.language.passes.barriers import insert_barriers
from tilewright.ascend.language.passes.buffers import assign_buffers
from tilewright.ascend.language.passes.sync import insert_sync

MANUAL = (assign_buffers,)
AUTOMATIC = (
    assign_buffers,  # first: two buffers at one address are a hazard too
    insert_barriers,
    insert_sync,
)
