"""A saved plan may hold chains, maps and packed factors. It runs anywhere that they do, or is refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
from product_support import floats, widened
from support import assert_close

import tilewright as tw
from tilewright.compiler.targets import backend_for
from tilewright.cpu.isa import runnable_isas
from tilewright.ir import stored
from tilewright.ir.backend import Options

WEIGHTS = floats((48, 32), (64, 48), 64)


def block(x, first, second, bias):
    hidden = np.maximum(x @ first.T, 0)
    return (tw.attention(hidden, hidden, hidden, causal=True) * 0.5) @ second.T + bias


def test_a_saved_plan_runs_on_another_instruction_set(tmp_path, plan_for):
    weights = tw.quantize(WEIGHTS[0], "int4"), tw.constant(WEIGHTS[1]), WEIGHTS[2]
    plan = tw.plan(tw.fuse(lambda x: block(x, *weights)), tw.spec((tw.dim("n", max=99), 32), "float32"))
    assert len(plan.kernels) == 3
    plan.save(tmp_path / "block")
    plan_for(runnable_isas()[-1])
    loaded = tw.load(tmp_path / "block")
    for x in floats((1, 32), (37, 32)):
        assert_close(loaded(x), block(*widened([x, *weights])))


def program_of(function, *shapes):
    return tw.plan(tw.fuse(function), *floats(*shapes))._schedule.program


FUSED = {
    "chain": lambda a, b: tw.attention(a, b, b),
    "epilogue": lambda a, b: np.maximum(a @ b, b),
    "prologue": lambda a, b: (a * b) @ b,
    "packed": lambda a, b, w=tw.constant(np.ones((32, 64), np.float32)): a @ w,  # noqa: B008
}


@pytest.mark.parametrize("name", FUSED)
def test_ascend_takes_all_but_packed_weights(name):
    program, backend = program_of(FUSED[name], (32, 32), (32, 32)), backend_for("ascend950")
    if name == "packed":
        with pytest.raises(tw.UnsupportedError, match="packed for the CPU"):
            backend.stage(program, Options())
    else:
        assert len(backend.plan(backend.stage(program, Options()), Options()).kernels) == 1


def test_the_cpu_refuses_a_prologue_that_it_would_get_wrong():
    program = program_of(FUSED["prologue"], (32, 32), (32, 32))
    out, a, *others = (step := program.steps[0]).views
    repeated = replace(step, views=(out, a._replace(strides=(0, 4)), *others))
    with pytest.raises(tw.UnsupportedError, match="prologue"):
        backend_for("cpu").plan(replace(program, steps=(repeated,)), Options())


@pytest.mark.parametrize("name", FUSED)
def test_no_view_can_grow_or_move(name):
    program = program_of(FUSED[name], (32, 32), (32, 32))
    text = json.dumps(stored.to_json(program))
    for operand, view in enumerate(program.steps[0].views):
        longer = ([*view.shape[:-2], view.shape[-2] + x, view.shape[-1] + 1 - x] for x in (0, 1))
        for change in ({"offset_bytes": 4}, *({"shape": shape} for shape in longer)):
            (data := json.loads(text))["steps"][0]["views"][operand] |= change
            with pytest.raises(ValueError, match="damaged"):
                stored.from_json(data, program.weights)
