#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/launcher.h"
#include "cuda/multi_tensor_apply.cuh"
#include "generated/stages.h"

namespace fusedopt {
namespace {

// This module has its own copy of the CUDA runtime. It shares contexts and streams with torch's
// through the driver, but not error state, so every call is checked here.
void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver) {
    message += " (the NVIDIA driver is missing, or too old for CUDA " +
               std::to_string(CUDART_VERSION / 1000) + "; update it, or build with an older nvcc)";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message += " (build again with this GPU in TORCH_CUDA_ARCH_LIST)";
  }
  throw std::runtime_error(message);
}

// This calls cudaSetDevice only if the device differs, because that call makes the device's primary
// context current. It would take the thread out of another context on the same device, such as a
// green context.
void use_device(int device) {
  int current = -1;
  check(cudaGetDevice(&current));
  if (current != device) check(cudaSetDevice(device));
}

unsigned blocks_for(int64_t items, int items_per_block = 1) {
  const int64_t blocks = (items + items_per_block - 1) / items_per_block;
  if (blocks > INT32_MAX) throw std::runtime_error("more blocks than a CUDA grid can hold");
  return unsigned(blocks);
}

// `shared_bytes` is the dynamic shared memory of each block.
struct Grid {
  unsigned x, y = 1;
  size_t shared_bytes = 0;
};

template <class... Args>
void launch(void (*kernel)(Args...), Grid grid, Target target, const Args&... args) {
  void* arguments[] = {const_cast<Args*>(&args)...};
  use_device(target.device);
  // Older toolkits cannot deduce the kernel's type.
  check(cudaLaunchKernel<void(Args...)>(kernel, dim3(grid.x, grid.y), dim3(kThreads), arguments,
                                        grid.shared_bytes,
                                        reinterpret_cast<cudaStream_t>(target.stream)));
}

template <class Stage>
void prologue(const Frame& frame, Target target) {
  launch(prologue_kernel<Stage>, {blocks_for(frame.rows, kThreads)}, target, frame);
}

template <class Stage, bool kEightBit = false>
void sweep(const Frame& frame, Target target) {
  if constexpr (kHasEightBitKernel<Stage> && !kEightBit) {
    if (frame.format.state == Encoding::kEightBit) return sweep<Stage, true>(frame, target);
  }
  if constexpr (Stage::kWalk == Walk::kTiles) {
    launch(tile_kernel<Stage, kEightBit>, {blocks_for(frame.chunks, kWarps)}, target, frame);
  } else {
    const unsigned slices = blocks_for(frame.longest_chunk, kBlockElements<Stage, kEightBit>);
    launch(sweep_kernel<Stage, kEightBit>, {blocks_for(frame.chunks * slices)}, target, frame,
           slices);
  }
}

template <class... Stage>
void slab_pass(const Frame& frame, SlabPass pass, Target target) {
  const size_t shared_bytes = (pass.buffers + 1) * kPaddedSlab * sizeof(float);
  launch(slab_kernel<Stage...>, {blocks_for(frame.chunks), 1, shared_bytes}, target, frame, pass);
}

// Uploads only the words that differ from the last step's. Returns false, and launches nothing, if
// they are too many for one patch.
bool upload_changes(HostWords host, int64_t* destination, Target target) {
  TablePatch patch;
  patch.destination = destination, patch.count = 0;
  for (int i = 0; i < host.count; ++i) {
    if (host.words[i] == host.previous[i]) continue;
    if (patch.count == kPatchWords) return false;
    patch.indices[patch.count] = i, patch.words[patch.count++] = host.words[i];
  }
  if (patch.count > 0) launch(patch_kernel, {blocks_for(patch.count, kThreads)}, target, patch);
  return true;
}

void upload(HostWords host, int64_t* destination, Target target) {
  if (host.previous != nullptr && upload_changes(host, destination, target)) return;
  TablePiece piece;
  for (int64_t sent = 0; sent < host.count; sent += kTablePieceWords) {
    piece.destination = destination + sent;
    piece.count = int(std::min<int64_t>(kTablePieceWords, host.count - sent));
    std::copy_n(host.words + sent, piece.count, piece.words);
    launch(upload_kernel, {blocks_for(piece.count, kThreads)}, target, piece);
  }
}

void fold(const Frame& frame, Fold sums, Target target) {
  launch(fold_kernel, {blocks_for(frame.rows), unsigned(sums.count)}, target, frame, sums);
}

void fold_lines(const Frame& frame, LineFold lines, Target target) {
  const unsigned blocks =
      std::max<unsigned>(blocks_for(frame.longest_chunk, kThreads),
                         std::min<int64_t>(frame.longest_chunk, kLongLineBlocks));
  launch(fold_lines_kernel, {blocks_for(frame.chunks), blocks}, target, frame, lines);
}

void grad_status(const GradStatusInputs& inputs, Target target) {
  launch(grad_status_kernel, {1}, target, inputs);
}

template <class... Stage>
SlabKernel<Target> slab_kernel_of(List<Stage...>) {
  return {LastOf<Stage...>::kId, slab_pass<Stage...>};
}

template <class... Stage, class... Program>
Engine<Target> make_engine(List<Stage...>, List<Program...>) {
  static const StageKernels<Target> kernels[] = {{Stage::kId, prologue<Stage>, sweep<Stage>}...};
  static const SlabKernel<Target> slab_kernels[] = {slab_kernel_of(Program{})...};
  return {kernels, sizeof...(Stage), slab_kernels, sizeof...(Program), upload,
          fold,    fold_lines,       grad_status};
}

}  // namespace

Engine<Target> cuda_engine() { return make_engine(Stages{}, TiledPrograms{}); }

int probe(int device) {
  cudaFuncAttributes attributes;
  use_device(device);
  // Any CUDA 12 runtime starts on a 12.0 driver, which takes no kernel arguments beyond 4 KB.
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  if (driver < 12010)
    throw std::runtime_error("the NVIDIA driver is older than CUDA 12.1; update it");
  check(cudaFuncGetAttributes(&attributes, upload_kernel));
  return attributes.binaryVersion;
}

int toolkit_version() { return CUDART_VERSION; }

}  // namespace fusedopt
