"""Whatever happens to the cache, a process gets a whole and right library, or a clear message."""

import multiprocessing
import os
import resource
import signal
import stat

import pytest

from fusedopt.backends.native import cache, finder
from fusedopt.backends.native.finder import CompileError, Compiler, Finder, UnfitError
from fusedopt.backends.native.library import Library, Target

LIBRARY = Library("first", "the first program " * 100, ())
FORK = multiprocessing.get_context("fork")


class Shouting(Compiler):
    """Its machine code is the source in capitals. It counts its runs in a file."""

    target = shipped_target = Target("cpu", "test", ())

    def __init__(self, log):
        self.log = log

    def describe(self):
        return "shouting"

    def compile(self, source):
        with open(self.log, "a") as file:
            file.write("x")
        return source.upper().encode()

    @property
    def runs(self):
        return len(self.log.read_text()) if self.log.exists() else 0


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FUSEDOPT_JIT", raising=False)
    return Shouting(tmp_path / "runs")


def obtain(compiler, library=LIBRARY, load=lambda code: code):
    """Get the library as a new process would, and return its path in the cache."""
    own = Finder(compiler, load)
    assert (own.existing(library) or own.new(library)) == library.program.upper().encode()
    return cache.folder() / library.file_name(compiler.target)


def exit_codes(*actions):
    processes = [FORK.Process(target=action) for action in actions]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_a_library_is_compiled_once_and_says_so_in_one_line(compiler, capsys):
    obtain(compiler)
    said = f"fusedopt: compiling first for test, to keep in {cache.folder()}\n"
    assert capsys.readouterr().err == said
    obtain(compiler)
    assert (compiler.runs, capsys.readouterr().err) == (1, "")


def test_eight_ranks_that_start_together_compile_once(compiler):
    all_have_missed = FORK.Barrier(8)

    def rank():
        own = Finder(compiler, lambda code: code)
        assert own.existing(LIBRARY) is None
        all_have_missed.wait()
        assert own.new(LIBRARY) == LIBRARY.program.upper().encode()

    assert exit_codes(*[rank] * 8) == [0] * 8
    assert compiler.runs == 1


