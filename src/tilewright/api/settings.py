"""Process-wide settings of the CPU target."""

import operator

from tilewright.compiler.cache import forget_all_plans
from tilewright.cpu.host import MAX_THREADS
from tilewright.cpu.runtime import native
from tilewright.ir.errors import ArgumentError, ArgumentTypeError


def set_num_threads(n: int) -> None:
    """Run CPU kernels on at most `n` threads, the calling one included. Results do not depend on it."""
    try:
        count = operator.index(n)
    except TypeError:
        raise ArgumentTypeError(f"the number of threads must be an integer, not {n!r}") from None
    if not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    if count != native.thread_count():
        native.set_thread_count(count)
        forget_all_plans()


def get_num_threads() -> int:
    """The most threads that a CPU kernel will use."""
    return native.thread_count()
