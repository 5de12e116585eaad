// Shares the calls of a CPU library's kernels among threads. So a library needs no OpenMP, and a
// process has one pool of threads whichever compiler has made its libraries.

#include <algorithm>

#include "core/grad_status.h"
#include "cpu/reduce.h"
#include "host/engine.h"
#include "host/ieee_mode.h"

namespace fusedopt {
namespace {

// Threads take chunks in shares. Shares of kLargestShare are 3% faster than shares of
// kSmallestShare, but each thread needs about kSharesPerThread shares to balance the load. A table
// with no more work than one smallest share stays on the calling thread.
constexpr int64_t kSmallestShare = 8, kLargestShare = 64, kSharesPerThread = 8;

// Whether the table has so little work that waking another thread could take longer than doing it.
bool is_small(const KernelArgs& args) {
  // Starting a chunk costs about as much as this many elements.
  constexpr int64_t kChunkOverhead = 64, kLimit = kSmallestShare * (kChunk + kChunkOverhead);
  int64_t work = args.chunks * kChunkOverhead;
  for (int64_t row = 0; row < args.rows && work <= kLimit; ++row) work += args.row(row)[kNumel];
  return work <= kLimit;
}

// Calls `visit(row, chunk)` for every chunk, tile or slab of the table, unless the step is skipped.
template <class Visit>
void for_each_chunk(const KernelArgs& args, int threads, Visit visit) {
  if (args.status->skip) return;
  const auto visit_from = [&](int64_t& row, int64_t chunk) {
    while (args.end_chunk(row) <= chunk) ++row;
    visit(row, chunk);
  };
  if (is_small(args)) {
    const IeeeMode ieee_mode;
    for (int64_t row = 0, chunk = 0; chunk < args.chunks; ++chunk) visit_from(row, chunk);
    return;
  }
  const int share =
      int(std::clamp(args.chunks / (kSharesPerThread * threads), kSmallestShare, kLargestShare));
#pragma omp parallel num_threads(threads)
  {
    const IeeeMode ieee_mode;
    int64_t row = 0;
#pragma omp for schedule(monotonic : dynamic, share) nowait
    for (int64_t chunk = 0; chunk < args.chunks; ++chunk) visit_from(row, chunk);
  }
}

class CpuEngine final : public Engine {
 public:
  void upload(HostWords host, int64_t* destination, Executor) override {
    memcpy(destination, host.words, host.count * sizeof *destination);
  }

  void per_tensor(Kernel kernel, const KernelArgs& args, Executor) override {
    if (args.status->skip) return;
    const IeeeMode ieee_mode;
    for (int64_t row = 0; row < args.rows; ++row) function_of(kernel)(args, {}, row, 0);
  }

  void elementwise(Kernel kernel, const KernelArgs& args, int, Executor threads) override {
    call_for_each_chunk(kernel, args, {}, threads);
  }

  void slab_pass(Kernel kernel, const KernelArgs& args, SlabPass pass, Executor threads) override {
    call_for_each_chunk(kernel, args, pass, threads);
  }

  void reduce(const KernelArgs& args, Reduction sums, Executor) override {
    if (args.status->skip) return;
    const IeeeMode ieee_mode;
    for (int term = 0; term < sums.count; ++term) {
      for (int64_t row_number = 0; row_number < args.rows; ++row_number) {
        const Row row = args.row(row_number);
        const float* partials = args.partials_of(term) + row[kFirstChunk];
        const int64_t count = args.end_chunk(row_number) - row[kFirstChunk];
        args.sum(sums.first_sum + term, row) = folded(sums.peaks >> term & 1, partials, count);
      }
    }
  }

  void reduce_lines(const KernelArgs& args, LineReduction lines, Executor threads) override {
    for_each_chunk(args, int(threads), [&](int64_t row, int64_t number) {
      const Chunk chunk(args.row(row), number);
      const auto fold_some = lines.is_peak ? fold_neighbours<true> : fold_neighbours<false>;
      for (int done = 0; done < chunk.size;) {
        done += fold_some(args.row(row), lines, chunk.first + done, chunk.size - done);
      }
    });
  }

  void grad_status(const GradStatusInputs& inputs, Executor) override {
    const IeeeMode ieee_mode;
    write_grad_status(inputs, folded(false, inputs.statistics, inputs.param_count),
                      folded(false, inputs.statistics + inputs.param_count, inputs.param_count));
  }

 private:
  static CpuKernel* function_of(Kernel kernel) { return reinterpret_cast<CpuKernel*>(kernel); }

  // The kernel is one that csrc/cpu/library.h exports. Only a kernel for slabs reads `pass`.
  static void call_for_each_chunk(Kernel kernel, const KernelArgs& args, SlabPass pass,
                                  Executor threads) {
    for_each_chunk(args, int(threads), [&](int64_t row, int64_t number) {
      function_of(kernel)(args, pass, row, number);
    });
  }
};

}  // namespace

std::shared_ptr<Engine> cpu_engine() { return std::make_shared<CpuEngine>(); }

// The features match the flags in fusedopt/backends/native/library.py.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back("avx512");
  }
  // AVX2's libraries also need F16C. Not every compiler can test for that, but every CPU with AVX2
  // has it.
  if (__builtin_cpu_supports("avx2")) found.push_back("avx2");
#endif
  found.push_back("portable");
  return found;
}

}  // namespace fusedopt
