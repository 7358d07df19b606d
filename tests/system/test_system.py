"""`warmstate.system` keeps these promises on every system. `make test-wine` checks them on Windows too."""

import gc
import ntpath
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import platformdirs.macos
import psutil
import pytest

from warmstate import WarmstateError
from warmstate.cache.disk.folder import CacheFolder
from warmstate.errors import StorageError
from warmstate.models.hub import locate
from warmstate.server.http.connections import listen
from warmstate.system import build_cache, files, machine, memory
from warmstate.system.children import start_child
from warmstate.system.records import read_lines
from warmstate.system.region import Region
from warmstate.system.sizes import parse_size

MIB = 1 << 20
not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="no release with flock ran on Windows")


def flock_is_free(path, kind):
    """Tries the lock as the release does, on the file or folder itself."""
    import fcntl

    handle = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(handle, getattr(fcntl, kind) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(handle)
    return True


@pytest.fixture
def packed(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMSTATE_HOME", str(tmp_path))
    path = tmp_path / f"weights/{'0' * 32}.packed"
    path.parent.mkdir()
    path.write_bytes(b"weights")
    return path


@not_on_windows
def test_an_earlier_release_and_this_one_keep_each_other_out_of_a_cache_folder(tmp_path):
    import fcntl

    earlier = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with pytest.raises(StorageError, match="in use by another"):
        CacheFolder(tmp_path)
    os.close(earlier)
    folder = CacheFolder(tmp_path)
    assert not flock_is_free(tmp_path, "LOCK_EX")
    folder.close()
    assert flock_is_free(tmp_path, "LOCK_EX") and os.listdir(tmp_path) == ["format-1"]


@not_on_windows
def test_an_earlier_release_and_this_one_leave_each_others_build_cache(packed, tmp_path):
    import fcntl

    with build_cache.open_in_use(packed):
        assert flock_is_free(packed, "LOCK_SH") and not flock_is_free(packed, "LOCK_EX")
    with build_cache.checksummed(tmp_path / "kernel"):
        assert not flock_is_free(tmp_path / "kernel", "LOCK_EX")
    with packed.open("rb") as earlier:
        fcntl.flock(earlier, fcntl.LOCK_SH)
        assert build_cache.shrink(0) == len(b"weights")


def test_a_file_is_removed_only_when_nobody_uses_it(packed):
    with build_cache.open_in_use(packed), build_cache.open_in_use(packed):
        assert build_cache.shrink(0) and packed.exists()
    assert build_cache.shrink(0) == 0 and not packed.exists()


def test_any_thread_may_let_go_of_a_cache_folder(tmp_path):
    folder = CacheFolder(tmp_path)
    with pytest.raises(StorageError, match="in use by another"):
        CacheFolder(tmp_path)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(folder.close).result()
    CacheFolder(tmp_path).close()


def test_a_folders_checksum_holds_from_one_lock_to_the_next(tmp_path):
    with build_cache.checksummed(tmp_path):
        (tmp_path / "code").write_bytes(b"code")
    with build_cache.checksummed(tmp_path):
        assert (tmp_path / "code").exists()


def test_the_home_of_an_earlier_release_is_still_found(tmp_path, monkeypatch):
    for name in ("WARMSTATE_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    if sys.platform == "linux":
        assert build_cache.home() == tmp_path / ".cache/warmstate"
    monkeypatch.setattr(platformdirs, "PlatformDirs", platformdirs.macos.MacOS)
    assert build_cache.home() == tmp_path / "Library/Caches/warmstate"
    (tmp_path / ".cache/warmstate").mkdir(parents=True)
    assert build_cache.home() == tmp_path / ".cache/warmstate"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "chosen"))
    assert build_cache.home() == tmp_path / "chosen/warmstate"


def test_threads_read_one_file_at_their_own_offsets(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_READ_BYTES", 100)
    content = b"\r\n\x1a" + np.random.default_rng(0).bytes(5000)
    (tmp_path / "file").write_bytes(content)
    file = files.open_binary(tmp_path / "file", os.O_RDONLY)

    def read(offset):
        rows = np.empty((3, 90), np.uint8)
        count = files.read_at(file, rows.data, offset)
        return rows.tobytes()[:count]

    offsets = [*range(0, 5200, 13), 5 << 30]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, offsets)) == [content[offset : offset + 270] for offset in offsets]
    os.close(file)


