// Slabs, for tensors whose matrices are too small or too thin to fill a tile.
//
// A slab is up to kSlab consecutive elements, which make a whole number of tiles. One kernel runs a
// pass over each slab. A pass is a short list of instructions that takes the slab through several
// stages, while the values of its lines stay in buffers: in shared memory on a GPU, and on the
// stack on a CPU. fusedopt/plan/slabs.py cuts the slabs, and fusedopt/backends/tables/passes.py
// writes the instructions.
//
// Each engine supplies a class `Buffers`, with the methods that `execute` and `run_stage` call.
#pragma once

#include "core/apply.h"
#include "core/tile.h"

namespace fusedopt {

class Slab {
 public:
  // `number` counts slabs through the whole table. From column `shape` on, the row has a tile's
  // height and width, and the number of tiles in a slab.
  FUSEDOPT_INLINE Slab(Row row, int shape, int64_t number)
      : height(int(row[shape])),
        width(int(row[shape + 1])),
        tiles_(int(row[shape + 2])),
        number_(number - row[kFirstChunk]),
        left_(row[kNumel] - number_ * size()) {}

  // The shape of each tile in the slab.
  const int height, width;

  FUSEDOPT_INLINE int size() const { return tiles_ * height * width; }
  FUSEDOPT_INLINE void advance() { ++number_, left_ -= size(); }

  // Returns this slab's part of an array that has one value for each element, each row, and so on,
  // as `per` says. Each tile counts as having columns of its own, because it leaves its own partial
  // result for each column.
  FUSEDOPT_INLINE Span span(Per per) const {
    const int elements = at_most(size(), left_);
    if (per == Per::kElement) return {number_ * size(), elements};
    if (per == Per::kRow) return {number_ * tiles_ * height, covering(elements, width)};
    const int tiles = covering(elements, height * width);
    if (per == Per::kColumn) return {number_ * tiles_ * width, at_most(tiles * width, elements)};
    if (per == Per::kTile) return {number_ * tiles_, tiles};
    return {number_, 1};
  }

  // How many slabs together hold one chunk of `lines`. This is a power of two, which the two tests
  // below rely on.
  FUSEDOPT_INLINE int slabs_in_chunk(Per lines) const {
    return kChunk / (tiles_ * (lines == Per::kRow ? height : width));
  }
  FUSEDOPT_INLINE bool starts_run_of(int slabs) const { return (number_ & (slabs - 1)) == 0; }
  FUSEDOPT_INLINE bool ends_run_of(int slabs) const {
    return (~number_ & (slabs - 1)) == 0 || left_ <= size();
  }

 private:
  static FUSEDOPT_INLINE int covering(unsigned count, unsigned length) {
    return int((count + length - 1) / length);
  }

  int tiles_;
  // `number_` is the slab's index within its tensor. `left_` counts the elements from this slab's
  // first to the tensor's end.
  int64_t number_, left_;
};

// An instruction lists its buffers in one word, with four bits for each.
class BufferList {
 public:
  FUSEDOPT_INLINE explicit BufferList(int64_t word) : rest_(uint64_t(word)) {}

  FUSEDOPT_INLINE int next() {
    const int buffer = rest_ & 15;
    rest_ >>= 4;
    return buffer;
  }

