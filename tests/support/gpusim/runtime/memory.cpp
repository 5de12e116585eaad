// Device memory, pinned memory and copies.
//
// The devices' memory is one file that is mapped twice. cudaMalloc returns addresses in the guarded
// mapping, which fault unless a kernel of that device is running. So the process crashes if the
// host or another device uses one. Copies and torch's operations go through the open mapping.

#include "memory.h"

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <memory>

#include "devices.h"
#include "graphs.h"
#include "scheduler.h"

namespace gpusim {
namespace {

constexpr size_t kAllBytes = kDevices * kDeviceBytes;
constexpr size_t kAlignment = 2 << 20;
// New memory is filled with bytes of 0xFF, which make a NaN in every float format. Filling all of a
// larger allocation would take long.
constexpr size_t kMostPoisonedBytes = 32 << 20;

// The size of each allocation, by its address.
using Allocations = std::map<const char*, size_t>;

// This is never destroyed, because torch frees memory from its own static destructors.
struct Memory {
  char *guarded, *open;
  Allocations on_device[kDevices], pinned;
  int exposed = kNoDevice;

  Memory() {
    const int file = memfd_create("gpusim", MFD_CLOEXEC), flags = MAP_SHARED | MAP_NORESERVE;
    const bool has_size = ftruncate(file, kAllBytes) == 0;
    guarded = static_cast<char*>(mmap(nullptr, kAllBytes, PROT_NONE, flags, file, 0));
    open = static_cast<char*>(mmap(nullptr, kAllBytes, PROT_READ | PROT_WRITE, flags, file, 0));
    if (!has_size || guarded == MAP_FAILED || open == MAP_FAILED) {
      std::perror("the simulated GPU cannot map its memory");
      std::abort();
    }
  }

  char* start_of(int device) const { return guarded + device * kDeviceBytes; }
}& memory = *new Memory;

int device_of(const void* address) {
  const size_t offset = uintptr_t(address) - uintptr_t(memory.guarded);
  return offset < kAllBytes ? offset / kDeviceBytes : kNoDevice;
}

// An address at which the host can reach the same bytes.
char* reachable(const void* address) {
  const ptrdiff_t shift = device_of(address) == kNoDevice ? 0 : memory.open - memory.guarded;
  return reinterpret_cast<char*>(uintptr_t(address) + shift);
}

bool holds(const Allocations& allocations, const void* address, size_t bytes) {
  const char* const first = static_cast<const char*>(address);
  auto found = allocations.upper_bound(first);
  if (found == allocations.begin()) return false;
  --found;
  return first + bytes <= found->first + found->second;
}

bool overruns(const void* address, size_t bytes) {
  const int device = device_of(address);
  return device != kNoDevice && !holds(memory.on_device[device], address, bytes);
}

bool is_pageable(const void* address, size_t bytes) {
  return device_of(address) == kNoDevice && !holds(memory.pinned, address, bytes);
}

size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// The first gap that is large enough, or null.
char* free_address(int device, size_t bytes) {
  char* address = memory.start_of(device);
  for (const auto& [start, size] : memory.on_device[device]) {
    if (address + bytes <= start) break;
    address = const_cast<char*>(start) + aligned(size);
  }
  return bytes <= size_t(memory.start_of(device + 1) - address) ? address : nullptr;
}

void poison(void* address, size_t bytes) {
  std::memset(reachable(address), 0xFF, std::min(bytes, kMostPoisonedBytes));
}

}  // namespace

void expose_memory_of(int device) {
  if (device == memory.exposed) return;
  if (memory.exposed != kNoDevice) {
    mprotect(memory.start_of(memory.exposed), kDeviceBytes, PROT_NONE);
  }
  if (device != kNoDevice) mprotect(memory.start_of(device), kDeviceBytes, PROT_READ | PROT_WRITE);
  memory.exposed = device;
}

}  // namespace gpusim

using namespace gpusim;

