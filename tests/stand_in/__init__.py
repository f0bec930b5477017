"""A process in which torch_npu and CANN's compiler are the stand-ins of this folder."""

import contextlib
import functools
import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import host_model

HERE = Path(__file__).parent


@contextlib.contextmanager
def machine(folder):
    """Gives a function that calls a test file's own function there, by name."""
    model, log = folder / "model.so", folder / "builds"
    sources = "".join(f'#include "{path}"\n' for path in sorted(host_model.HERE.glob("*.cpp")))
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", f"-I{host_model.HERE / 'include'}"]
    host_model.compiler(*flags, "-o", model, "-x", "c++", text=sources)
    log.touch()
    environment = {
        "ASCEND_HOME_PATH": str(HERE),
        "STAND_IN_MODEL": str(model),
        "STAND_IN_LOG": str(log),
        "TILEWRIGHT_CACHE_DIR": str(folder / "cache"),
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (environment,)) as pool:
        yield lambda *call: pool.submit(_call, *call).result()


def _start(environment):
    os.environ.update(environment)
    sys.path.append(str(HERE))


_definitions = functools.cache(runpy.run_path)


def _call(path, name, arguments):
    import torch_npu

    try:
        _definitions(path)[name].__wrapped__(torch_npu, **arguments)
    except BaseException as error:  # pytest's own failures cannot be pickled
        raise AssertionError(f"{type(error).__name__}: {error}") from error


def on_an_npu(body):
    """Makes a test run there. Its parameter `torch_npu` names a `machine` fixture, and gets the module."""

    @functools.wraps(body)
    def test(torch_npu, **arguments):
        torch_npu(body.__code__.co_filename, body.__name__, arguments)

    return test
