"""Take each cross-core wait out of the mixed templates. The simulator and the host model must object."""

import dataclasses
import itertools
import re

import host_model
import numpy as np
import pytest
from mixed_support import (
    TILES,
    arrays,
    reference,
    small,
    w8a8,
    w8a8_case,
    weight_only,
    weight_only_case,
    without,
)

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.ir.program import Call, walk
from tilewright.ascend.language.isa.cross_core import CrossCoreFlag, CrossCoreWaitFlag, SyncAll

pytestmark = [
    pytest.mark.parametrize("target", ["ascend950", "ascend910b"]),
    pytest.mark.parametrize("name", ["epilogue", "prologue", "flash"]),
]


def subject(name, target):
    """Each goes round every ring of its template, so that every wait is reached."""
    if name == "flash":
        args = arrays((2, 3, 16), *[(1, 450 if target == "ascend950" else 710, 16)] * 2)
        tiling = {"tile_n": 64, "key_splits": 2}
        plan = tw.plan(tw.attention, *args, causal=True, target=small(target), tiling=tiling)
        return plan, args, reference(*args, causal=True)
    function, (args, expected) = (
        (w8a8, w8a8_case()) if name == "epilogue" else (weight_only, weight_only_case())
    )
    tiling = TILES if name == "epilogue" else {"base_n": 32, "l1_k": 64}
    return tw.plan(function, *args, target=small(target), tiling=tiling), args, expected


def run_without(plan, *doomed):
    (kernel,) = plan.kernels
    launch = kernel.launch
    program = dataclasses.replace(launch.program, body=without(launch.program.body, doomed))
    places = launch.binding.places
    # Order does not depend on the data.
    zeros = [np.zeros(places[x].size_bytes // x.dtype.itemsize, x.dtype) for x in program.tensors]
    asc.Launch(program, launch.blocks, **launch.tiling).run(*zeros)


def calls(plan, *kinds):
    body = plan.kernels[0].launch.program.body
    return [each for each in walk(body) if isinstance(each, Call) and isinstance(each.instruction, kinds)]


def test_the_simulator_misses_any_one_wait(name, target):
    plan, *_ = subject(name, target)
    run_without(plan)
    waits = calls(plan, CrossCoreWaitFlag, SyncAll)
    assert len(waits) == (3 if name != "flash" else 9 if target == "ascend950" else 5)
    for wait in waits:
        with pytest.raises((asc.RaceError, asc.SyncError, asc.UninitializedError)):
            run_without(plan, wait)


def test_a_flag_removed_whole_is_a_race(name, target):
    """With its sets gone too, no counter is left unbalanced to give the fault away."""
    plan, *_ = subject(name, target)
    flags = calls(plan, CrossCoreFlag)
    for flag in {call.instruction.id for call in flags}:
        with pytest.raises((asc.RaceError, asc.UninitializedError)):
            run_without(plan, *(call for call in flags if call.instruction.id == flag))


def test_the_host_model_misses_any_one_wait(name, target, tmp_path, monkeypatch):
    """One build serves all: the variable SKIPPED names the wait to leave out."""
    plan, args, expected = subject(name, target)
    project = plan.export(tmp_path, args, expected=expected)
    (source,), numbers = project.glob("*.asc"), itertools.count(1)
    guard = 'if (std::atoi(std::getenv("SKIPPED")) != {}) '
    text = re.sub(
        r"(?=CrossCoreWaitFlag<|SyncAll<)", lambda _: guard.format(next(numbers)), source.read_text()
    )
    source.write_text(f"#include <cstdlib>\n{text}")
    monkeypatch.setenv("SKIPPED", "0")
    host_model.passes(project)
    for number in range(1, next(numbers)):
        monkeypatch.setenv("SKIPPED", str(number))
        assert host_model.run(project).returncode, f"wait {number} is not missed"