@pytest.mark.parametrize("moment", [(Shouting, "compile"), (os, "replace")], ids=lambda m: m[1])
def test_a_killed_build_leaves_neither_a_lock_nor_half_a_library(compiler, moment):
    def killed():
        setattr(*moment, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        obtain(compiler)

    assert exit_codes(killed) == [-signal.SIGKILL]
    assert finder.origin(LIBRARY, compiler) is None
    assert exit_codes(lambda: obtain(compiler)) == [0]
    assert finder.origin(LIBRARY, compiler) == "cached"


def give_to_another_user(path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(path, 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4321)


def swap_for_another_library(path, monkeypatch):
    other = Library("second", "another program", ())
    obtain(Shouting(path.with_name("runs")), other).replace(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, _: path.write_bytes(b""),
        lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
        lambda path, _: path.write_bytes(path.read_bytes().replace(b"FIRST", b"WORST", 1)),
        lambda path, _: path.chmod(0o620),
        lambda path, _: path.chmod(0o602),
        give_to_another_user,
        swap_for_another_library,
    ],
    ids=["empty", "short", "changed", "group", "everyone", "owner", "swapped"],
)
def test_a_file_that_cannot_be_trusted_is_compiled_again(compiler, damage, monkeypatch):
    damage(path := obtain(compiler), monkeypatch)
    monkeypatch.setenv("FUSEDOPT_JIT", "0")
    with pytest.raises(CompileError, match=f"{path} is (damaged|ignored)"):
        obtain(compiler)
    monkeypatch.delenv("FUSEDOPT_JIT")
    obtain(compiler)
    assert compiler.runs == 2


def test_a_new_library_that_does_not_load_is_a_failure_and_is_not_tried_again(compiler):
    def load(code):
        raise UnfitError("cannot be opened")

    own = Finder(compiler, load)
    for _ in range(2):
        with pytest.raises(CompileError, match="cannot be opened"):
            own.existing(LIBRARY) or own.new(LIBRARY)
    assert compiler.runs == 1


def test_a_library_that_does_not_load_here_is_replaced(compiler):
    """A home folder may be shared with a machine that has a newer C library."""
    name = LIBRARY.file_name(compiler.target)
    with cache.writing(name):
        cache.write(name, b"for another machine")

    def load(code):
        if code == b"for another machine":
            raise UnfitError("version GLIBC_9 not found")
        return code

    obtain(compiler, load=load)
    obtain(compiler, load=load)
    assert compiler.runs == 1


def test_a_full_disk_leaves_no_file_and_stops_no_step(compiler):
    def on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        # The limit would also fail the line on stderr, if pytest has sent that to a long file.
        finder.sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        with pytest.warns(UserWarning, match="cannot keep.*too large.*FUSEDOPT_CACHE"):
            obtain(compiler)

    assert exit_codes(on_a_full_disk) == [0]
    assert [path.name for path in cache.folder().iterdir()] == ["locks"]


def test_a_home_that_cannot_be_written_stops_no_step(compiler, monkeypatch):
    monkeypatch.delenv("FUSEDOPT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    with pytest.warns(UserWarning, match=r"/dev/null/\.cache/fusedopt.*Set FUSEDOPT_CACHE"):
        obtain(compiler)


def test_the_cache_is_private(compiler):
    umask = os.umask(0)
    try:
        obtain(compiler)
    finally:
        os.umask(umask)
    paths = [cache.folder(), *cache.folder().rglob("*")]
    assert len(paths) >= 3
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)


def test_nothing_is_kept_in_a_folder_that_everyone_can_write_to(compiler):
    cache.folder().mkdir()
    cache.folder().chmod(0o777)
    with pytest.warns(UserWarning, match="every user can write"):
        obtain(compiler)
    assert not list(cache.folder().iterdir())


def test_the_libraries_used_last_stay_and_so_do_the_users_files(compiler, monkeypatch):
    libraries = [LIBRARY._replace(name=name) for name in "abcd"]
    paths = [obtain(compiler, library) for library in libraries[:3]]
    (notes := cache.folder() / "notes.so").write_text("x" * 10_000)
    for age, path in enumerate([notes, *paths]):
        os.utime(path, (age, age))
    monkeypatch.setattr(cache, "MOST_BYTES", 3 * paths[0].stat().st_size)
    obtain(compiler, libraries[0])
    paths.append(obtain(compiler, libraries[3]))
    assert [path.exists() for path in (notes, *paths)] == [True, True, False, True, True]


@pytest.mark.parametrize(
    ("library", "target"),
    [
        (LIBRARY._replace(program="another"), Shouting.target),
        (LIBRARY._replace(formats=("AnyFormat<true>",)), Shouting.target),
        (LIBRARY, Shouting.target._replace(flags=("-O3",))),
    ],
    ids=["program", "formats", "flags"],
)
def test_all_that_decides_the_code_is_in_the_name(library, target):
    assert library.file_name(target) != LIBRARY.file_name(Shouting.target)


def test_with_compiling_switched_off_the_cache_still_serves(compiler, monkeypatch):
    obtain(compiler)
    monkeypatch.setenv("FUSEDOPT_JIT", "0")
    obtain(compiler)
    with pytest.raises(CompileError, match=r"FUSEDOPT_JIT is 0.*python -m fusedopt build"):
        obtain(compiler, LIBRARY._replace(name="second"))
    monkeypatch.setenv("FUSEDOPT_JIT", "never")
    with pytest.raises(ValueError, match="FUSEDOPT_JIT must be 0 or 1"):
        obtain(compiler, LIBRARY._replace(name="second"))
