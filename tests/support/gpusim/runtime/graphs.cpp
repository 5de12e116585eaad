// Stream capture and CUDA graphs.

#include "graphs.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "devices.h"

using namespace gpusim;

struct CUgraph_st {
  struct Node {
    Work work;
    Stream* stream;
    Predecessors predecessors;
  };

  uint64_t id;
  Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Node> nodes = {};
  bool is_spoilt = false;
};

struct CUgraphExec_st {
  std::vector<Work> in_order;
};

namespace gpusim {
namespace {

using Graph = CUgraph_st;

uint64_t last_capture_id = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// The rule is that of cudaThreadExchangeStreamCaptureMode, in cuda_runtime_api.h.
bool forbids_unsafe_calls(const Graph& graph) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (graph.thread == std::this_thread::get_id()) return graph.mode != cudaStreamCaptureModeRelaxed;
  return thread_mode == cudaStreamCaptureModeGlobal && graph.mode == cudaStreamCaptureModeGlobal;
}

cudaError_t spoil(Graph* graph, cudaError_t error, const std::string& reason) {
  graph->is_spoilt = true;
  return fail(error, reason);
}

cudaError_t spoilt_earlier() {
  return fail(cudaErrorStreamCaptureInvalidated,
              "operation failed due to a previous error during capture");
}

Graph* capture_with_id(uint64_t id) {
  for (const Stream* stream : all_streams()) {
    if (stream->capture && stream->capture->id == id) return stream->capture;
  }
  return nullptr;
}

// Newest first, as far as the dependencies allow, so that a missing wait shows in a replay too.
// An eager simulator takes the oldest first, which is the program's order.
std::vector<Work> in_order_of_replay(const Graph& graph) {
  std::map<Stream*, std::vector<const Graph::Node*>> by_stream;
  for (const Graph::Node& node : graph.nodes) by_stream[node.stream].push_back(&node);
  Predecessors taken;
  const auto is_taken = [&](const auto& needed) { return taken[needed.first] >= needed.second; };
  std::vector<Work> in_order;
  while (in_order.size() < graph.nodes.size()) {
    const Graph::Node* chosen = nullptr;
    for (const auto& [stream, nodes] : by_stream) {
      if (taken[stream] == nodes.size()) continue;
      const Graph::Node* const next = nodes[taken[stream]];
      if (!std::all_of(next->predecessors.begin(), next->predecessors.end(), is_taken)) continue;
      // The nodes lie in one array, in the order of their capture.
      if (!chosen || (is_eager() ? next < chosen : next > chosen)) chosen = next;
    }
    in_order.push_back(chosen->work);
    taken[chosen->stream] += 1;
  }
  return in_order;
}

}  // namespace

CapturedPoint captured_point(Stream* stream) {
  return {stream->capture ? stream->capture->id : 0, stream->predecessors};
}

cudaError_t add_node(Stream* stream, Work work) {
  if (stream->capture->is_spoilt) return spoilt_earlier();
  stream->capture->nodes.push_back({std::move(work), stream, stream->predecessors});
  stream->predecessors[stream] += 1;
  return cudaSuccess;
}

cudaError_t wait_in_capture(Stream* stream, const CapturedPoint& point) {
  Graph* const graph = capture_with_id(point.capture_id);
  if (point.capture_id && !graph) {
    return fail(cudaErrorInvalidValue, "the event belongs to a capture that has ended");
  }
  if (stream->capture && stream->capture != graph) {
    return spoil(stream->capture, cudaErrorStreamCaptureIsolation,
                 "dependency created on uncaptured work in another stream");
  }
  if (stream == all_streams()[stream->device]) {
    return spoil(graph, cudaErrorStreamCaptureImplicit,
                 "operation would make the legacy stream depend on a capturing stream");
  }
  // Waiting for a captured event draws a stream into the capture.
  stream->capture = graph;
  for (const auto& [other, count] : point.predecessors) {
    stream->predecessors[other] = std::max(stream->predecessors[other], count);
  }
  return cudaSuccess;
}

cudaError_t refuse_during_capture(const char* call, const Stream* waits_for) {
  cudaError_t error = cudaSuccess;
  for (const Stream* stream : all_streams()) {
    if (stream->capture && (stream == waits_for || forbids_unsafe_calls(*stream->capture))) {
      error = spoil(stream->capture, cudaErrorStreamCaptureUnsupported,
                    std::string(call) + ": operation not permitted when stream is capturing");
    }
  }
  return error;
}

}  // namespace gpusim

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const Lock lock = lock_simulator();
  Stream* const stream = stream_of(handle);
  if (stream != handle || stream->capture) {
    return fail(cudaErrorStreamCaptureUnsupported, "this stream cannot begin a capture");
  }
  stream->capture = new Graph{++last_capture_id, stream, mode};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  const Lock lock = lock_simulator();
  Stream* const origin = stream_of(handle);
  Graph* const graph = origin->capture;
  *result = nullptr;
  if (!graph || graph->origin != origin) {
    return fail(cudaErrorIllegalState, "no capture began on this stream");
  }
  Predecessors joined = origin->predecessors;
  cudaError_t error = cudaSuccess;
  for (Stream* stream : all_streams()) {
    if (stream->capture != graph) continue;
    if (joined[stream] != stream->predecessors[stream]) {
      error = fail(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
    }
    stream->capture = nullptr;
    stream->predecessors.clear();
  }
  if (graph->is_spoilt) error = spoilt_earlier();
  if (error) {
    delete graph;
    return error;
  }
  *result = graph;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* result,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  const Lock lock = lock_simulator();
  Graph* const graph = stream_of(handle)->capture;
  *status = !graph             ? cudaStreamCaptureStatusNone
            : graph->is_spoilt ? cudaStreamCaptureStatusInvalidated
                               : cudaStreamCaptureStatusActive;
  if (graph && id) *id = graph->id;
  if (result) *result = graph;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return unsupported("access to a graph's nodes");
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long) {
  *result = new CUgraphExec_st{in_order_of_replay(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  Lock lock = lock_simulator();
  for (const Work& work : graph->in_order) {
    if (const auto error = enqueue(lock, stream_of(stream), work)) return error;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return cudaSuccess;
}

}  // extern "C"
