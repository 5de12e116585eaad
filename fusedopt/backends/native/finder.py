"""Finds a library among those shipped, or else in the cache, or else compiles it."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable

from fusedopt.backends.native import cache
from fusedopt.backends.native.library import SHIPPED, Library, Target
from fusedopt.plan.backend import UnavailableError

#: A loaded library. Given a kernel's name, it returns that `Kernel` of csrc/host/engine.h.
Loaded = Callable[[str], int]


class CompileError(UnavailableError):
    """A library cannot be compiled here."""


class UnfitError(UnavailableError):
    """A library's code cannot run on this machine."""


class Compiler(ABC):
    #: What it compiles for, and what the shipped libraries that could serve instead are for.
    target: Target
    shipped_target: Target

    @abstractmethod
    def describe(self) -> str:
        """The compiler's name. Raises `CompileError` if this machine lacks it."""

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """The contents of a library's file. Raises `CompileError` with the compiler's words."""


def check_may_compile(compiler: Compiler) -> None:
    """Raise `CompileError` unless a step may compile what it lacks."""
    switch = os.environ.get("FUSEDOPT_JIT") or "1"
    if switch.lower() in ("0", "off", "false", "no"):
        raise CompileError(f"FUSEDOPT_JIT is {switch}")
    if switch.lower() not in ("1", "on", "true", "yes"):
        raise ValueError(f"FUSEDOPT_JIT must be 0 or 1, not {switch!r}")
    compiler.describe()


def origin(library: Library, compiler: Compiler) -> str | None:
    """Where `library` is now: "shipped", "cached", or None."""
    if (SHIPPED / library.file_name(compiler.shipped_target)).exists():
        return "shipped"
    return "cached" if cache.read(library.file_name(compiler.target)) else None


def compiled(
    library: Library,
    compiler: Compiler,
    on_cache_error: Callable[[OSError], None],
    unfit: bytes | None = None,
) -> bytes:
    """Compile `library` into the cache, unless another process gets there first.

    `unfit` is cached code that would not load, and so is to be replaced.
    """
    name, target = library.file_name(compiler.target), compiler.target
    with contextlib.ExitStack() as lock:
        try:
            lock.enter_context(cache.writing(name))
            is_kept = True
        except OSError as error:
            on_cache_error(error)
            is_kept = False
        if (code := cache.read(name)) and code != unfit:
            return code
        # This raises if there is no compiler, so that the line below is true.
        compiler.describe()
        where = f", to keep in {cache.folder()}" * is_kept
        sys.stderr.write(f"fusedopt: compiling {library.name} for {target.name}{where}\n")
        code = compiler.compile(library.source(target))
        try:
            if is_kept:
                cache.write(name, code)
        except OSError as error:
            on_cache_error(error)
        return code


class Finder:
    """The libraries of one device. Each is loaded once, and stays loaded.

    `load` takes the contents of a library's file, and raises `UnfitError` if they cannot run here.
    """

    def __init__(self, compiler: Compiler, load: Callable[[bytes], Loaded]) -> None:
        self.compiler, self._load = compiler, load
        self._loaded: dict[Library, Loaded] = {}
        #: The code that would not load, by its file's name.
        self._unfit: dict[str, bytes] = {}
        #: For messages: why a file that is there does not serve, by its `Library.program`.
        self._unfit_because: dict[str, str] = {}
        #: These libraries are not tried again.
        self._failures: dict[Library, CompileError] = {}

    def existing(self, library: Library) -> Loaded | None:
        if library not in self._loaded:
            shipped = SHIPPED / library.file_name(self.compiler.shipped_target)
            if shipped.exists():
                self._try_loading(library, str(shipped), shipped.read_bytes())
        if library not in self._loaded:
            name = library.file_name(self.compiler.target)
            try:
                self._try_loading(library, name, cache.read_or_explain(name))
            except cache.RejectedError as error:
                self._unfit_because[library.program] = str(error)
        return self._loaded.get(library)

    def new(self, library: Library) -> Loaded:
        """Compile a library that is not `existing`."""
        try:
            check_may_compile(self.compiler)
            if library in self._failures:
                raise self._failures[library]
        except CompileError as error:
            raise self.missing(library, error) from None
        unfit = self._unfit.get(library.file_name(self.compiler.target))
        try:
            loaded = self._load(compiled(library, self.compiler, _warn_of_cache, unfit))
        except (CompileError, UnfitError) as error:
            sys.stderr.write(f"fusedopt: that failed: {error}\n")
            self._failures[library] = CompileError(str(error))
            raise self.missing(library, self._failures[library]) from None
        return self._loaded.setdefault(library, loaded)

    def missing(self, library: Library, cause: CompileError) -> CompileError:
        """The error that says why there is no `library`, and how to get it."""
        reason = self._unfit_because.get(library.program)
        state = f"do not load ({reason})" if reason else "were not built ahead"
        return CompileError(
            f"the kernels of {library.name} {state}, and cannot be compiled now: {cause}. Run "
            "`python -m fusedopt build NAME` where there is a compiler, and keep its cache. NAME "
            "is an optimizer's, or module:Class for a rule of your own. For a built-in optimizer "
            "you can also install fusedopt with FUSEDOPT_RULES=all"
        )

    def _try_loading(self, library: Library, name: str, code: bytes | None) -> None:
        if code is not None and code != self._unfit.get(name):
            try:
                self._loaded[library] = self._load(code)
            except UnfitError as error:
                self._unfit[name], self._unfit_because[library.program] = code, str(error)


def _warn_of_cache(error: OSError) -> None:
    warnings.warn(
        f"fusedopt cannot keep compiled kernels in {cache.folder()} ({error.strerror or error}), "
        "so each process compiles them again. Set FUSEDOPT_CACHE to a folder of your own",
        stacklevel=2,
    )