extern "C" {

void* gpusim_reachable(const void* address) { return reachable(address); }

cudaError_t cudaMalloc(void** result, size_t bytes) {
  const Lock lock = lock_simulator();
  if (const auto error = refuse_during_capture(__func__)) return error;
  char* const address = bytes ? free_address(current_device, bytes) : nullptr;
  if (bytes && !address) return fail(cudaErrorMemoryAllocation, "out of memory");
  if (address) {
    memory.on_device[current_device][address] = bytes;
    poison(address, bytes);
  }
  *result = address;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (address == nullptr) return cudaSuccess;
  Lock lock = lock_simulator();
  if (const auto error = refuse_during_capture(__func__)) return error;
  const int device = device_of(address);
  if (device == kNoDevice || !memory.on_device[device].count(static_cast<char*>(address))) {
    return fail(cudaErrorInvalidValue, "cudaMalloc did not return this address");
  }
  drain(lock, device);
  const size_t bytes = memory.on_device[device].extract(static_cast<char*>(address)).mapped();
  madvise(reachable(address), aligned(bytes), MADV_REMOVE);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Lock lock = lock_simulator();
  *free = *total = kDeviceBytes;
  for (const auto& [start, size] : memory.on_device[current_device]) *free -= aligned(size);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  const Lock lock = lock_simulator();
  if (const auto error = refuse_during_capture("pinning memory")) return error;
  memory.pinned[static_cast<char*>(address)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  Lock lock = lock_simulator();
  if (const auto error = refuse_during_capture("unpinning memory")) return error;
  for (int device = 0; device < kDevices; ++device) drain(lock, device);
  memory.pinned.erase(static_cast<char*>(address));
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** result, size_t bytes, unsigned) {
  void* const address = valloc(bytes);
  if (address == nullptr) return fail(cudaErrorMemoryAllocation, "out of host memory");
  if (const auto error = cudaHostRegister(address, bytes, 0)) {
    std::free(address);
    return error;
  }
  poison(*result = address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  if (const auto error = cudaHostUnregister(address)) return error;
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const Lock lock = lock_simulator();
  *attributes = {};
  if (is_pageable(address, 1)) return cudaSuccess;
  const bool is_pinned = device_of(address) == kNoDevice;
  attributes->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = is_pinned ? current_device : device_of(address);
  attributes->devicePointer = const_cast<void*>(address);
  attributes->hostPointer = is_pinned ? const_cast<void*>(address) : nullptr;
  return cudaSuccess;
}

// Triton asks this of each tensor that a kernel is given, to refuse those that are not on a GPU.
CUresult cuPointerGetAttribute(void* result, CUpointer_attribute, CUdeviceptr address) {
  const Lock lock = lock_simulator();
  if (is_pageable(reinterpret_cast<void*>(address), 1)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(result) = address;
  return CUDA_SUCCESS;
}

// As in CUDA, a pageable source is read at once, and a pageable target makes the host wait. Only
// pinned memory is read or written when the stream gets to the copy.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  if (bytes == 0) return cudaSuccess;
  Lock lock = lock_simulator();
  if (overruns(target, bytes) || overruns(source, bytes)) {
    return fail(cudaErrorInvalidValue, "a copy leaves its allocation");
  }
  Stream* const stream = stream_of(handle);
  std::shared_ptr<std::string> staged;
  if (!stream->capture && is_pageable(source, bytes)) {
    staged = std::make_shared<std::string>(static_cast<const char*>(source), bytes);
  }
  const auto copy = [=] {
    std::memmove(reachable(target), staged ? staged->data() : reachable(source), bytes);
  };
  if (const auto error = enqueue(lock, stream, {copy})) return error;
  if (!stream->capture && is_pageable(target, bytes)) {
    counts.waits += 1;
    run_until(lock, stream->end());
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  if (const auto error = cudaMemcpyAsync(target, source, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  Lock lock = lock_simulator();
  if (bytes && overruns(target, bytes)) {
    return fail(cudaErrorInvalidValue, "a fill leaves its allocation");
  }
  return enqueue(lock, stream_of(stream), {[=] { std::memset(reachable(target), value, bytes); }});
}

}  // extern "C"
