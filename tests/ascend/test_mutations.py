"""Take each wait and lock out of the shipped copy kernels in turn, and expect the simulator to say so."""

import dataclasses

import numpy as np
import pytest
from mixed_support import without

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.ir.program import Call, walk
from tilewright.ascend.language.isa.sync import Lock, PipeBarrier, SetFlag, Synchronisation, Unlock, WaitFlag

pytestmark = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])

# dtype, size and source strides of views that are made dense; between them they run every line of the kernel.
VIEWS = {
    "single_axis_copy": ("uint32", [2000], [[1]]),
    "single_axis_broadcast": ("uint64", [2000], [[0]]),
    "general fill": ("uint8", [4, 4200], [[1, 0]]),
    "general direct": ("uint32", [2, 1100], [[0, 1]]),
    "transpose": ("uint8", [40, 50], [[1, 40]]),
    "slice": ("uint16", [9, 300], [[301, 1]]),
    "linear": ("uint32", [500], [[2]]),
    "device_metadata": ("uint32", [6, 40], [[41, 1], [1, 6]]),
}


class Subject:
    def __init__(self, name, target):
        chip = asc.chip(target).derive(vector_cores=1, ub_bytes=1024)
        dtype, size, strides = VIEWS[name]
        dst, src = np.zeros(np.prod(size), dtype), np.zeros(4000, dtype)
        dense = [*size[1:], 1]
        self.calls = [
            [dst, *map(np.array, (size, dense, [0])), src, *map(np.array, (size, s, [0]))] for s in strides
        ]
        plan = tw.plan(tw.view_copy, *self.calls[0], target=chip, device_metadata=name == "device_metadata")
        assert plan.template == name.split()[0]
        (self.kernel,) = plan.kernels
        self.program = self.kernel.launch.program
        self.sync = [
            s
            for s in walk(self.program.body)
            if isinstance(s, Call) and isinstance(s.instruction, Synchronisation)
        ]

    def run_without(self, *doomed):
        program = dataclasses.replace(self.program, body=without(self.program.body, doomed))
        mutant = dataclasses.replace(self.kernel, launch=asc.Launch(program, 1, **self.kernel.launch.tiling))
        for dst, *written, src, size, stride, offset in self.calls:
            mutant.load()(dst, src, *written, size, stride, offset)

    def having(self, *kinds):
        return [call for call in self.sync if isinstance(call.instruction, kinds)]


@pytest.mark.parametrize("name", VIEWS)
def test_any_one_flag_or_mutex_call_is_missed(name, target):
    subject = Subject(name, target)
    subject.run_without()
    calls = subject.having(SetFlag, WaitFlag, Lock, Unlock)
    assert len(calls) >= 4
    for call in calls:
        with pytest.raises((asc.SyncError, asc.RaceError)):
            subject.run_without(call)


@pytest.mark.parametrize("name", [name for name in VIEWS if name != "device_metadata"])
def test_a_dependency_removed_whole_is_a_race(name, target):
    """With both halves gone, no flag or mutex is left unbalanced to give the fault away."""
    subject = Subject(name, target)
    dependencies = {}
    for call in subject.having(SetFlag, WaitFlag, Lock, Unlock):
        each = call.instruction
        key = (
            (each.source, each.destination)
            if isinstance(each, SetFlag | WaitFlag)
            else (each.pipe, each.id.key)
        )
        dependencies.setdefault(key, []).append(call)
    assert len(dependencies) >= 2
    if target == "ascend950" and subject.kernel.tiling.get("method") == "gather":
        # Not needed: the table is loaded first, so the lock on the first tile covers it too.
        _, table_id = next(iter(dependencies))
        dependencies = {key: calls for key, calls in dependencies.items() if key[1] != table_id}
    for calls in dependencies.values():
        with pytest.raises((asc.RaceError, asc.SyncError)):
            subject.run_without(*calls)


def test_barriers_between_vector_calls_are_needed(target):
    subject = Subject("transpose" if target == "ascend910b" else "device_metadata", target)
    with pytest.raises(asc.RaceError, match="does not order its own accesses"):
        subject.run_without(*subject.having(PipeBarrier))
