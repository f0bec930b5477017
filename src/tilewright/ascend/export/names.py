"""Identifiers for C and C++, whatever the user called a function or a variable."""

from __future__ import annotations

import re
from collections.abc import Iterable

_MAX_PROJECT_NAME = 48
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
    co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct
    switch template this thread_local throw true try typedef typeid typename typeof union unsigned using
    virtual void volatile while xor xor_eq
"""
_MACROS = "assert errno i386 linux math_errhandling stderr stdin stdout unix"
_ASCEND_C = "asc_vf_call block_idx block_num callParams half sub_block_idx sub_block_num"
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS} {_ASCEND_C}".split())


def project_name(text: str) -> str:
    """A prefix for symbols and file names. It never stands alone, so it may be a keyword."""
    name = "_".join(re.findall("[a-z0-9]+", text.lower()))[:_MAX_PROJECT_NAME].rstrip("_")
    return name if name[:1].isalpha() else f"op_{name}".rstrip("_")


def identifier(text: str) -> str:
    """What C can keep of a user's name for an array, which may be nothing."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))[:_MAX_PROJECT_NAME].rstrip("_")


def camel_case(name: str) -> str:
    """Underscores before digits stay, so that different names stay different."""
    return re.sub("(?:^|_)([a-z])", lambda match: match[1].upper(), name)


def _is_usable(name: str) -> bool:
    """Ascend C's own functions, types and macros start with a capital or an underscore, or end in _t."""
    looks_local = name[0].islower() or (len(name) == 1 and name.isalpha())
    return looks_local and not name.endswith("_t") and name not in _RESERVED


class Namespace:
    """The identifiers of one scope. A name that C can take as it is stays as it is."""

    def __init__(self, names: Iterable[str] = (), *, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._identifiers = {name: name for name in names if _is_usable(name) and name not in self._taken}
        self._taken.update(self._identifiers)

    def __getitem__(self, name: str) -> str:
        """The identifier of a name: the same each time."""
        if name not in self._identifiers:
            self._identifiers[name] = self.fresh(name.replace(".", "_"))
        return self._identifiers[name]

    def fresh(self, wish: str) -> str:
        """An identifier that nothing else has."""
        stem = wish if _is_usable(wish) else f"v_{wish.strip('_')}".removesuffix("_t")
        identifier, number = stem, 1
        while identifier in self._taken:
            number += 1
            identifier = f"{stem}_{number}"
        self._taken.add(identifier)
        return identifier
