"""From a call's layouts to its executable: one made for those very sizes, or one for a range of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.compiler.cache import CacheTable
from tilewright.compiler.family import Family, Sizes
from tilewright.compiler.generalising import Generaliser
from tilewright.compiler.pipeline import FrontEnd, compile_request
from tilewright.compiler.request import Request
from tilewright.compiler.targets import backend_for
from tilewright.ir.backend import Options
from tilewright.ir.errors import ArgumentTypeError, Error, InternalError
from tilewright.ir.sizes import Pattern
from tilewright.runtime.arrays import Array, Handle, is_tensor, key_of
from tilewright.runtime.executable import Executable

# The target, the structural arguments, the number of outs, and then what `take_in` says of the arrays.
Key = tuple[Any, ...]

_MAX_FAMILIES = 16
_REPEATS_TO_SPECIALISE = 16


class _Known(NamedTuple):
    pattern: Pattern  # of its calls' keys
    family: Family | None  # None if it has turned out to need fixed sizes
    as_tensor: bool


class CallSite:
    """The executables of one front end. Sizes that vary get a family, and those that stay their own plan."""

    def __init__(self, front_end: FrontEnd, *, has_sized_statics: bool = False) -> None:
        self._front_end = front_end
        self._has_sized_statics = has_sized_statics
        self._fixed = CacheTable[Executable]()
        self._general = CacheTable[list[_Known]]()  # by the length of their keys
        self._generaliser = Generaliser()
        self._streak: tuple[Sizes, int] = (), 0

    def forget(self) -> None:
        self._fixed.clear()
        self._general.clear()

    def is_plain(self, key: Key, executable: Executable) -> bool:
        """Whether it is the one for these very sizes, and for arrays that share no memory."""
        return executable is self._fixed.get(key)

    def find(
        self,
        key: Key,
        arrays: Sequence[Array],
        handles: Sequence[Handle],
        describe: Callable[[], Request],
        options: Options,
    ) -> tuple[Executable, Sizes]:
        """What may run on these arrays, and the sizes to give it. Its destinations have been checked."""
        try:
            executable = self._fixed.get(key)
        except TypeError as error:
            raise ArgumentTypeError(
                "an argument that is not an array or a number selects the plan, so it must be hashable "
                f"({error})"
            ) from None
        sizes: Sizes = ()
        if executable is None:
            known, sizes = self._match(key) or self._learn(key, arrays, describe(), options) or (None, ())
            if known is None or (executable := self._member(known, sizes, key)) is None:
                executable, sizes = (
                    self._fixed.remember(key, self._build(key, arrays, describe(), options)),
                    (),
                )
        if executable.writes_arguments and (
            aliases := executable.claim(arrays, handles, len(arrays) - key[2], sizes)
        ):
            if (safe := self._fixed.get((key, aliases))) is None:
                request = replace(describe(), aliases=aliases)
                safe = self._fixed.remember((key, aliases), self._build(key, arrays, request, options))
            return safe, ()
        return executable, sizes

    def _build(self, key: Key, arrays: Sequence[Array], request: Request, options: Options) -> Executable:
        compiled = compile_request(self._front_end, request, backend_for(key[0], request.npu), options)
        return compiled.executable(as_tensor=_gives_tensors(arrays, request), npu=request.npu)

    def _match(self, key: Key) -> tuple[_Known, Sizes] | None:
        for known in self._general.get(len(key), ()):
            if sizes := known.pattern.match(key):
                return known, sizes
        return None

    def _learn(
        self, key: Key, arrays: Sequence[Array], request: Request, options: Options
    ) -> tuple[_Known, Sizes] | None:
        if (family := self._family_for(key, request, options)) is None:
            return None
        general = family.request
        layouts = zip(general.inputs + general.outs, arrays, strict=True)
        pattern = Pattern((key[0], general.statics, key[2], *(x for pair in layouts for x in key_of(*pair))))
        others = (known for known in self._general.get(len(key), ()) if known.family is not family)
        found = _Known(pattern, family, _gives_tensors(arrays, request))
        self._general.remember(len(key), [found, *others][:_MAX_FAMILIES])
        return self._match(key)

    def _family_for(self, key: Key, request: Request, options: Options) -> Family | None:
        statics, layouts = request.statics, request.inputs + request.outs
        fixed, sized = (None, statics) if self._has_sized_statics else (statics, ())
        if (proposal := self._generaliser.propose((key[0], fixed, key[2]), layouts, sized)) is None:
            return None
        (layouts, sized), count = proposal, len(request.inputs)
        statics = sized if self._has_sized_statics else statics
        general = replace(request, inputs=layouts[:count], outs=layouts[count:], statics=statics)
        return Family(self._front_end, general, backend_for(key[0], request.npu), options)

    def _member(self, known: _Known, sizes: Sizes, key: Key) -> Executable | None:
        self._streak = sizes, self._streak[1] + 1 if sizes == self._streak[0] else 0
        if known.family is None or self._streak[1] >= _REPEATS_TO_SPECIALISE:
            return None
        try:
            return known.family.at(sizes).executable(known.as_tensor)
        except InternalError:
            raise
        except Error:  # if the call itself is at fault, its own plan will say so, with its own numbers
            kept = self._general.get(len(key), [])
            kept[:] = (x._replace(family=None) if x is known else x for x in kept)
            return None


class DeclaredCallSite(CallSite):
    """Its families are those that the user's dimensions give, and they serve every call that they cover."""

    def __init__(self, front_end: FrontEnd, family_for: Callable[[Request], Family | None]) -> None:
        super().__init__(front_end)
        self._declared = family_for

    def _family_for(self, key: Key, request: Request, options: Options) -> Family | None:
        return self._declared(request)

    def _member(self, known: _Known, sizes: Sizes, key: Key) -> Executable | None:
        return known.family.at(sizes).executable(known.as_tensor) if known.family else None


def _gives_tensors(arrays: Sequence[Array], request: Request) -> bool:
    return bool(request.inputs) and is_tensor(arrays[0])
