"""Programs survive JSON, and the verifier refuses those that break a rule."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import sample

import tilewright as tw
from tilewright.compiler.targets import backend_for
from tilewright.ir import stored
from tilewright.ir.backend import FUSIONS, OPTIMISATIONS, Options
from tilewright.ir.mapreduce import Level
from tilewright.ir.ops import Op
from tilewright.ir.program import Role
from tilewright.ir.verify import verify_program
from tools.generated_code import cases

TABLE = np.arange(24, dtype=np.float32).reshape(6, 4)


def indexing(x, rows):
    y = np.maximum(x + TABLE[rows], -np.inf).cumsum(0) * -0.0
    np.add.at(y, rows, y.argmax(1)[:, None])
    return y


CASES = [*cases(), ("indexing", tw.fuse(indexing), (tw.spec((9, 4), "float32"), tw.spec(9, "int32")), {})]
PLANS = [(case, "cpu") for case in CASES] + sample([(case, "ascend950") for case in CASES[:-2]], 6)


def program_of(plan):
    return plan._schedule.program


@pytest.mark.parametrize(("case", "target"), PLANS, ids=[f"{case[0]}-{target}" for case, target in PLANS])
def test_a_program_comes_back_from_json_and_plans_to_the_same_code(case, target):
    _, op, args, kwargs = case
    plan = tw.plan(op, *args, target=target, **kwargs)
    program, backend = program_of(plan), backend_for(target)
    text = json.dumps(stored.to_json(program), allow_nan=False)
    restored = stored.from_json(json.loads(text), program.weights)
    assert restored == program
    schedule = backend.plan(restored, Options())
    assert [(x.template, x.tiling) for x in schedule.kernels] == [
        (x.template, x.tiling) for x in plan.kernels
    ]
    if backend.is_host:  # a routine is the key of its code
        assert [getattr(x, "stages", None) for x in schedule.kernels] == [
            getattr(x, "stages", None) for x in plan.kernels
        ]
    else:
        assert [str(x.launch.program) for x in schedule.kernels] == [
            str(x.launch.program) for x in plan.kernels
        ]


@pytest.fixture(scope="module")
def program():
    """A product, a softmax in place, and a product."""
    attend = tw.fuse(lambda q, k: tw.softmax(q @ k.T) @ k @ k.T, disable=OPTIMISATIONS + FUSIONS)
    return program_of(tw.plan(attend, tw.spec((20, 8), "float32"), tw.spec((30, 8), "float32")))


def with_step(program, number, **changes):
    steps = list(program.steps)
    steps[number] = replace(steps[number], **changes)
    return replace(program, steps=tuple(steps))


def with_view(program, number, operand, **changes):
    views = list(program.steps[number].views)
    views[operand] = views[operand]._replace(**changes)
    return with_step(program, number, views=tuple(views))


def with_value(program, op, **changes):
    return with_step(
        program, 1, body=tuple(x._replace(**changes) if x.op is op else x for x in program.steps[1].body)
    )


def crowded(program):
    buffers = (x._replace(offset_bytes=0) if x.role is Role.TEMPORARY else x for x in program.buffers)
    return replace(program, buffers=tuple(buffers))


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda p: with_view(p, 0, 1, offset_bytes=4), "leaves its buffer"),
        (lambda p: with_view(p, 0, 1, strides=(-32, 4)), "leaves its buffer"),
        (lambda p: with_view(p, 0, 0, buffer=99), "no buffer #99"),
        (lambda p: with_view(p, 0, 0, buffer=1, strides=(4, 4)), "its role is input"),
        (lambda p: with_view(p, 0, 2, shape=(7, 30)), "do not multiply"),
        (lambda p: replace(p, steps=p.steps[1:]), "read before it is written"),
        (lambda p: replace(p, steps=p.steps[:-1]), "never written"),
        (lambda p: with_value(p, Op.EXP, args=(99,)), "uses a later value"),
        (lambda p: with_value(p, Op.EXP, level=Level.ROW), "mixes levels"),
        (lambda p: with_value(p, Op.EXP, dtype=np.dtype("float64")), "mixes dtypes"),
        (lambda p: with_value(p, Op.LOAD, slot=0), "names no view that is read"),
        (lambda p: replace(p, arena_bytes=64), "leaves the arena"),
        (crowded, "share memory while both are live"),
    ],
)
def test_a_program_that_breaks_a_rule_is_refused(program, spoil, rule):
    verify_program(program, "as planned")
    with pytest.raises(tw.InternalError, match=rule):
        verify_program(spoil(program), "when spoilt")
    with pytest.raises(ValueError, match=rule):
        stored.from_json(stored.to_json(spoil(program)), {})
