// Loads CUDA libraries and launches their kernels, through the driver alone. The driver's contexts
// and streams are torch's too, whichever release of CUDA torch was built with.

#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <stdexcept>

#include "cuda/launch.h"
#include "host/driver.h"
#include "host/engine.h"

namespace fusedopt {
namespace {

using namespace driver;

// A reduction over lines gets up to this many blocks for each chunk, which share its long lines.
constexpr int kLongLineBlocks = 16;

Calls calls_of(const std::string& name) {
  void* const library = dlopen(name.c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("the NVIDIA driver is missing: ") + dlerror());
  Calls calls;
  bool has_all = true;
#define FUSEDOPT_FIND(call, ...)                                              \
  calls.call = reinterpret_cast<decltype(calls.call)>(dlsym(library, #call)); \
  has_all = has_all && calls.call;
  FUSEDOPT_DRIVER_CALLS(FUSEDOPT_FIND)
#undef FUSEDOPT_FIND
  // Older drivers take no kernel arguments beyond 4 KB.
  if (int version = 0; !has_all || calls.cuDriverGetVersion(&version) != 0 || version < 12010) {
    throw std::runtime_error("the NVIDIA driver is older than CUDA 12.1; update it");
  }
  return calls;
}

unsigned blocks_for(int64_t items, int items_per_block = 1) {
  const int64_t blocks = (items + items_per_block - 1) / items_per_block;
  if (blocks > INT32_MAX) throw std::runtime_error("more blocks than a CUDA grid can hold");
  return unsigned(blocks);
}

// `shared_bytes` is the dynamic shared memory of each block.
struct Grid {
  unsigned x, y = 1, shared_bytes = 0;
};

class DriverEngine final : public CudaEngine {
 public:
  DriverEngine(const std::string& driver, int index) : calls_(calls_of(driver)) {
    check(calls_.cuInit(0));
    check(calls_.cuDeviceGet(&device_, index));
  }

  int architecture() override {
    int major = 0, minor = 0;
    check(calls_.cuDeviceGetAttribute(&major, kMajorCapability, device_));
    check(calls_.cuDeviceGetAttribute(&minor, kMinorCapability, device_));
    return 10 * major + minor;
  }

  // A new thread has no context until torch makes a call in it. Any context of the right device is
  // left in place, because it may be a green context that the user has chosen.
  void enter() override {
    if (int current = -1; calls_.cuCtxGetDevice(&current) == 0 && current == device_) return;
    const std::lock_guard lock(mutex_);
    if (!primary_) check(calls_.cuDevicePrimaryCtxRetain(&primary_, device_));
    check(calls_.cuCtxSetCurrent(primary_));
  }

  // The driver loads code lazily, at the first launch. That would be in the middle of a step, so
  // `load` and `kernel` ask for the module and the function, only to make any error come now.
  uintptr_t load(const std::string& code) override {
    enter();
    const std::lock_guard lock(mutex_);
    Handle library = nullptr, module = nullptr;
    const char* const kept = codes_.emplace_back(code).c_str();
    check_code(calls_.cuLibraryLoadData(&library, kept, nullptr, nullptr, 0, nullptr, nullptr, 0));
    check_code(calls_.cuLibraryGetModule(&module, library));
    return reinterpret_cast<uintptr_t>(library);
  }

  Kernel kernel(uintptr_t library, const std::string& name) override {
    enter();
    Handle found = nullptr, function = nullptr;
    check(calls_.cuLibraryGetKernel(&found, reinterpret_cast<Handle>(library), name.c_str()));
    check(calls_.cuKernelGetFunction(&function, found));
    return reinterpret_cast<Kernel>(found);
  }

  void use_common_kernels(uintptr_t library) override {
    upload_ = kernel(library, "fusedopt_upload");
    reduce_ = kernel(library, "fusedopt_reduce");
    reduce_lines_ = kernel(library, "fusedopt_reduce_lines");
    grad_status_ = kernel(library, "fusedopt_grad_status");
  }

  void upload(HostWords host, int64_t* destination, Executor stream) override {
    TablePiece piece;
    for (int64_t sent = 0; sent < host.count; sent += TablePiece::kWords) {
      piece.destination = destination + sent;
      piece.count = int(std::min<int64_t>(TablePiece::kWords, host.count - sent));
      std::copy_n(host.words + sent, piece.count, piece.words);
      launch(upload_, {blocks_for(piece.count, kThreads)}, stream, piece);
    }
  }

  void per_tensor(Kernel kernel, const KernelArgs& args, Executor stream) override {
    launch(kernel, {blocks_for(args.rows, kThreads)}, stream, args);
  }

  void elementwise(Kernel kernel, const KernelArgs& args, int slice, Executor stream) override {
    if (slice == 0) {
      return launch(kernel, {blocks_for(args.chunks, kWarps)}, stream, args, Slices{});
    }
    const Slices slices{blocks_for(args.longest_chunk, slice), slice};
    launch(kernel, {blocks_for(args.chunks * slices.count)}, stream, args, slices);
  }

  void slab_pass(Kernel kernel, const KernelArgs& args, SlabPass pass, Executor stream) override {
    const unsigned shared_bytes = (pass.buffers + 1) * kPaddedSlab * sizeof(float);
    launch(kernel, {blocks_for(args.chunks), 1, shared_bytes}, stream, args, pass);
  }

  void reduce(const KernelArgs& args, Reduction sums, Executor stream) override {
    launch(reduce_, {blocks_for(args.rows), unsigned(sums.count)}, stream, args, sums);
  }

  void reduce_lines(const KernelArgs& args, LineReduction lines, Executor stream) override {
    const unsigned blocks =
        std::max<unsigned>(blocks_for(args.longest_chunk, kThreads),
                           std::min<int64_t>(args.longest_chunk, kLongLineBlocks));
    launch(reduce_lines_, {blocks_for(args.chunks), blocks}, stream, args, lines);
  }

  void grad_status(const GradStatusInputs& inputs, Executor stream) override {
    launch(grad_status_, {1}, stream, inputs);
  }

 private:
  std::string message_of(Result result) const {
    const char* text = nullptr;
    calls_.cuGetErrorString(result, &text);
    return "CUDA error " + std::to_string(result) + ": " + (text ? text : "unknown");
  }

  void check(Result result) const {
    if (result != 0) throw std::runtime_error(message_of(result));
  }

  void check_code(Result result) const {
    for (const Result unfit : {kInvalidImage, kNoBinaryForGpu, kInvalidPtx, kJitCompilerNotFound,
                               kUnsupportedPtxVersion, kJitCompilationDisabled, kInvalidSource}) {
      if (result == unfit) throw std::invalid_argument(message_of(result));
    }
    check(result);
  }

  // The driver takes a library's kernel in place of a function, and runs it in the stream's
  // context. For the default stream, that is the current one.
  template <class... Args>
  void launch(Kernel kernel, Grid grid, Executor stream, const Args&... args) const {
    void* arguments[] = {const_cast<Args*>(&args)...};
    check(calls_.cuLaunchKernel(reinterpret_cast<Handle>(kernel), grid.x, grid.y, 1, kThreads, 1, 1,
                                grid.shared_bytes, reinterpret_cast<Handle>(stream), arguments,
                                nullptr));
  }

  const Calls calls_;
  int device_ = 0;
  Kernel upload_ = 0, reduce_ = 0, reduce_lines_ = 0, grad_status_ = 0;

  std::mutex mutex_;
  Handle primary_ = nullptr;
  std::deque<std::string> codes_;
};

}  // namespace

std::shared_ptr<CudaEngine> CudaEngine::open(const std::string& driver, int device) {
  return std::make_shared<DriverEngine>(driver, device);
}

}  // namespace fusedopt
