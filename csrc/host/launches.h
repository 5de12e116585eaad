// The list of launches that a step runs. Memory arrives as plain addresses that Python has checked.
#pragma once

#include <array>
#include <cstddef>
#include <functional>

#include "host/engine.h"

namespace fusedopt {

static_assert(offsetof(GradStatus, skip) == kSkipByte && sizeof(GradStatus) == kStatusBytes);

// The addresses that change from one step to the next. `workspace` points at the tables, and
// scratch memory lies below them, at negative offsets.
struct StepMemory {
  uintptr_t workspace, host_words, status, found_inf;

  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }

  const GradStatus* status_for(When when) const {
    if (when == When::kAlways) return at<GradStatus>(0);
    return reinterpret_cast<GradStatus*>(status) + (when == When::kSkipped);
  }

  KernelArgs args(const KernelOffsets& f) const {
    return {at<int64_t>(f.table),
            f.rows,
            f.width,
            f.chunks,
            f.longest_chunk,
            {Encoding(f.param), Encoding(f.grad), Encoding(f.state), Master(f.master)},
            f.block == kShortBlock,
            at<void>(f.coefficients),
            at<float>(f.partials),
            at<double>(f.sums),
            f.param_count,
            f.grad_squares == 0 ? nullptr : at<double>(f.grad_squares),
            status_for(When(f.when)),
            at<double>(f.options)};
  }
};

// A list of kernel launches that a plan builds once, and that each step runs in one call. Python
// handles Ctrl-C only between calls, so it cannot stop a step between two of these launches.
class Launches {
 public:
  using Fields = std::array<int64_t, sizeof(KernelOffsets) / 8>;

  explicit Launches(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  void upload(int64_t count) {
    launches_.push_back([=](Engine& engine, const StepMemory& memory, Executor executor) {
      const HostWords words{reinterpret_cast<int64_t*>(memory.host_words), count};
      engine.upload(words, memory.at<int64_t>(0), executor);
    });
  }

  void per_tensor(const Fields& fields, Kernel kernel) {
    append(fields, [=](Engine& engine, const KernelArgs& args, Executor executor) {
      engine.per_tensor(kernel, args, executor);
    });
  }

  void elementwise(const Fields& fields, Kernel kernel, int slice) {
    append(fields, [=](Engine& engine, const KernelArgs& args, Executor executor) {
      engine.elementwise(kernel, args, slice, executor);
    });
  }

  void slab_pass(const Fields& fields, Kernel kernel, int64_t start, int body, int tail,
                 int buffers, int shape_column, int summed_lines) {
    const SlabPass pass{start, body, tail, buffers, shape_column, Per(summed_lines)};
    append(fields, [=](Engine& engine, const KernelArgs& args, Executor executor) {
      engine.slab_pass(kernel, args, pass, executor);
    });
  }

  void reduce(const Fields& fields, int first_sum, int count, unsigned peaks) {
    append(fields, [=](Engine& engine, const KernelArgs& args, Executor executor) {
      engine.reduce(args, {first_sum, count, peaks}, executor);
    });
  }

  void reduce_lines(const Fields& fields, int column, int slot, bool is_peak) {
    append(fields, [=](Engine& engine, const KernelArgs& args, Executor executor) {
      engine.reduce_lines(args, {column, slot, is_peak}, executor);
    });
  }

  void grad_status(int64_t statistics, int64_t param_count, bool skip_nonfinite, int64_t controls) {
    launches_.push_back([=](Engine& engine, const StepMemory& memory, Executor executor) {
      engine.grad_status(
          {memory.at<double>(statistics), param_count, reinterpret_cast<float*>(memory.found_inf),
           skip_nonfinite, memory.at<int64_t>(controls),
           reinterpret_cast<GradStatus*>(memory.status)},
          executor);
    });
  }

  void run(uintptr_t workspace, uintptr_t words, uintptr_t status, uintptr_t found_inf,
           Executor executor) const {
    const StepMemory memory{workspace, words, status, found_inf};
    engine_->enter();
    for (const auto& launch : launches_) launch(*engine_, memory, executor);
  }

 private:
  template <class Launch>
  void append(const Fields& fields, Launch launch) {
    KernelOffsets offsets;
    std::memcpy(&offsets, fields.data(), sizeof offsets);
    launches_.push_back([=](Engine& engine, const StepMemory& memory, Executor executor) {
      launch(engine, memory.args(offsets), executor);
    });
  }

  std::shared_ptr<Engine> engine_;
  std::vector<std::function<void(Engine&, const StepMemory&, Executor)>> launches_;
};

}  // namespace fusedopt
