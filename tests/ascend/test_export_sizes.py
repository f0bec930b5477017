"""One exported project for a range of sizes."""

import itertools
import pickle
import subprocess

import host_model
import numpy as np
import pytest
from support import assert_close, random_floats, sample

import tilewright as tw
from tilewright.compiler.covering import covering

M, N = tw.dim("m", max=40), tw.dim("n", min=2, max=300)
DRIVER = """
#include <cstdio>
#include <cstdlib>
#include <vector>
#include "op_launch.h"

int main(int, char** argv)
{
    const int64_t m = atoll(argv[1]), n = atoll(argv[2]), size = op_workspace_bytes(m, n);
    if (size < 0) {
        return op_launch(nullptr, nullptr, m, n, nullptr, nullptr) == 100000 ? 3 : 4;
    }
    std::vector<float> x(m * n), y(m * n);
    std::vector<char> workspace(size);
    if (fread(x.data(), 4, x.size(), stdin) != x.size() || op_prepare(workspace.data())) {
        return 5;
    }
    const int error = op_launch(x.data(), y.data(), m, n, workspace.data(), nullptr);
    fwrite(y.data(), 4, y.size(), stdout);
    return error;
}
"""


def centred_twice(x, gain):
    x = x - x.mean(0)
    return (x - x.max(1, keepdims=True)) * gain


@pytest.mark.parametrize("target", sample(["ascend950", "ascend910b"], 1))
def test_a_launcher_takes_its_sizes_and_refuses_others(target, tmp_path):
    plan = tw.plan(tw.fuse(centred_twice), tw.spec((M, N), "float32"), gain=1.0, target=target).with_ranges(2)
    assert len(plan.kernels) > 1
    plan.export(tmp_path, [random_floats((7, 33), "f4")], {"gain": 3.0}, name="op")
    host_model.passes(tmp_path)
    (tmp_path / "main.cpp").write_text(DRIVER)
    host_model.build(tmp_path)

    def run(m, n, data=b""):
        command = [tmp_path / "check", str(m), str(n)]
        return subprocess.run(
            command, input=data, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
        )

    for shape in itertools.product([1, 2, 9, 40], [2, 31, 64, 300]):
        x = random_floats(shape, "f4")
        result = run(*shape, x.tobytes())
        assert result.returncode == 0, result.stderr
        assert_close(np.frombuffer(result.stdout, "f4").reshape(shape), centred_twice(x.astype("f8"), 3))
    for shape in [(0, 5), (41, 5), (5, 1), (5, 301), (-1, -1), (2**62, 2**62)]:
        assert run(*shape).returncode == 3
    host_model.compiler(
        "-std=c99",
        "-pedantic-errors",
        "-fsyntax-only",
        f"-I{tmp_path}",
        "-x",
        "c",
        text='#include "op_launch.h"\n',
    )


def branching(x):
    m, n = x.shape
    return x + (1 if m == n else 2 if n % 16 == 0 else 3 if m * n > 5000 else 4 if n == 77 else 5)


def test_the_plans_that_are_made_beforehand_leave_no_gap():
    family = tw.plan(tw.fuse(branching), tw.spec((M, N), "float32")).with_ranges(1)._family
    regions = [member.region for _, member in covering(family, lambda sizes: True)]
    for sizes in itertools.product(range(1, 41), range(2, 301)):
        assert sum(region.holds(sizes) for region in regions) == 1, sizes


@pytest.mark.parametrize("count", [1, 2, 7, 64, 10_000])
def test_a_plan_can_have_fewer_ranges(count):
    plan = tw.plan(tw.contiguous, tw.spec((tw.dim("m"), N), "int8")).with_ranges(count)
    for twin in (plan, pickle.loads(pickle.dumps(plan))):
        rows, columns = twin._family.ranges()
        assert min(count, 80) // 2 < (len(rows) - 1) * len(columns) <= count
        for own, dim in zip((rows, columns), twin._family.dims, strict=True):
            assert [x.low for x in own] == [dim.min, *(x.high + 1 for x in own[:-1])]
            assert own[-1].high == dim.max
    x = np.arange(5 * 299).astype("int8").reshape(5, 299)
    np.testing.assert_array_equal(plan(x), x)
    with pytest.raises(tw.ArgumentError, match="at least 1 range"):
        plan.with_ranges(0)


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
def test_the_cores_choose_the_boxes_of_a_very_wide_range(target):
    m, n = tw.dim("m", min=2, max=5000), tw.dim("n", min=2, max=5000)
    plan = tw.plan(tw.contiguous, tw.spec((m, n), "float16", (2, 2 * m)), target=target).with_ranges(1)
    assert plan.tiling["method"] == "on_core"
    x = random_floats((70, 33), "f2").T
    np.testing.assert_array_equal(plan(x), x)
    exact = tw.plan(tw.contiguous, tw.spec((2000, 3000), "float16", (2, 4000)), target=target)
    assert plan.profile(m=2000, n=3000).time_us < 2 * exact.profile().time_us


def test_a_result_whose_formula_changes_is_refused(tmp_path):
    shorten = tw.fuse(lambda x: x[1:] * 2 if len(x) > 20 else x * 2)
    plan = tw.plan(shorten, tw.spec(tw.dim("n", min=17, max=32), "float32"), target="ascend950")
    with pytest.raises(tw.UnsupportedError, match="by one formula"):
        plan.export(tmp_path)
    assert not any(tmp_path.iterdir())
