"""Compiles CUDA libraries with NVRTC, which comes with every CUDA build of torch.

A CUDA library's file is a zip archive. Its member "code" is what the driver loads, and "ptx" and
"source" are what that was made from. The build makes the same archives with nvcc.
"""

from __future__ import annotations

import ctypes
import functools
import io
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fusedopt.backends.native.finder import CompileError, Compiler
from fusedopt.backends.native.library import cuda_target, headers

#: Kernel arguments beyond 4 KB need these.
_OLDEST_RELEASE, OLDEST_ARCHITECTURE = (12, 1), 70


class Nvrtc(Compiler):
    """Compiles for one architecture, such as 90. It needs neither a GPU nor a toolkit."""

    shipped_target = cuda_target()

    def __init__(self, architecture: int) -> None:
        self.target, self._architecture = cuda_target(architecture), architecture

    def describe(self) -> str:
        self._nearest_architecture()
        return "NVRTC {}.{}".format(*_release())

    def included(self) -> Mapping[str, str]:
        return headers()

    def _nearest_architecture(self) -> int:
        _call("GetNumSupportedArchs", ctypes.byref(count := ctypes.c_int()))
        _call("GetSupportedArchs", known := (ctypes.c_int * count.value)())
        usable = [each for each in known if OLDEST_ARCHITECTURE <= each <= self._architecture]
        if not usable:
            raise CompileError(f"torch's NVRTC cannot compile them for {self.target.name}")
        return int(max(usable))

    def compile(self, source: str) -> bytes:
        # For a GPU that is newer than NVRTC, the driver assembles the PTX of an older one.
        is_known = (nearest := self._nearest_architecture()) == self._architecture
        options = [f"-arch={'sm' if is_known else 'compute'}_{nearest}", *self.target.flags]
        # Without this, NVRTC takes each lambda and defaulted constructor for the host's.
        options.append("-default-device")
        program, texts = ctypes.c_void_p(), self.included()
        included = len(texts), _strings(texts.values()), _strings(texts)
        _call("CreateProgram", ctypes.byref(program), source.encode(), b"library.cu", *included)
        try:
            try:
                _call("CompileProgram", program, len(options), _strings(options))
            except CompileError as error:
                log = _result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CompileError(f"{error}: {log.strip()[:1500]}") from None
            ptx = _result(program, "PTX").rstrip(b"\0")
            code = _result(program, "CUBIN") if is_known else ptx
            return archive(code=code, ptx=ptx, source=source.encode())
        finally:
            _call("DestroyProgram", ctypes.byref(program))


def member(library: bytes, name: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(library)) as opened:
        return opened.read(name)


def archive(**members: bytes) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as opened:
        for name, contents in members.items():
            opened.writestr(name, contents)
    return file.getvalue()


@functools.cache
def _library() -> ctypes.CDLL:
    """Importing torch has loaded it, so its name is enough to find it."""
    if not torch.version.cuda:
        raise CompileError("this build of torch has no CUDA, and so no NVRTC")
    if tuple(map(int, torch.version.cuda.split(".")[:2])) < _OLDEST_RELEASE:
        raise CompileError(f"torch has the NVRTC of CUDA {torch.version.cuda}, and 12.1 is needed")
    try:
        library = ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.split('.')[0]}")
    except OSError as error:
        raise CompileError(f"NVRTC does not load: {error}") from None
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := _library()[f"nvrtc{name}"](*arguments):
        raise CompileError(_library().nvrtcGetErrorString(status).decode())


def _release() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("Version", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _result(program: ctypes.c_void_p, name: str) -> bytes:
    _call(f"Get{name}Size", program, ctypes.byref(size := ctypes.c_size_t()))
    _call(f"Get{name}", program, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)
