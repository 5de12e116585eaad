// How kernels read the tables. fusedopt/backends/tables/layout.py defines and explains their
// layout.
//
// Tensors are cut into chunks, which are numbered through the whole table. A chunk is the unit of
// work of a CUDA block or a CPU thread, and also the unit of summation.
#pragma once

#include "generated/layout.h"

namespace fusedopt {

template <class... Type>
struct List {};

FUSEDOPT_INLINE int at_most(int limit, int64_t count) { return count < limit ? int(count) : limit; }

// Stochastic rounding needs an element's index in the whole tensor. Element i of a shard has the
// index first + i + i / run * skip, modulo 2^32.
struct Numbering {
  uint32_t seed, first, run, skip;
};

struct Format {
  Encoding param = Encoding::kFp32, grad = Encoding::kFp32, state = Encoding::kFp32;
  Master master = Master::kNone;
};

struct GradStatus {
  float grad_norm;
  bool skip;
};

struct Row {
  const int64_t* words;

  FUSEDOPT_INLINE int64_t operator[](int column) const { return words[column]; }
  FUSEDOPT_INLINE void* address(int column) const { return reinterpret_cast<void*>(words[column]); }
  FUSEDOPT_INLINE double& scalar(int column) const {
    return *static_cast<double*>(address(column));
  }
  FUSEDOPT_INLINE Numbering numbering() const {
    const int64_t low = words[kNumbering], high = words[kNumbering + 1];
    return {uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)};
  }
};

// The argument of every kernel. All its pointers are into the memory of the kernel's device.
struct KernelArgs {
  const int64_t* table;
  int64_t rows, width, chunks, longest_chunk;
  Format format;
  bool has_short_blocks;  // whether kShortBlock codes share an exponent, and not kBlock
  void* coefficients;     // [rows], of the stage's own struct
  float* partials;        // [sums of the stage][chunks]
  double* sums;           // [sums of the program][param_count]
  int64_t param_count;
  const double* grad_squares;  // [param_count], or null if the step does not measure the gradients
  const GradStatus* status;
  const double* options;  // [groups][options of the program]

  FUSEDOPT_INLINE Row row(int64_t index) const { return {table + index * width}; }

  FUSEDOPT_INLINE int64_t end_chunk(int64_t index) const {
    return index + 1 < rows ? row(index + 1)[kFirstChunk] : chunks;
  }

  // Finds the last row that starts at or before `chunk`. That skips the rows of empty tensors.
  FUSEDOPT_INLINE int64_t row_of_chunk(int64_t chunk) const {
    int64_t low = 0, high = rows;
    while (high - low > 1) {
      const int64_t middle = (low + high) >> 1;
      (row(middle)[kFirstChunk] <= chunk ? low : high) = middle;
    }
    return low;
  }

  FUSEDOPT_INLINE float* partials_of(int term) const { return partials + term * chunks; }
  FUSEDOPT_INLINE double& sum(int index, Row of) const {
    return sums[index * param_count + of[kParamIndex]];
  }
};

struct Chunk {
  int64_t first;
  int size;

  FUSEDOPT_INLINE Chunk(Row row, int64_t number)
      : first((number - row[kFirstChunk]) * kChunk), size(at_most(kChunk, row[kNumel] - first)) {}

  // Cuts the chunk into parts of `length` elements, and returns part `index`. A part that lies past
  // the chunk's end has a size of zero or less.
  FUSEDOPT_INLINE Chunk slice(int index, int length) const {
    Chunk part = *this;
    part.first += index * length, part.size = at_most(length, size - index * length);
    return part;
  }
};

// The range of sums that a reduction completes. Bit i of `peaks` is set if sum `first_sum + i` is a
// maximum.
struct Reduction {
  int first_sum, count;
  unsigned peaks;
};

// The argument of a reduction over a table of lines. `column` is where a row has the `Lines` record
// of the partial results, and `slot` receives each line's result.
struct LineReduction {
  int column, slot;
  bool is_peak;
};

// The argument of a pass over a table of slabs. The instructions lie `start` words after the
// table's first word. The body runs on every slab, and the tail after each chunk of summed lines.
struct SlabPass {
  int64_t start;
  int body, tail;  // the numbers of instructions
  int buffers, shape_column;
  Per summed_lines;  // only if there is a tail
};

// Every kernel of a CPU library has this type. It serves one row of the table in a per-tensor
// kernel, and otherwise chunk, tile or slab `number` of that row. Only a pass over slabs reads
// `pass`.
using CpuKernel = void(const KernelArgs& args, const SlabPass& pass, int64_t row, int64_t number);

// The argument of the kernel that turns the gradient statistics into the gradient status.
struct GradStatusInputs {
  const double* statistics;  // [squares, non-finite][param_count]
  int64_t param_count;
  const float* found_inf;  // a gradient scaler's flag, or null
  bool skip_nonfinite;
  const int64_t* controls;  // the history's address or 0, and `skip_spikes` as a double or 0
  GradStatus* status;       // [for the kernels of a step that is taken, for those of a skipped one]
};

}  // namespace fusedopt
