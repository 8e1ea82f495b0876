"""Whatever state the cache of kernels is in, a call gives the right result."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends import assert_close, forget_answers, normal
from compile.jobs import in_new_process
from scripts import run_python

import xattn
from xattn._compile.llvm import disk_cache, jit, target

posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's owners and modes")


def compilations(**options):
    """Make a call as a new process would, check it, and say how many kernels LLVM compiled."""
    count, wide = [], normal(*[(2, 9, 4)] * 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_compiled", {})
        forget_answers()
        patch.setattr(jit, "optimise", lambda *args, f=jit.optimise: count.append(1) or f(*args))
        out = xattn.attention(*map(np.float32, wide), implementation="llvm", **options)
    assert_close(out, xattn.attention(*wide, implementation="dense", **options), "float32")
    return len(count)


def print_compilations():
    print(compilations())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XATTN_CACHE_DIR", str(tmp_path / "new" / "kérnels 1"))
    return tmp_path / "new" / "kérnels 1"


@pytest.fixture
def file(folder):
    assert compilations() == 1
    (file,) = folder.iterdir()
    return file


def test_a_new_process_reuses_the_kernel(file):
    assert run_python(f"""
        import sys
        import numpy as np, xattn
        from {jit.__package__} import jit

        del jit.optimise
        x = np.ones((3, 2), np.float32)
        print(xattn.attention(x, x, x, implementation="llvm").sum())
    """) == "6.0"  # fmt: skip


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def put_another_kernel(file):
    compilations(softcap=1.0)
    (other,) = set(file.parent.iterdir()) - {file}
    other.replace(file)


def put_a_pipe(file):
    file.unlink()
    os.mkfifo(file)


@pytest.mark.parametrize(
    "spoil",
    [
        flip_a_bit,
        put_another_kernel,
        pytest.param(lambda file: os.truncate(file, 0), id="empty"),
        pytest.param(lambda file: os.truncate(file, file.stat().st_size - 1), id="truncated"),
        pytest.param(lambda file: file.chmod(0o666), id="world-writable", marks=posix),
        pytest.param(lambda file: file.chmod(0o660), id="group-writable", marks=posix),
        pytest.param(put_a_pipe, marks=posix),
    ],
)
@pytest.mark.slow
def test_a_bad_file_is_replaced(file, spoil):
    spoil(file)
    assert (compilations(), compilations()) == (1, 0)


@posix
@pytest.mark.slow
def test_a_file_of_another_user_is_not_run(file, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    assert compilations() == 1


@posix
@pytest.mark.slow
def test_an_open_umask_still_gives_private_files(folder):
    before = os.umask(0)
    try:
        assert (compilations(), compilations()) == (1, 0)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


@pytest.mark.slow
def test_code_for_another_cpu_is_not_run(file, monkeypatch):
    other = target.host()._replace(cpu="generic")
    monkeypatch.setattr(target, "host", lambda: other)
    assert compilations() == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "other"),
    [
        ("xattn._compile.llvm.jit.PASSES", jit.PASSES[:-1]),
        ("xattn._compile.llvm.jit.MACHINE_OPTIONS", jit.MACHINE_OPTIONS | {"opt": 1}),
        ("llvmlite.__version__", "0.0"),
        ("llvmlite.binding.llvm_version_info", (0, 0, 0)),
    ],
    ids=["passes", "level", "llvmlite", "llvm"],
)
def test_code_from_another_compiler_is_not_run(file, monkeypatch, setting, other):
    monkeypatch.setattr(setting, other)
    assert compilations() == 1


@pytest.mark.slow
def test_a_file_where_the_folder_should_be(folder):
    folder.parent.write_text("mine")
    assert compilations() == 1
    assert folder.parent.read_text() == "mine"


@pytest.mark.slow
def test_a_folder_where_the_file_should_be(file):
    file.unlink()
    file.mkdir()
    assert compilations() == 1
    assert list(file.parent.iterdir()) == [file]


def on_a_full_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    print_compilations()


@posix
@pytest.mark.slow
def test_a_write_that_fails_leaves_nothing(folder):
    assert in_new_process(on_a_full_disk) == "1"
    assert list(folder.iterdir()) == []


@pytest.mark.slow
def test_processes_that_start_together(folder):
    with ThreadPoolExecutor(3) as pool:
        assert "1" in list(pool.map(in_new_process, [print_compilations] * 3))
    assert len(list(folder.iterdir())) == 1
    assert compilations() == 0


@posix
def test_a_reader_never_sees_half_a_write(folder):
    versions = [bytes([n]) * 100_000 for n in range(4)]
    disk_cache.write("key", versions[0])

    def write_and_read(code):
        disk_cache.write("key", code)
        return disk_cache.read("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions * 50)) <= set(versions)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other conventions")
def test_where_the_cache_lies(tmp_path, monkeypatch):
    for variable in "XATTN_CACHE_DIR", "XDG_CACHE_HOME":
        monkeypatch.delenv(variable, raising=False)
    for variable, value, place in [
        ("HOME", tmp_path, ".cache/xattn"),
        ("XDG_CACHE_HOME", tmp_path / "xdg", "xdg/xattn"),
        ("XATTN_CACHE_DIR", "~/chosen", "chosen"),
    ]:
        monkeypatch.setenv(variable, str(value))
        assert disk_cache.read("key") is None
        disk_cache.write("key", b"code")
        assert len(list((tmp_path / place).iterdir())) == 1
