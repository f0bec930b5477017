"""The exported project: its files, its names, its host program, and a user's own tile program."""

import itertools
import re

import host_model
import numpy as np
import pytest
from support import BFLOAT16, random_floats

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.ir.expr import labelled

CHIPS = ["ascend950", "ascend910b"]
both_chips = pytest.mark.parametrize("target", CHIPS)
X = np.arange(6000, dtype=np.float32).reshape(60, 100).T


def transposing(target="ascend950"):
    return tw.plan(tw.contiguous, X, target=target)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def doubling(
    target, dtype="float32", *, name="double", names=("n", "x", "y", "tile", "i", "count"), **options
):
    """y = 2x, in tiles of 64 elements."""
    with asc.Builder(name, target) as k:
        n = k.param(names[0])
        x, y = k.input(names[1], dtype, n, bypass_l2=True), k.output(names[2], dtype, n)
        tile = k.buffer(names[3], dtype, asc.minimum(n, 64), slots=2)
        with k.loop(names[4], k.block_index, asc.ceil_div(n, 64), k.block_count) as i:
            slot, count = tile.slot(i // k.block_count), k.let(names[5], asc.minimum(64, n - i * 64))
            asc.data_copy_pad(slot, x[i * 64], count * x.dtype.itemsize)
            asc.muls(slot, slot, 2.0, count)
            asc.data_copy_pad(y[i * 64], slot, count * x.dtype.itemsize)
    return k.build(**options)


def export_doubling(program, folder, n=1000, blocks=2, **options):
    x = random_floats(n, program.tensors[0].dtype)
    launch = asc.Launch(program, blocks, **{program.params[0].name: n})
    return launch.export(folder, (x, np.zeros_like(x)), expected=x + x, **options)


@both_chips
def test_the_source_is_a_whole_kernel_without_sizes(target, tmp_path):
    source = transposing(target).source()
    others = [tw.plan(tw.contiguous, tw.spec((n, 999), "f4", (4, 4 * n)), target=target) for n in (700, 5001)]
    assert others[0].source() == others[1].source()
    assert re.search(r"__global__ __vector__ void \w+\([^)]*TilingData tiling\)\n{\n    InitSocState", source)
    assert ("Mutex::Lock" in source, "SetFlag" in source) == (target == "ascend950", target != "ascend950")
    assert max(map(len, source.splitlines())) <= 110
    host_model.compile_kernels(source)
    exported = (transposing(target).export(tmp_path) / "contiguous_kernels.asc").read_text()
    assert source.endswith(exported.partition("using namespace AscendC;")[2])


@pytest.mark.parametrize(("target", "architecture"), [(CHIPS[0], "dav-3510"), (CHIPS[1], "dav-2201")])
def test_the_cmake_file_builds_every_source_for_the_chip(target, architecture, tmp_path):
    cmake = (transposing(target).export(tmp_path / "new" / "folder") / "CMakeLists.txt").read_text()
    assert cmake.index(f'"{architecture}"') < cmake.index("find_package(ASC") < cmake.index("project(")
    sources = {path.name for path in tmp_path.rglob("*") if path.suffix in (".asc", ".cpp")}
    assert set(re.findall(r"\w+\.(?:asc|cpp)", cmake)) == sources


def test_the_headers_are_c(tmp_path):
    transposing().export(tmp_path)
    text = '#include "contiguous_kernels.h"\n#include "contiguous_launch.h"\n'
    host_model.compiler(
        "-std=c99", "-pedantic-errors", "-fsyntax-only", f"-I{tmp_path}", "-x", "c", text=text
    )


def test_nothing_is_overwritten_unasked(tmp_path):
    transposing().export(tmp_path, [X])
    pristine = contents(tmp_path)
    assert transposing().export(tmp_path, [X]) == tmp_path
    (tmp_path / "main.cpp").write_text("mine")
    (tmp_path / "notes.txt").write_text("mine too")
    (tmp_path / "harness.h").unlink()
    edited = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"main.cpp.*overwrite=True") as refusal:
        transposing().export(tmp_path, [X])
    assert isinstance(refusal.value, tw.ArgumentError)
    assert contents(tmp_path) == edited
    transposing().export(tmp_path, [X], overwrite=True)
    assert contents(tmp_path) == pristine | {"notes.txt": b"mine too"}


