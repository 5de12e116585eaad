"""Compiles any CUDA library to PTX with nvcc, as the build does for those that it ships."""

import shutil

from fusedopt.backends.native import library, nvrtc
from fusedopt.backends.native.cpu import compile_in_folder
from fusedopt.backends.native.finder import Compiler
from tests.support.environment import require


class Nvcc(Compiler):
    shipped_target = library.cuda_target()

    def __init__(self, architecture=None, flags=()):
        own = ("-x", "cu", "-ptx", "-arch=compute_75", *(flags or self.shipped_target.flags))
        self.target = library.Target("cuda", "compute_75", own)

    def describe(self):
        require(shutil.which("nvcc"), "nvcc is not in PATH")
        return "nvcc"

    def ptx(self, source):
        return compile_in_folder([self.describe(), *self.target.flags], source, library.headers())

    def compile(self, source):
        return nvrtc.archive(code=(ptx := self.ptx(source)), ptx=ptx)