def test_a_new_file_has_its_bytes_as_written_and_no_name_before_that(tmp_path):
    with files.new_file(tmp_path / "whole") as file:
        file.write(b"a\nb\r\n")
        assert not (tmp_path / "whole").exists()
    assert os.listdir(tmp_path) == ["whole"] and (tmp_path / "whole").read_bytes() == b"a\nb\r\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_lines_are_the_same_with_a_bom_and_any_line_end_and_other_encodings_are_named(tmp_path, line_end):
    path, text = tmp_path / "file", line_end.join(["first", " ", "größe\u2028x", ""])
    for encoding in ("utf-8", "utf-8-sig"):
        path.write_bytes(text.encode(encoding))
        assert list(read_lines(path)) == [(1, "first"), (3, "größe\u2028x")]
    for encoding, number in (("utf-16", 1), ("cp1252", 3)):
        path.write_bytes(text.encode(encoding, "replace"))
        with pytest.raises(WarmstateError, match=f"line {number}: not UTF-8 text"):
            list(read_lines(path))


@pytest.mark.parametrize("text", ["1,5GB", "4 GB each", "-1", "GB"])
def test_a_size_is_never_read_in_part(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


def resident_bytes():
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize(
    "platform", sorted({sys.platform, "darwin"} if os.name == "posix" else {sys.platform})
)
def test_released_units_are_zeros_that_take_no_memory(monkeypatch, platform):
    """Linux can run macOS's way too."""
    region = Region(64, MIB + 100, huge_pages=False)
    region.units[:] = 7
    before = resident_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(memory.sys, "platform", platform)
        region.release(range(1, 63))
    assert before - resident_bytes() > 50 * MIB
    assert not region.units[2:62].any() and (region.units[[0, 63]] == 7).all()
    region.units[5] = 9
    assert region.units[5].all()


def test_a_region_grows_and_lasts_as_long_as_a_view_of_it():
    region = Region(1, 64 << 30, huge_pages=False, grows=True)
    for size in (MIB, 60 * MIB):
        region.grow(size)
        region.units[0, :size] += 1
    view = region.units[0, : 60 * MIB]
    del region
    gc.collect()
    assert (view[0], view[-1]) == (2, 1)
    before = resident_bytes()
    del view
    assert before - resident_bytes() > 50 * MIB


def test_a_child_has_its_pipes_and_our_packages_and_is_the_process_that_was_started(tmp_path):
    (tmp_path / "echo.py").write_text(
        "import os, sys\n"
        "from warmstate.system.children import connect_to_parent\n"
        "(first, second), arguments = connect_to_parent()\n"
        "second.send((first.recv(), arguments, os.getpid(), sys.prefix))\n"
    )
    path = os.pathsep.join([str(tmp_path), str(Path(build_cache.__file__).parents[2])])
    process, (first, second) = start_child("echo", 2, ["a b"], {"PYTHONPATH": path})
    first.send(bytes(3 * MIB))
    assert second.recv() == (bytes(3 * MIB), ["a b"], process.pid, sys.prefix)
    assert process.wait(60) == 0
    with pytest.raises(EOFError):
        second.recv()


def test_a_port_cannot_be_shared():
    with listen("127.0.0.1", 0) as first, pytest.raises(WarmstateError, match="cannot listen"):
        listen("127.0.0.1", first.getsockname()[1])


def test_a_bar_starts_no_process_where_children_are_spawned():
    program = (
        "import multiprocessing, psutil; from warmstate.system.progress import ProgressBar;"
        "multiprocessing.set_start_method('spawn'); ProgressBar(total=1).close();"
        "print(len(psutil.Process().children()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"0"


@pytest.mark.parametrize(("allowed", "cores"), [(range(12), 4), (range(4), 2), (range(8, 11), 3)])
def test_windows_records_give_the_fast_cores(allowed, cores):
    def record(efficiency_class, threads):
        return struct.pack("<IIBB20xHQH6x", 0, 48, 0, efficiency_class, 1, threads, 0)

    records = [record(1, 3 << 2 * n) for n in range(4)] + [record(0, 1 << n) for n in range(8, 12)]
    assert machine._fast_cores_of_windows(allowed, b"".join(records)) == cores


@pytest.mark.parametrize("name", [r"C:\models\none.gguf", "C:/models/none.gguf", r"C:\models\none:Q4_K_M"])
def test_a_drives_colon_names_no_quantisation_and_no_model_of_ollamas(name, tmp_path, monkeypatch):
    (tmp_path / "C").mkdir()
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(WarmstateError) as refusal:
        patch.setattr(os.path, "splitdrive", ntpath.splitdrive)
        patch.setattr(os.path, "basename", ntpath.basename)
        locate.locate(name)
    assert str(refusal.value) == f"no such model folder or file: {name}"