@pytest.mark.parametrize("obstacle", ["data", "harness.h/file"])
def test_a_failed_export_changes_nothing(obstacle, tmp_path):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    with pytest.raises(tw.ArgumentError, match="cannot export to"):
        transposing().export(tmp_path, [X], overwrite=True)
    assert contents(tmp_path) == {obstacle: b"mine"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": X}, "args must be a tuple"),
        ({"args": [X.copy()]}, "make another plan"),
        ({"args": [tw.spec(X.shape, X.dtype, X.strides)]}, "has no data"),
        ({"expected": X}, "give its args too"),
        ({"args": [X], "expected": X.T}, r"expected has shape \[60, 100\]"),
        ({"args": [X], "expected": (X, X)}, "expected holds 2 arrays"),
        ({"args": [X], "expected": np.full(X.shape, "x")}, "expected has dtype"),
        ({"name": 3}, "name must be a string"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(tw.Error, match=message):
        transposing().export(tmp_path / "project", **options)
    assert not any(tmp_path.iterdir())


def test_tensors_can_be_the_data(tmp_path):
    tensor = pytest.importorskip("torch").from_numpy(X)
    given = transposing().export(tmp_path / "torch", [tensor], expected=tensor)
    assert contents(given) == contents(transposing().export(tmp_path / "numpy", [X]))


def test_a_plan_with_nothing_to_launch_still_builds(tmp_path):
    host_model.passes(tw.plan(tw.contiguous, X[:0], target="ascend950").export(tmp_path, [X[:0]]))


def test_the_host_program_says_which_file_it_lacks(tmp_path):
    host_model.build(transposing().export(tmp_path, name="op"))
    result = host_model.run(tmp_path)
    assert result.returncode == 2
    assert "input0.bin must be a file of 24000 bytes" in result.stderr


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 2e-3), (BFLOAT16, 1.6e-2)])
def test_the_host_program_applies_the_tolerance(dtype, tolerance, tmp_path):
    with asc.Builder("move", "ascend950") as k:
        x, y, tile = k.input("x", dtype, 16), k.output("y", dtype, 16), k.buffer("tile", dtype, 16)
        asc.data_copy(tile, x, 16)
        asc.data_copy(y, tile, 16)
    values = np.array([np.nan, np.inf, -np.inf, *[1] * 13], dtype)
    host_model.passes(asc.Launch(k.build(), 1).export(tmp_path, (values, np.zeros_like(values))))
    changes = [(5, 1 + tolerance, 0), (5, 1 + 3 * tolerance, 1), (5, np.nan, 1), (0, 1, 1), (1, -np.inf, 1)]
    for position, value, status in changes:
        expected = values.copy()
        expected[position] = value
        expected.tofile(tmp_path / "data" / "y_gm.expected.bin")
        result = host_model.run(tmp_path)
        assert (result.returncode, f"element {position} is" in result.stdout) == (status, status)


def test_the_host_program_notices_one_wrong_bit_in_a_copy(tmp_path):
    wrong = X.copy()
    wrong.view(np.uint32)[99, 59] ^= 1
    host_model.build(transposing().export(tmp_path, [X], expected=wrong, name="op"))
    result = host_model.run(tmp_path)
    assert result.returncode == 1
    assert "23999 of 24000 bytes match" in result.stdout


@both_chips
def test_a_tile_program_runs_under_several_tilings(target, tmp_path):
    program, objects = doubling(target, "float16"), set()
    for n, blocks in [(1000, 2), (7, 3), (4097, 5)]:
        project = host_model.passes(export_doubling(program, tmp_path / str(n), n, blocks))
        np.testing.assert_array_equal(host_model.output(project, "y_gm", "f2"), 2 * random_floats(n, "f2"))
        objects.add(host_model.kernels_object(project))
    assert len(objects) == 1
    host_model.compile_kernels(asc.Launch(program, 1, n=5).source())


def test_a_tile_programs_arrays_are_checked_and_left_alone(tmp_path):
    launch, x, y = asc.Launch(doubling("ascend950"), 1, n=9), np.ones(9, "f4"), np.zeros(9, "f4")
    launch.export(tmp_path, (x, y))
    assert not y.any()
    assert np.fromfile(tmp_path / "data" / "y_gm.expected.bin", "f4").tolist() == [2] * 9
    with pytest.raises(tw.ArgumentError, match="takes 2 arrays"):
        launch.export(tmp_path, (x,))
    with pytest.raises(tw.ArgumentError, match="at least 9 elements"):
        launch.export(tmp_path, (x, y), expected=y[:3])


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("<lambda>", ("int", "half", "Muls", "int64_t", "block_idx", "NULL")),
        ('3d "x"\n#error */ \\', ("stream", "x", "x_gm", "tile", "tile_elems", "__gm__")),
        ("../层归一化", ("restrict", "_", "workspace", "Least", "v_Least", "errno")),
        ("main", ("blocks", "main_kernel", "harness", "_t", "T", "AscendC")),
    ],
)
def test_no_name_breaks_the_source(name, names, tmp_path):
    host_model.passes(export_doubling(doubling("ascend950", name=name, names=names), tmp_path / "project"))
    assert [path.name for path in tmp_path.iterdir()] == ["project"]


