// Runs a block's threads as fibers. Each warp runs as far ahead as CUDA's rules allow, so a missing
// barrier shows, in one of the two orders.

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "device.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

dim3 threadIdx, blockIdx, gridDim;

constexpr size_t kMostSharedBytes = 48 << 10;

namespace fusedopt {
thread_local float dynamic_shared_memory[kMostSharedBytes / sizeof(float)];
}

namespace shim {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 256 << 10;  // a kernel's arguments alone may take 32 KB

enum class Status { kReady, kAtShuffle, kAtBarrier, kDone };

// Started once, by ucontext; every later switch is a jump, which costs no system call.
struct Fiber {
  void* registers[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  Status status = Status::kDone;
  uint64_t offered = 0, received = 0;
  int distance = 0;
};

Fiber scheduler, fibers[1024];
const Kernel* kernel;
void** arguments;

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "CUDA shim: %s, in block %u\n", reason, blockIdx.x);
  std::abort();
}

void run_threads();

[[noreturn, gnu::noinline]] void enter(Fiber& fiber, bool is_new) {
  if (!is_new) __builtin_longjmp(fiber.registers, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = const_cast<void*>(fiber.stack);
  context.uc_stack.ss_size = fiber.stack_bytes;
  makecontext(&context, run_threads, 0);
  setcontext(&context);
  fail("setcontext failed");
}

[[gnu::noinline]] void switch_fiber(Fiber& from, Fiber& to) {
  const bool is_new = &to != &scheduler && to.stack == nullptr;
  if (is_new) to.stack = std::malloc(to.stack_bytes = kStackBytes);
  [[maybe_unused]] void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (__builtin_setjmp(from.registers) == 0) enter(to, is_new);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void wait(Status status) {
  fibers[threadIdx.x].status = status;
  switch_fiber(fibers[threadIdx.x], scheduler);
}

void run_threads() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) {
    kernel->thread(arguments);
    wait(Status::kDone);
  }
}

unsigned count(Status status, unsigned first, unsigned size) {
  unsigned found = 0;
  for (unsigned i = first; i < first + size; ++i) found += fibers[i].status == status;
  return found;
}

// Until each of its threads is at a barrier or done.
void run_warp(unsigned first, bool reversed) {
  for (;;) {
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = first + (reversed ? kWarp - 1 - i : i);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.status == Status::kReady) switch_fiber(scheduler, fiber);
    }
    const unsigned shuffling = count(Status::kAtShuffle, first, kWarp);
    if (shuffling == 0) return;
    if (shuffling != kWarp) fail("a shuffle names lanes that do not take part");
    for (unsigned i = first; i < first + kWarp; ++i) {
      fibers[i].received = fibers[i ^ fibers[i].distance].offered;
      fibers[i].status = Status::kReady;
    }
  }
}

void run_block(unsigned threads, bool reversed) {
  for (;;) {
    for (unsigned i = 0; i < threads; ++i) fibers[i].status = Status::kReady;
    for (unsigned first = 0; first < threads; first += kWarp) {
      run_warp(reversed ? threads - kWarp - first : first, reversed);
    }
    const unsigned waiting = count(Status::kAtBarrier, 0, threads);
    if (waiting == 0) return;
    if (waiting != threads) fail("some threads left before a barrier");
  }
}

}  // namespace

uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance) {
  if (mask != 0xFFFFFFFFu || unsigned(distance) >= kWarp) fail("an unsupported shuffle");
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value;
  fiber.distance = distance;
  wait(Status::kAtShuffle);
  return fiber.received;
}

void run_grid(dim3 grid, unsigned threads, size_t shared_bytes, bool reversed) {
  if (threads % kWarp != 0) fail("an unsupported shape");
  gridDim = grid;
  const uint64_t blocks = uint64_t(grid.x) * grid.y;
  // Shared memory starts as NaNs. What the launch did not ask for must stay that way.
  auto* const shared = reinterpret_cast<unsigned char*>(fusedopt::dynamic_shared_memory);
  std::memset(shared, 0xFF, kMostSharedBytes);
  for (uint64_t i = 0; i < blocks; ++i) {
    std::memset(shared, 0xFF, shared_bytes);
    const uint64_t index = reversed ? blocks - 1 - i : i;
    blockIdx = {unsigned(index % grid.x), unsigned(index / grid.x), 0};
    run_block(threads, reversed);
  }
  if (std::memcmp(shared + shared_bytes, shared + shared_bytes + 1,
                  kMostSharedBytes - shared_bytes - 1)) {
    fail("a write beyond the dynamic shared memory");
  }
}

}  // namespace shim

bool shim_run(const shim::Kernel* kernel, void** arguments, unsigned x, unsigned y,
              unsigned threads, unsigned shared_bytes, bool reversed) {
  const bool has_grid = x > 0 && x <= INT32_MAX && y > 0 && y <= 65535;
  if (!has_grid || threads > 1024 || shared_bytes > kMostSharedBytes) return false;
  shim::kernel = kernel, shim::arguments = arguments;
  shim::run_grid({x, y, 1}, threads, shared_bytes, reversed);
  return true;
}

void __syncthreads() { shim::wait(shim::Status::kAtBarrier); }
