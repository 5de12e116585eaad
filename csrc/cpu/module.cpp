#include "core/bindings.h"
#include "cpu/engines.h"

namespace fusedopt {
namespace {

// The engines that this CPU can run, widest first. The features match the flags in CMakeLists.txt.
py::list supported_engines() {
  py::list engines;
#ifdef FUSEDOPT_X86_ENGINES
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    engines.append(py::make_tuple("avx512", avx512_engine));
  }
  // The AVX2 engine also needs F16C. Not every compiler can test for that, but every CPU with AVX2
  // has it.
  if (__builtin_cpu_supports("avx2")) engines.append(py::make_tuple("avx2", avx2_engine));
#endif
  engines.append(py::make_tuple("portable", portable_engine));
  return engines;
}

}  // namespace
}  // namespace fusedopt

PYBIND11_MODULE(_cpu, module) {
  fusedopt::bind_engine<fusedopt::Threads>(module);
  module.def("engines", fusedopt::supported_engines);
}
