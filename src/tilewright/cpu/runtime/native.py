"""Python's side of the native runtime: loading it, setting it up, and keeping it right across a fork."""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NoReturn

import numpy as np

from tilewright.cpu import host
from tilewright.cpu.builder import Module
from tilewright.cpu.isa import Isa, runnable_isas
from tilewright.cpu.jit import code_cache
from tilewright.cpu.runtime import objects
from tilewright.cpu.runtime.fingerprint import FINGERPRINT_SYMBOL, emit_fingerprint
from tilewright.cpu.runtime.launcher import LAUNCH_SYMBOL, emit_launcher
from tilewright.cpu.runtime.pool import emit_pool
from tilewright.cpu.runtime.records import POOL_BYTES, POOL_SYMBOL, Pool
from tilewright.ir.errors import BadIndexError
from tilewright.runtime.arrays import NDArray

_METH_FASTCALL = 0x80
_TORCH_THREADS_SYMBOL = "_ZN2at15get_num_threadsEv"  # at::get_num_threads()

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def build_runtime(isa: Isa) -> tuple[Module, Sequence[str]]:
    module = Module("runtime", isa)
    emit_pool(module)
    emit_launcher(module)
    emit_fingerprint(module)
    return module, ()


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _refuse_index(words: bytes) -> NoReturn:
    index, extent = struct.unpack("qq", words)
    raise BadIndexError(f"index {index} is out of bounds for an axis of size {extent}")


class Runtime:
    """The loaded launcher and pool."""

    def __init__(self) -> None:
        objects.check_object_layout()
        isa = runnable_isas()[-1]
        name = f"runtime for objects of {objects.DATA_OFFSET} bytes"
        symbols = LAUNCH_SYMBOL, FINGERPRINT_SYMBOL, POOL_SYMBOL
        self._library = code_cache.get(name, isa, symbols, lambda: build_runtime(isa)).library
        self._launch, self._fingerprint = (
            _MethodDef(symbol.encode(), self._library.address(symbol), _METH_FASTCALL, None)
            for symbol in (LAUNCH_SYMBOL, FINGERPRINT_SYMBOL)
        )
        self.fingerprint = _new_builtin(ctypes.addressof(self._fingerprint), self, None)
        self._pool = (ctypes.c_uint64 * (POOL_BYTES // 8)).from_address(self._library.address(POOL_SYMBOL))
        self._has_met_torch = False

        libc, workspace_key = ctypes.CDLL(None), ctypes.c_uint64()
        if libc.pthread_key_create(ctypes.byref(workspace_key), libc.free):
            raise MemoryError("the process has no thread-local storage key left")
        self._pool[Pool.WORKSPACE_KEY] = workspace_key.value
        self._pool[Pool.INT_TYPE] = id(int)
        self._pool[Pool.ARRAY_TYPE] = id(np.ndarray)
        self._pool[Pool.NONE] = id(None)
        self._refuse_index = _refuse_index  # held for as long as its address is
        self._pool[Pool.REFUSE_INDEX] = id(_refuse_index)
        self._pool[Pool.THREADS] = thread_count()
        if host.openmp_binds_threads():
            self._free_workers(libc)
        # Workers are inside this code until the process ends, so not even finalisation may unload it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def bind(self, record: NDArray) -> Callable[..., object]:
        """The launcher for one program. It keeps `record` alive."""
        self._adopt_openmp()
        launch: Callable[..., object] = _new_builtin(ctypes.addressof(self._launch), record, None)
        return launch

    def set_thread_count(self, count: int) -> None:
        self._pool[Pool.THREADS] = count

    def _adopt_openmp(self) -> None:
        """Find the OpenMP that torch is linked to, if it is imported and has one."""
        extension = sys.modules.get("torch._C")
        if extension is None or self._has_met_torch:
            return
        self._has_met_torch = True
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(extension.__file__)
            self._pool[Pool.OPENMP_THREAD_NUMBER] = _address(library.omp_get_thread_num)
            self._pool[Pool.TORCH_THREADS] = _address(library[_TORCH_THREADS_SYMBOL])
            # The parent may have used OpenMP before this module was even imported.
            if not (_is_child or host.was_forked()):
                self._pool[Pool.OPENMP_PARALLEL] = _address(library.GOMP_parallel)

    def _free_workers(self, libc: ctypes.CDLL) -> None:
        """Let them run on any core. They would inherit the one that OpenMP has bound the caller to."""
        cores = host.usable_cores()
        mask = sum(1 << core for core in cores).to_bytes(8 * (max(cores) // 64 + 1), "little")
        self._attributes = (ctypes.c_uint64 * 16)()  # more than any pthread_attr_t
        libc.pthread_attr_init(self._attributes)
        libc.pthread_attr_setaffinity_np(self._attributes, ctypes.c_size_t(len(mask)), mask)
        self._pool[Pool.WORKER_ATTRIBUTES] = ctypes.addressof(self._attributes)

    def forget_threads(self) -> None:
        """A forked child has no workers, and OpenMP would wait for its own for ever."""
        self._pool[Pool.OPENMP_PARALLEL] = 0
        ctypes.memset(ctypes.addressof(self._pool) + 8 * Pool.BUSY, 0, POOL_BYTES - 8 * Pool.BUSY)


_lock = threading.Lock()
_runtime: Runtime | None = None
# Native from the first CPU kernel on. It is only a shortcut, and not worth loading the runtime for.
fingerprint: Callable[..., bytes | None] = lambda *arrays: None  # noqa: E731
_chosen_thread_count: int | None = None
_default_thread_count = cache(host.default_thread_count)
_is_child = False


def _start_child() -> None:
    global _is_child
    _is_child = True
    if _runtime is not None:
        _runtime.forget_threads()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_start_child)


def runtime() -> Runtime:
    global _runtime, fingerprint
    with _lock:
        _runtime = _runtime or Runtime()
        fingerprint = _runtime.fingerprint
        return _runtime


def thread_count() -> int:
    return _chosen_thread_count or _default_thread_count()


def set_thread_count(count: int) -> None:
    global _chosen_thread_count
    with _lock:
        _chosen_thread_count = count
        if _runtime is not None:
            _runtime.set_thread_count(count)
