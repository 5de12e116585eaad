"""The CPU and CUDA back ends, which run the kernels of csrc/.

The unit of compilation is a **library**: the kernels of one program, for some storage formats and
one kind of processor. It is shipped in the package, or else cached, or else compiled at first use.

    library.py   what a library is, and the name of its file
    choice.py    which libraries serve a program, and which are built ahead
    finder.py    shipped, else cached, else compiled
    cache.py     the cache folder
    backend.py   turns a plan's kernels into one native call
    cpu.py       the C++ compiler, and loading what it makes
    cuda.py      NVRTC, and loading what it or nvcc makes
    module.py    imports fusedopt._native
"""
