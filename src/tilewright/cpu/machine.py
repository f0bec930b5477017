"""Everything about the hardware that a CPU plan may depend on."""

from dataclasses import dataclass

from tilewright.cpu.host import Caches
from tilewright.cpu.isa import Isa

CACHE_LINE_BYTES = 64
PAGE_BYTES = 4096


@dataclass(frozen=True)
class Machine:
    """`threads` may steer how work is split, but never the order in which a sum is added up."""

    isa: Isa
    caches: Caches
    threads: int
    is_awake: bool = False  # amid a long program the threads are spinning, and so are cheap to hand work
