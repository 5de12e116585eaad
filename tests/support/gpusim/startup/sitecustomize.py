"""Python runs this file as it starts, because __main__.py has put this folder on PYTHONPATH."""

import wrapt

from tests.support.gpusim import runtime


@wrapt.when_imported("torch")
def _simulate_under_torch(torch):
    runtime.start()

    from tests.support.gpusim import collectives, kernels, operations

    for part in (operations, collectives, kernels):
        part.install()


@wrapt.when_imported("triton")
def _interpret_tritons_kernels(triton):
    def define(module, function, name, files, digest):
        from tests.support.gpusim import kernels

        with open(files[f"{name}.ptx"]) as ptx:
            kernels.define(function, name, ptx.read())

    triton.knobs.runtime.kernel_load_end_hook.add(define)


# Python only prints an error that is raised here. The hooks above are in place by now, so the same
# error then stops the import of torch, and no script goes on without its GPUs.
runtime.library()
