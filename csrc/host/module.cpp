// fusedopt._native, the only compiled code that depends on Python's version. Nothing here depends
// on torch, so one binary serves every torch release.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/launches.h"

namespace py = pybind11;

namespace fusedopt {

void bind_inputs(py::module_& module);

// Runs the launches, and then `target[key] = value` for each of the `assignments`. Python handles
// signals only between calls, so no handler can see the one without the other.
void run(const Launches& launches, uintptr_t workspace, uintptr_t words, uintptr_t status,
         uintptr_t found_inf, Executor executor, py::list assignments) {
  {
    const py::gil_scoped_release without_gil;
    launches.run(workspace, words, status, found_inf, executor);
  }
  for (const py::handle assignment : assignments) {
    const auto parts = py::reinterpret_borrow<py::tuple>(assignment);
    if (PyObject_SetItem(parts[0].ptr(), parts[1].ptr(), parts[2].ptr()) != 0) {
      throw py::error_already_set();
    }
  }
}

}  // namespace fusedopt

PYBIND11_MODULE(_native, module) {
  using namespace fusedopt;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  module.attr("layout_digest") = kLayoutDigest;
  module.attr("interface_digest") = FUSEDOPT_INTERFACE_DIGEST;
  bind_inputs(module);

  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine", py::module_local());
  module.def("cpu_engine", cpu_engine);
  module.def("instruction_sets", instruction_sets);

  py::class_<CudaEngine, Engine, std::shared_ptr<CudaEngine>>(module, "CudaEngine",
                                                              py::module_local())
      .def(py::init(&CudaEngine::open))
      .def("architecture", &CudaEngine::architecture)
      .def("load", &CudaEngine::load, WithoutGil())
      .def("kernel", &CudaEngine::kernel, WithoutGil())
      .def("use_common_kernels", &CudaEngine::use_common_kernels, WithoutGil());

  py::class_<Launches>(module, "Launches", py::module_local())
      .def(py::init<std::shared_ptr<Engine>>())
      .def("upload", &Launches::upload)
      .def("per_tensor", &Launches::per_tensor)
      .def("elementwise", &Launches::elementwise)
      .def("slab_pass", &Launches::slab_pass)
      .def("reduce", &Launches::reduce)
      .def("reduce_lines", &Launches::reduce_lines)
      .def("grad_status", &Launches::grad_status)
      .def("run", run);
}
