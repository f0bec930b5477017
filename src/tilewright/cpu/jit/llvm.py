"""LLVM itself: from IR to an object file, and from an object file to code in this process."""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.cpu.builder import Module
from tilewright.cpu.isa import Isa
from tilewright.ir.errors import InternalError

VERSION = llvm.llvm_version_info

# Each load leaks about 10 KB until its JIT is destroyed, so JITs are retired, and die with their last code.
_LOADS_PER_JIT = 64


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def _target_machine(isa: Isa) -> Any:
    _initialise()
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(isa.cpu, isa.features, opt=2, reloc="pic", codemodel="small")


def _optimise(module: Module) -> tuple[Any, Any]:
    """The optimised module, in a context of its own that is freed with it, and its target machine."""
    machine = _target_machine(module.isa)
    module.ir.data_layout = str(machine.target_data)
    try:
        parsed = llvm.parse_assembly(str(module.ir), llvm.create_context())
        parsed.verify()
    except RuntimeError as error:
        raise InternalError(f"{module.ir.name} built invalid IR: {error}") from None
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Vectors and unrolling are explicit in the kernels. LLVM's own would only cost compile time.
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    manager = passes.getModulePassManager()
    manager.run(parsed, passes)
    # llvmlite's `close` finds an empty method ahead of this one, and would leak the passes' 200 KB.
    llvm.NewPassManager._dispose(manager)
    manager.detach()
    return parsed, machine


def optimised_ir(module: Module) -> str:
    return str(_optimise(module)[0])


def assembly(module: Module) -> str:
    parsed, machine = _optimise(module)
    return str(machine.emit_assembly(parsed))


def object_file(module: Module) -> bytes:
    parsed, machine = _optimise(module)
    return bytes(machine.emit_object(parsed))


class Library:
    """Loaded machine code. It is unloaded with this object, so whoever runs it must hold on to it."""

    def __init__(self, jit: Any, tracker: Any) -> None:
        self._tracker = tracker  # first, so that it is released before its JIT
        self._jit = jit

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then llvmlite's own modules may be gone
            self._tracker.close()


class Loader:
    """Links object files into this process, against its C library and Python. Not thread-safe."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._jit: Any = None

    def load(self, image: bytes, symbols: Sequence[str]) -> Library:
        number = next(self._numbers)
        if number % _LOADS_PER_JIT == 0:
            _initialise()
            self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for symbol in symbols:
            library.export_symbol(symbol)
        return Library(self._jit, library.link(self._jit, f"library{number}"))
