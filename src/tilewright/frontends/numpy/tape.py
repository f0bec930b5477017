"""The Python that runs around a trace's kernels on each call, recorded a line at a time.

A tape reads state, computes scalars, and checks that all that the trace relied on is as it was. It is
compiled to one straight-line function, in which a line costs some 20 ns. Only our own templates become
source text: the user's names and values are bound as constants.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple


@dataclass(eq=False, slots=True)
class Slot:
    """A variable of the tape. `value` is what it holds in the call being traced.

    `path` says how it is reached, so it is equal for the same attribute or item in another trace.
    """

    name: str
    path: Hashable
    value: Any = None
    is_constant: bool = False


class Miss(NamedTuple):
    """The guard that failed, and what it found. Calls that miss alike may well share another trace."""

    line: int
    found: Hashable


class Tape:
    """A template is an expression with `{}` for each operand. Operands other than slots are constants."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = [Slot(f"a{i}", i, value) for i, value in enumerate(arguments)]
        self._lines: list[str] = []
        self._constants: dict[int, Slot] = {}
        self._slots: dict[str, Slot] = {}  # by expression
        self._guarded: set[str] = set()

    def constant(self, value: object) -> Slot:
        if id(value) not in self._constants:
            path = value if type(value) in (str, int) else ("object", id(value))
            self._constants[id(value)] = Slot(f"c{len(self._constants)}", path, value, is_constant=True)
        return self._constants[id(value)]

    def _spell(self, template: str, operands: Sequence[object]) -> tuple[str, list[Slot]]:
        slots = [x if type(x) is Slot else self.constant(x) for x in operands]
        return template.format(*(slot.name for slot in slots)), slots

    def emit(self, template: str, *operands: object) -> Slot:
        """A line that is not run now, such as one with an effect."""
        text, slots = self._spell(template, operands)
        slot = Slot(f"v{len(self._lines)}", (template, *(x.path for x in slots)))
        self._lines.append(f"{slot.name} = {text}")
        return slot

    def read(self, template: str, *operands: object) -> Slot:
        """A line without effects, which is also run now."""
        text, slots = self._spell(template, operands)
        if text not in self._slots:
            value = _evaluate(template, slots)
            self._slots[text] = self.emit(template, *slots)
            self._slots[text].value = value
        return self._slots[text]

    def call(self, function: Callable[..., object], *operands: object) -> Slot:
        return self.read("{}(" + "{}, " * len(operands) + ")", function, *operands)

    def require_same(self, template: str, *operands: object) -> None:
        """The trace holds only while this expression gives the very object that it gives now."""
        self._require("is not", "id(found)", template, operands)

    def require_equal(self, template: str, *operands: object) -> None:
        self._require("!=", "found", template, operands)

    def require_value(self, slot: Slot) -> None:
        """As equality, but 1 is not 1.0, 0.0 is not -0.0, and a NaN is itself."""
        value = slot.value
        is_deceptive = is_float(value) and (value == 0 or value != value)
        self.require_same("type({})", slot)
        self.require_equal("repr({})" if is_deceptive else "{}", slot)

    def _require(self, differs: str, found: str, template: str, operands: Sequence[object]) -> None:
        text, slots = self._spell(template, operands)
        is_certain = template in ("{}", "type({})", "repr({})") and slots[0].is_constant
        if not is_certain and text not in self._guarded:
            self._guarded.add(text)
            expected = self.constant(_evaluate(template, slots)).name
            miss = f"Miss({len(self._lines)}, {found})"
            self._lines.append(f"if (found := {text}) {differs} {expected}: return {miss}")

    def compile(self, *results: Slot | Sequence[Slot], may_miss: bool = True) -> Callable[..., Any]:
        """A function of the tape's arguments that gives these slots, with tuples for sequences, or a `Miss`.

        An exception is a miss too: tracing again will raise it from the user's own line.
        """
        returned = (x.name if type(x) is Slot else f"({_listed(x)})" for x in results)  # type: ignore[arg-type]
        body = [*self._lines, "return " + ", ".join(returned)]
        if may_miss:
            body = ["try:", *(f" {line}" for line in body), "except Exception: return Miss(-1, None)"]
        namespace = {slot.name: slot.value for slot in self._constants.values()} | {"Miss": Miss}
        source = "\n ".join([f"def replay({_listed(self.arguments)}):", *body])
        exec(compile(source, "<tape>", "exec"), namespace)
        replay: Callable[..., Any] = namespace.pop("replay")
        return replay

    def release(self) -> None:
        """Let go of the traced call's values, which cycles among its stand-ins would otherwise keep alive."""
        for slot in (*self.arguments, *self._slots.values()):
            slot.value = None


def is_float(value: object) -> bool:
    return isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", None) == "f"


def _listed(slots: Sequence[Slot]) -> str:
    return "".join(f"{slot.name}, " for slot in slots)


def _evaluate(template: str, slots: Sequence[Slot]) -> object:
    return _as_function(template, len(slots))(*(slot.value for slot in slots))


@cache
def _as_function(template: str, count: int) -> Callable[..., object]:
    names = [f"x{i}" for i in range(count)]
    function: Callable[..., object] = eval(f"lambda {', '.join(names)}: {template.format(*names)}", {})
    return function
