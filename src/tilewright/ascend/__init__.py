"""Ascend: the chips, a tile language, its checking simulator and its timing model."""

from tilewright.ascend.chips import ASCEND910B, ASCEND950, Chip, Core, Memory, Pipe, Timing, chip
from tilewright.ascend.ir.errors import (
    AlignmentError,
    BudgetError,
    BufferOverflowError,
    CoreConflictError,
    DeadlockError,
    DeviceError,
    KernelError,
    OutOfBoundsError,
    ParameterError,
    RaceError,
    SyncError,
    UninitializedError,
    UnsupportedInstructionError,
)
from tilewright.ascend.ir.expr import Expr, align_up, ceil_div, maximum, minimum, select, to_float
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.compare import compare, where
from tilewright.ascend.language.isa.convert import cast, floor, rint
from tilewright.ascend.language.isa.cross_core import cross_core_set_flag, cross_core_wait_flag, sync_all
from tilewright.ascend.language.isa.cube_dma import copy_to_l1, nd2nz
from tilewright.ascend.language.isa.cube_loads import (
    load_bias,
    load_data_2d,
    load_data_2d_v2,
    load_data_3d,
    load_data_with_transpose,
)
from tilewright.ascend.language.isa.dma import data_copy, data_copy_pad
from tilewright.ascend.language.isa.fixpipe import fixpipe
from tilewright.ascend.language.isa.mmad import mmad
from tilewright.ascend.language.isa.probes import dump, print_
from tilewright.ascend.language.isa.rearrange import brcb, duplicate, gather, transpose
from tilewright.ascend.language.isa.reduce import reduce_repeat
from tilewright.ascend.language.isa.scalar import flush_scalar_cache, get_value, line_offset, set_value
from tilewright.ascend.language.isa.sync import lock, pipe_barrier, set_flag, unlock, wait_flag
from tilewright.ascend.language.isa.vector import (
    Repeats,
    abs_,
    add,
    adds,
    and_,
    div,
    exp,
    ln,
    max_,
    maxs,
    min_,
    mins,
    mul,
    muls,
    or_,
    precise_div,
    sqrt,
    sub,
)
from tilewright.ascend.language.isa.vf.builder import VectorFunction, vector_function
from tilewright.ascend.launch import Launch
from tilewright.ascend.model.timing.profile import Profile
from tilewright.runtime.dynamo import hide_from_dynamo as _hide_from_dynamo

__all__ = [
    "ASCEND910B",
    "ASCEND950",
    "AlignmentError",
    "BudgetError",
    "BufferOverflowError",
    "Builder",
    "Chip",
    "Core",
    "CoreConflictError",
    "DeadlockError",
    "DeviceError",
    "Expr",
    "KernelError",
    "Launch",
    "Memory",
    "OutOfBoundsError",
    "ParameterError",
    "Pipe",
    "Profile",
    "Program",
    "RaceError",
    "Repeats",
    "SyncError",
    "Tensor",
    "Timing",
    "UninitializedError",
    "UnsupportedInstructionError",
    "VectorFunction",
    "abs_",
    "add",
    "adds",
    "align_up",
    "and_",
    "brcb",
    "cast",
    "ceil_div",
    "chip",
    "compare",
    "copy_to_l1",
    "cross_core_set_flag",
    "cross_core_wait_flag",
    "data_copy",
    "data_copy_pad",
    "div",
    "dump",
    "duplicate",
    "exp",
    "fixpipe",
    "floor",
    "flush_scalar_cache",
    "gather",
    "get_value",
    "line_offset",
    "ln",
    "load_bias",
    "load_data_2d",
    "load_data_2d_v2",
    "load_data_3d",
    "load_data_with_transpose",
    "lock",
    "max_",
    "maximum",
    "maxs",
    "min_",
    "minimum",
    "mins",
    "mmad",
    "mul",
    "muls",
    "nd2nz",
    "or_",
    "pipe_barrier",
    "precise_div",
    "print_",
    "reduce_repeat",
    "rint",
    "select",
    "set_flag",
    "set_value",
    "sqrt",
    "sub",
    "sync_all",
    "to_float",
    "transpose",
    "unlock",
    "vector_function",
    "wait_flag",
    "where",
]

_hide_from_dynamo([Launch])
