"""Compiling seldom, and surviving whatever happens to the cache folder."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from support import output_of, run_python, start_python

import tilewright as tw
from tilewright.runtime import disk_cache

COUNT_COMPILATIONS = """
    import sys, numpy as np, tilewright as tw
    assert tw.softmax(np.zeros(4, np.float32)).tolist() == [0.25] * 4
    assert "torch" not in sys.modules
    print(tw.cache_info().compilations)
"""


def compilations(folder):
    return int(run_python(COUNT_COMPILATIONS, TILEWRIGHT_CACHE_DIR=folder, PATH=""))


def test_a_second_process_compiles_nothing_and_a_damaged_entry_is_replaced(tmp_path):
    folder = tmp_path / "cache"
    assert compilations(folder) == 2  # the runtime and the kernel
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert compilations(folder) == 0
    truncated, flipped = folder.iterdir()
    truncated.write_bytes(truncated.read_bytes()[:500])
    image = bytearray(flipped.read_bytes())
    image[len(image) // 2] ^= 1
    flipped.write_bytes(image)
    assert compilations(folder) == 2
    assert compilations(folder) == 0


@pytest.fixture
def release(tmp_path):
    """A copy of the package, and a file of it whose change makes another release."""
    shutil.copytree(Path(tw.__file__).parent, tmp_path / "site" / "tilewright")
    return tmp_path / "site", tmp_path / "site" / "tilewright" / "cpu" / "builder" / "values.py"


def test_releases_in_archives_do_not_share_code(release, tmp_path):
    site, changed = release
    old = shutil.make_archive(tmp_path / "old", "zip", site)
    changed.write_text(changed.read_text() + "# upgraded")
    new = shutil.make_archive(tmp_path / "new", "zip", site)
    cache = {"TILEWRIGHT_CACHE_DIR": tmp_path / "cache"}
    assert [run_python(COUNT_COMPILATIONS, PYTHONPATH=x, **cache) for x in (old, new, new)] == ["2", "2", "0"]


def test_a_process_that_outlives_its_release_leaves_the_next_no_code(release, tmp_path):
    site, changed = release
    upgrade = (
        f"\n    import tilewright\n    print('# upgraded', file=open({str(changed)!r}, 'a'), flush=True)"
    )
    environment = {"PYTHONPATH": site, "TILEWRIGHT_CACHE_DIR": tmp_path / "cache"}
    assert run_python(upgrade + COUNT_COMPILATIONS, **environment) == "2"
    assert run_python(COUNT_COMPILATIONS, **environment) == "2"


def test_eight_processes_share_a_cold_cache(tmp_path):
    processes = [start_python(COUNT_COMPILATIONS, TILEWRIGHT_CACHE_DIR=tmp_path) for _ in range(8)]
    assert all(int(output_of(process)) <= 2 for process in processes)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # permissions do not stop root, and this stops everybody
    assert compilations(tmp_path / "file" / "cache") == 2


def test_a_full_disk_leaves_no_draft(tmp_path):
    no_room = "import resource, signal\n    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    no_room += "    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert (
        run_python(
            f"\n    {no_room}{COUNT_COMPILATIONS}", TILEWRIGHT_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1
        )
        == "2"
    )
    assert not list(tmp_path.iterdir())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_an_entry_that_others_could_write_or_that_was_renamed_is_ignored(folder):
    disk_cache.write("a", b"code")
    (entry,) = folder.iterdir()
    assert disk_cache.read("a") == b"code"
    entry.chmod(0o666)
    assert disk_cache.read("a") is None
    entry.chmod(0o600)
    entry.rename(entry.with_stem("b"))
    assert disk_cache.read("b") is None


def test_the_oldest_entries_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    (folder / "notes.txt").write_bytes(bytes(10_000))
    for age, key in enumerate("abcde"):
        disk_cache.write(key, bytes(1000))
        os.utime(next(folder.glob(f"{key}.*")), (1000 - age, 1000 - age))
    disk_cache.write("0", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["0", "a", "b", "notes"]


def new_kernels(calls):
    """How many distinct kernels `calls` needs, whether or not some cache had them."""
    return int(
        run_python(f"""
            import numpy as np, tilewright as tw
            generator = np.random.default_rng(0)
            {calls}
            print(tw.cache_info().loaded)
        """)
    )


def test_shapes_share_code():
    shapes = "zip(generator.integers(1, 300, 300), np.geomspace(1, 20_000, 300).astype(int))"
    assert new_kernels(f"for shape in {shapes}: tw.softmax(np.ones(shape, np.float32))") <= 8
    weighted = "tw.rms_norm(np.ones((n, 576), np.float32), np.ones(576, np.float32))"
    assert new_kernels(f"for n in range(1, 501): {weighted}") <= 3


def test_constants_share_code():
    x = np.ones((5, 40), np.float32)
    tw.fuse(lambda x: x * 0.125 + 7)(x)
    before = tw.cache_info().compilations
    assert tw.fuse(lambda x: x * 3.0 + 1)(x)[0, 0] == 4
    assert tw.cache_info().compilations == before
