// The Python bindings of an engine, which fusedopt/backends/native.py calls.
//
// Memory arrives as plain addresses that Python has checked. Nothing here depends on torch, so one
// binary serves every torch release.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <functional>

#include "core/engine.h"

namespace fusedopt {

namespace py = pybind11;

// The addresses that change from one step to the next. `workspace` points at the tables, and
// scratch memory lies below them, at negative offsets.
struct StepMemory {
  uintptr_t workspace, host_words, previous_words, status, found_inf;

  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }

  const GradStatus* status_for(When when) const {
    if (when == When::kAlways) return at<GradStatus>(0);
    return reinterpret_cast<GradStatus*>(status) + (when == When::kSkipped);
  }

  Frame frame(const FrameOffsets& f) const {
    return {at<int64_t>(f.table),
            f.rows,
            f.width,
            f.chunks,
            f.longest_chunk,
            {Encoding(f.param), Encoding(f.grad), Encoding(f.state), Master(f.master)},
            at<void>(f.coefficients),
            at<float>(f.partials),
            at<double>(f.sums),
            f.positions,
            f.grad_squares == 0 ? nullptr : at<double>(f.grad_squares),
            status_for(When(f.when)),
            at<double>(f.options)};
  }
};

// A list of kernel launches that a plan builds once, and that each step runs in one call. Python
// handles Ctrl-C only between calls, so it cannot stop a step between two of these launches.
template <class Target>
class Launches {
 public:
  using Fields = std::array<int64_t, sizeof(FrameOffsets) / 8>;

  explicit Launches(const Engine<Target>& engine) : engine_(engine) {}

  void upload(int64_t count) {
    launches_.push_back([=, upload = engine_.upload](const StepMemory& memory, Target target) {
      const HostWords words{reinterpret_cast<int64_t*>(memory.host_words),
                            reinterpret_cast<int64_t*>(memory.previous_words), count};
      upload(words, memory.at<int64_t>(0), target);
    });
  }

  void prologue(const Fields& frame, int stage) { append(kernels_of(stage).prologue, frame); }
  void sweep(const Fields& frame, int stage) { append(kernels_of(stage).sweep, frame); }

  void slab_pass(const Fields& frame, int last_stage, int64_t start, int body, int tail,
                 int buffers, int shape_column, int summed_lines) {
    for (int i = 0; i < engine_.slab_kernel_count; ++i) {
      if (std::strcmp(engine_.slab_kernels[i].id, kernels_of(last_stage).id) != 0) continue;
      const SlabPass pass{start, body, tail, buffers, shape_column, Per(summed_lines)};
      return append(engine_.slab_kernels[i].run, frame, pass);
    }
    throw py::index_error("no tiled program ends with this stage");
  }

  void fold(const Fields& frame, int first_sum, int count, unsigned peaks) {
    append(engine_.fold, frame, Fold{first_sum, count, peaks});
  }

  void fold_lines(const Fields& frame, int column, int slot, bool is_peak) {
    append(engine_.fold_lines, frame, LineFold{column, slot, is_peak});
  }

  void grad_status(int64_t statistics, int64_t positions, bool skip_nonfinite, int64_t controls) {
    launches_.push_back([=, kernel = engine_.grad_status](const StepMemory& memory, Target target) {
      kernel({memory.at<double>(statistics), positions, reinterpret_cast<float*>(memory.found_inf),
              skip_nonfinite, memory.at<int64_t>(controls),
              reinterpret_cast<GradStatus*>(memory.status)},
             target);
    });
  }

  void run(uintptr_t workspace, uintptr_t words, uintptr_t previous_words, uintptr_t status,
           uintptr_t found_inf, Target target) const {
    const StepMemory memory{workspace, words, previous_words, status, found_inf};
    for (const auto& launch : launches_) launch(memory, target);
  }

 private:
  const StageKernels<Target>& kernels_of(int stage) const {
    if (stage < 0 || stage >= engine_.stage_count) throw py::index_error("no such stage");
    return engine_.stages[stage];
  }

  template <class Kernel, class... Arguments>
  void append(Kernel kernel, const Fields& fields, Arguments... arguments) {
    FrameOffsets offsets;
    std::memcpy(&offsets, fields.data(), sizeof offsets);
    launches_.push_back([=](const StepMemory& memory, Target target) {
      kernel(memory.frame(offsets), arguments..., target);
    });
  }

  Engine<Target> engine_;
  std::vector<std::function<void(const StepMemory&, Target)>> launches_;
};

template <class Target>
void bind_engine(py::module_& module) {
  module.attr("layout_digest") = kLayoutDigest;

  py::class_<Engine<Target>>(module, "Engine", py::module_local())
      .def_property_readonly("stage_ids", [](const Engine<Target>& engine) {
        py::list ids;
        for (int i = 0; i < engine.stage_count; ++i) ids.append(engine.stages[i].id);
        return ids;
      });

  using Bound = Launches<Target>;
  py::class_<Bound>(module, "Launches", py::module_local())
      .def(py::init<const Engine<Target>&>())
      .def("upload", &Bound::upload)
      .def("prologue", &Bound::prologue)
      .def("sweep", &Bound::sweep)
      .def("slab_pass", &Bound::slab_pass)
      .def("fold", &Bound::fold)
      .def("fold_lines", &Bound::fold_lines)
      .def("grad_status", &Bound::grad_status)
      .def("run", &Bound::run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace fusedopt
