// Streams as queues, and the one thread that works through them for all devices.
//
// Nothing runs until the host waits, and then only what that wait depends on, newest first. CUDA
// allows this order, and it is the one least like the program's, so most missing waits give a wrong
// result, and the same one every time.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

namespace gpusim {

constexpr int kDevices = 2;

using Stream = CUstream_st;

// The moment at which `stream` has finished its first `count` pieces of work.
struct Milestone {
  Stream* stream = nullptr;
  uint64_t count = 0;

  bool is_reached() const;
};

struct Work {
  // Empty if the work only waits for `after`.
  std::function<void()> run;
  // Only kernels may use a device's addresses as they are. See memory.cpp.
  bool is_kernel = false;
  Milestone after = {};
  // Later work has a higher number, across all streams.
  uint64_t serial = 0;
};

// During a capture: for each stream, how many of its captured nodes come before some point.
using Predecessors = std::map<Stream*, size_t>;

}  // namespace gpusim

// CUDA's headers declare this type and leave it to the runtime to define.
struct CUstream_st {
  int device;
  std::deque<gpusim::Work> queue = {};
  uint64_t issued = 0, finished = 0;
  int polls = 0;
  // The graph that the stream is being captured into, and what its next node will depend on.
  CUgraph_st* capture = nullptr;
  gpusim::Predecessors predecessors = {};

  gpusim::Milestone end() { return {this, issued}; }
};

namespace gpusim {

// One lock guards the whole simulator. A function that takes a `Lock` may release it while it
// waits. All the others below expect their caller to hold it.
using Lock = std::unique_lock<std::mutex>;
Lock lock_simulator();

// The first `kDevices` are the devices' default streams.
std::vector<Stream*>& all_streams();

// Resolves the special handles that stand for the current device's default stream.
Stream* stream_of(cudaStream_t handle);

// Queues `work`, or adds it to the graph that `stream` is being captured into.
cudaError_t enqueue(Lock& lock, Stream* stream, Work work);

// Has the devices work until `goal` is reached.
void run_until(Lock& lock, Milestone goal);

// Finishes all work of `device`.
void drain(Lock& lock, int device);

// The result of a call that has waited. It reports work that has failed, once.
cudaError_t result_of_work();

// Whether all work runs as soon as it is queued, in the program's order.
bool is_eager();

// What tests read, to assert that a step never waits or how many kernels it launches.
struct Counts {
  int64_t kernels, waits;
};
extern Counts counts;

}  // namespace gpusim