def test_the_users_names_for_arrays_survive(tmp_path):
    def gated(hidden, params, *, gate):
        return hidden * params["gain"] + params["shifts"][1] * gate

    x, row = tw.spec((8, 64), "float32"), tw.spec((64,), "float32")
    params = {"gain": row, "shifts": [None, row]}
    plan = tw.plan(tw.fuse(gated), x, params, gate=x, out=x, target="ascend950")
    names = ["hidden", "params_gain", "params_shifts_1", "gate", "out"]
    assert set(re.findall(r"GlobalTensor<float> (\w+);", plan.source())) == set(names)
    header = (plan.export(tmp_path) / "gated_launch.h").read_text()
    assert re.findall(r"void\* (\w+)", header.partition("gated_launch(")[2]) == [
        *names,
        "workspace",
        "stream",
    ]


def test_no_argument_name_breaks_the_source(tmp_path):
    def total(workspace, int, tiling, tiling0, cache, Muls, 权重, more):
        return workspace + int + tiling + tiling0 + cache + Muls + 权重 + sum(more.values())

    *arrays, a, b = (random_floats((3, 64), "float32", seed) for seed in range(9))
    args = (*arrays, {'*/ "\n\\': a, "": b})
    plan = tw.plan(tw.fuse(total), *args, target="ascend950")
    project = host_model.check_arithmetic(plan, tmp_path, args, total(*args).astype(np.float64))
    assert "权重" in (project / "op_launch.h").read_text()


@pytest.mark.parametrize(
    ("target", "calls"),
    [
        ("ascend950", ["Mutex::Lock<PIPE_V>", "Mutex::Unlock<PIPE_V>"]),
        ("ascend910b", ["SetFlag<HardEvent::MTE2_V>", "WaitFlag<HardEvent::MTE2_V>"]),
        ("ascend910b", ["SetFlag<HardEvent::MTE3_MTE2>", "WaitFlag<HardEvent::MTE3_MTE2>"]),
    ],
)
def test_the_model_notices_missing_synchronisation(target, calls, tmp_path):
    source = export_doubling(doubling(target), tmp_path) / "double_kernels.asc"
    lines = source.read_text().splitlines(keepends=True)
    kept = [line for line in lines if not any(call in line for call in calls)]
    assert len(kept) < len(lines)
    source.write_text("".join(kept))
    host_model.build(tmp_path)
    assert any(host_model.run(tmp_path, loads_first=order).returncode for order in (False, True))


def test_a_labelled_value_is_declared_once_where_its_variables_are_known(tmp_path):
    with asc.Builder("labels", "ascend910b") as k:
        n, out = k.param("n"), k.output("out", np.int64, 6)
        with k.loop("i", 3) as i:
            square = labelled("n", n * n)  # the parameter has that name already
            for position, value in enumerate([square + i, square - i]):
                asc.set_value(out[2 * i + position], labelled("term", value) * labelled("term", value))
        asc.flush_scalar_cache(out)
    launch, expected = asc.Launch(k.build(), 1, n=3), np.array([9, 9, 10, 8, 11, 7]) ** 2
    declared = re.findall(r"^( +)const int64_t (.*);", launch.source(), re.MULTILINE)
    assert [(len(indent), text) for indent, text in declared] == [
        (4, "n_2 = tiling.n * tiling.n"),
        (8, "term = n_2 + i"),
        (8, "term_2 = n_2 - i"),
    ]
    host_model.passes(launch.export(tmp_path, [np.zeros_like(expected)], expected=expected))


def test_scalar_code_means_the_same_in_c(tmp_path):
    def formulas(a, b, select, least):
        wide = select(a < b, 70000, 90000) * 70000
        return [wide, (a < b) * 2**30 * 8, a - (b - 7), a * (b // 3) % 5, -least(a, b) * 2**40, a // (b + 1)]

    pairs = list(itertools.product([0, 5, 2**20], [1, 9]))
    expected = np.ravel([formulas(a, b, lambda c, x, y: x if c else y, min) for a, b in pairs])
    with asc.Builder("scalars", "ascend910b") as k:
        k.param("unused")
        a, b = (k.param(name, length=len(pairs)) for name in "ab")
        out = k.output("out", np.int64, expected.size)
        k.comment("Neither a backslash \\\nnor a new line ends a comment early. \\")
        with k.loop("i", len(pairs)) as i:
            for position, value in enumerate(formulas(a[i], b[i], asc.select, asc.minimum)):
                asc.set_value(out[6 * i + position], value)
        asc.flush_scalar_cache(out)
    launch = asc.Launch(k.build(), 1, unused=-(2**63), a=[a for a, _ in pairs], b=[b for _, b in pairs])
    host_model.passes(launch.export(tmp_path, [np.zeros_like(expected)], expected=expected))
