"""Keeping `torch.compile` out of Tilewright's own code, at no cost to a call and without importing torch.

Dynamo takes over every Python frame below a compiled function, and would trace the compiler itself. It leaves
a function alone if that has two marks. One, on the function, makes a call of it a graph break. The other, on
its code, lets its frame and all those below run as plain Python. Only torch can set that one, so it may have
to wait until Dynamo is imported.
"""

import sys
from collections.abc import Iterable
from types import CodeType, FunctionType

_GRAPH_BREAK = {"_torchdynamo_disable": True, "_torchdynamo_disable_msg": "Tilewright compiles it itself"}

_unmarked: list[CodeType] = []


def hide_from_dynamo(entry_points: Iterable[object]) -> None:
    """Mark these functions, and the methods of these classes."""
    for entry in entry_points:
        for function in vars(entry).values() if isinstance(entry, type) else [entry]:
            if isinstance(function, FunctionType):
                vars(function).update(_GRAPH_BREAK)
                _unmarked.append(function.__code__)
    if "torch._dynamo" in sys.modules:
        _mark_code()


def _mark_code() -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    while _unmarked:
        frames.set_code_exec_strategy(_unmarked.pop(), frames._FrameExecStrategy(skip, skip))


class _ImportWatcher:
    """A finder that finds nothing, and so learns of each import without changing it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch._dynamo":
            _mark_code()


sys.meta_path.insert(0, _ImportWatcher())
