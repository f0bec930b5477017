"""What all kinds of work share. Each kind says what one launch computes, and nothing of how."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from tilewright.ir.view import View


@dataclass(frozen=True)
class Work:
    """A kernel is given the buffer of each view, those that it writes first, and then its scalars."""

    views: tuple[View, ...]
    scalars: tuple[int, ...] = field(default=(), kw_only=True)  # positions among the program's
    reason: str = field(default="", kw_only=True)  # why a pass has added this step
    notes: tuple[str, ...] = field(default=(), kw_only=True)  # what passes have done to it, or could not do

    @property
    def write_count(self) -> int:
        return 1

    @property
    def writes(self) -> tuple[View, ...]:
        return self.views[: self.write_count]

    @property
    def reads(self) -> tuple[View, ...]:
        return self.views[self.write_count :]

    @property
    def buffers(self) -> tuple[int, ...]:
        return tuple(view.buffer for view in self.views)

    @property
    def may_fail_half_done(self) -> bool:
        """Whether it finds a bad index only as it goes."""
        return any(view.indirect for view in self.reads)

    def runs_in_place(self, written: int, read: int) -> bool:
        """Whether the results are the same if these two operands' buffers are one."""
        return False

    def may_overwrite(self, read: int, written: int) -> bool:
        """Whether the results are the same if these two buffers are one."""
        buffers = self.buffers
        readers = (operand for operand, buffer in enumerate(buffers) if buffer == read)
        return buffers.count(written) == 1 and all(
            self.runs_in_place(buffers.index(written), operand) for operand in readers
        )

    def noted(self, note: object) -> Self:
        return replace(self, notes=(*self.notes, str(note)))

    def renamed(self, new_number: Callable[[int], int]) -> Self:
        """The same work on other buffers."""
        return replace(self, views=tuple(x._replace(buffer=new_number(x.buffer)) for x in self.views))

    @cached_property
    def in_isolation(self) -> Self:
        """Kept, since each range of sizes asks again."""
        return self.as_kernel_sees_it()

    def as_kernel_sees_it(self) -> Self:
        """With buffers and scalars numbered as they are passed, so that like steps of a program are equal."""
        views = tuple(view._replace(buffer=operand) for operand, view in enumerate(self.views))
        return replace(self, views=views, scalars=tuple(range(len(self.scalars))))