 private:
  uint64_t rest_;
};

// Runs one stage on a slab. For a stage over elements, the instruction's source buffers hold the
// line inputs, and the elements themselves move straight to and from memory. For a stage over
// lines, the sources hold the slots that the stage reads. The target buffers receive the slots of
// lines that the stage writes, and then its terms.
template <class Stage, class Buffers>
FUSEDOPT_INLINE void run_stage(KernelArgs args, Format format, int64_t row, const Slab& slab,
                               const SlabInstruction& instruction, Buffers& buffers) {
  constexpr bool kOverLines = Stage::kWalk == Walk::kLines;
  constexpr int kInputs = kOverLines ? Stage::kSlots : Stage::kLineInputs;
  args.coefficients = static_cast<char*>(args.coefficients) + instruction.coefficients;
  const Tensor<Stage> tensor(args, row);
  const Span all = slab.span(Per(instruction.per));

  float *inputs[kInputs + 1] = {}, *outputs[kInputs + 1] = {}, *results[Stage::kTerms + 1] = {};
  BufferList sources(instruction.sources), targets(instruction.targets);
  FUSEDOPT_UNROLL
  for (int i = 0; i < kInputs; ++i) {
    if (!kOverLines || Stage::kReads >> i & 1) inputs[i] = buffers[sources.next()];
    if (kOverLines && Stage::kWrites >> i & 1) outputs[i] = buffers[targets.next()];
  }
  FUSEDOPT_UNROLL
  for (int i = 0; i < Stage::kTerms; ++i) results[i] = buffers[targets.next()];

  if constexpr (!kOverLines) {
    tensor.for_each_input(format, {all.first + all.count, all.count},
                          [&](const void* next, int bytes) { buffers.expect(next, bytes); });
  }
  buffers.for_each_pack(all.count, [&](int offset, int count) FUSEDOPT_INLINE_LAMBDA {
    const Span span{all.first + offset, count};
    Packs<kInputs> values = {};
    Packs<Stage::kTerms> terms;
    FUSEDOPT_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      if (!kOverLines || Stage::kReads >> i & 1) values[i] = buffers.read(inputs[i], offset);
    }
    if constexpr (kOverLines) {
      tensor.compute(count, values, nullptr, terms);
      FUSEDOPT_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        if (Stage::kWrites >> i & 1) buffers.write(outputs[i], offset, values[i]);
      }
    } else {
      tensor.update(format, span, tensor.fetch_inputs(format, span), values, terms);
    }
    // The reference starts every sum from +0, which turns -0 into +0. Adding the zero here gives
    // the same bits, and lets a reduction skip lines that have only one element.
    FUSEDOPT_UNROLL
    for (int i = 0; i < Stage::kTerms; ++i)
      buffers.write(results[i], offset, terms[i] + splat(0.0f));
  });
  FUSEDOPT_UNROLL
  for (int i = 0; i < Stage::kTerms; ++i) buffers.clear_after(results[i], all.count);
}

template <class... Stage, class Buffers>
FUSEDOPT_INLINE void execute(const KernelArgs& args, SlabPass pass, int64_t row, const Slab& slab,
                             const SlabInstruction& instruction, Buffers& buffers) {
  const Per per = Per(instruction.per);
  const int source = int(instruction.sources), target = int(instruction.targets);
  const int operand = int(instruction.operand);
  const auto array = [&] { return static_cast<float*>(args.row(row).address(operand)); };
  const auto span = [&] {
    if (per != Per::kChunk) return slab.span(per);
    return Span{slab.span(pass.summed_lines).first / kChunk, 1};
  };
  const Opcode opcode = Opcode(instruction.opcode);
  if (opcode == Opcode::kRun) {
    int stage = 0;
    ((stage++ == operand ? buffers.template run<Stage>(args, row, slab, instruction) : void()),
     ...);
  } else if (opcode == Opcode::kLoad) {
    buffers.load(target, array(), span());
  } else if (opcode == Opcode::kStore) {
    buffers.store(source, array(), span());
  } else if (opcode == Opcode::kGather) {
    buffers.gather(target, Lines::at(args.row(row), operand));
  } else if (opcode == Opcode::kSpread) {
    buffers.spread(target, source, slab, per);
  } else if (opcode == Opcode::kAccumulate) {
    buffers.accumulate(instruction.is_peak, target, source, span());
  } else if (per == Per::kColumn) {
    buffers.reduce_columns(instruction.is_peak, source, slab);
  } else if (per == Per::kRow || per == Per::kTile) {
    buffers.reduce_rows(instruction.is_peak, source, span().count, slab.width);
  } else {
    buffers.reduce_all(instruction.is_peak, source);
  }
  buffers.wait();
}

// Runs the pass on slab `number`. A sum of the values of lines must add each chunk of lines in
// order, and a chunk spans several slabs. So in a pass with such a sum, the call for a chunk's
// first slab processes all the chunk's slabs, and the calls for the other slabs return at once.
template <class... Stage, class Buffers>
FUSEDOPT_INLINE void run_pass(const KernelArgs& args, SlabPass pass, int64_t row, int64_t number,
                              Buffers& buffers) {
  const auto* instructions = reinterpret_cast<const SlabInstruction*>(args.table + pass.start);
  Slab slab(args.row(row), pass.shape_column, number);
  const int run = pass.tail > 0 ? slab.slabs_in_chunk(pass.summed_lines) : 1;
  if (!slab.starts_run_of(run)) return;
  for (bool is_last = false; !is_last; slab.advance()) {
    is_last = slab.ends_run_of(run);
    for (int i = 0; i < pass.body + (is_last ? pass.tail : 0); ++i) {
      execute<Stage...>(args, pass, row, slab, instructions[i], buffers);
    }
  }
}

}  // namespace fusedopt
