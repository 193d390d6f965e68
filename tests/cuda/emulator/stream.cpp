#include "emulator/stream.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "emulator/block.h"
#include "emulator/memory.h"

using namespace octavo::emulator;

struct CUevent_st {
  int pending_records = 0;
};

// Only the accounts of a pool: how much it has from the driver, and how much of that is in use.
struct CUmemPoolHandle_st {
  std::size_t reserved = 0;
  std::size_t used = 0;
  std::uint64_t release_threshold = 0;
};

namespace {

constexpr int kMultiprocessors = 3;
constexpr std::size_t kDefaultSharedBytes = 48 << 10;

// Never destroyed: its nodes may own allocations, whose table could go first.
Graph& pending = *new Graph;
std::optional<Graph> capture;
std::vector<std::string> calls;
std::map<const void*, std::size_t> allowed_shared_bytes;
cudaError_t last_error = cudaSuccess;
std::string message;
std::deque<CUevent_st> events;
std::deque<CUmemPoolHandle_st> pools(1);  // The first is the default one.
std::map<void*, std::pair<cudaMemPool_t, std::size_t>> pooled;
std::deque<std::vector<std::byte>> pinned;

void note(const std::string& call, cudaStream_t stream) {
  const auto address = reinterpret_cast<std::uintptr_t>(stream);
  calls.push_back(address == 0 ? call : call + " on " + std::to_string(address));
}

cudaError_t refuse(cudaError_t error, std::string reason) {
  message = std::move(reason);
  return last_error = error;
}

// Runs what is pending, for a call that waits.
cudaError_t drain(const char* call) {
  calls.emplace_back(call);
  if (capture) {
    return refuse(cudaErrorStreamCaptureUnsupported,
                  "operation not permitted when stream is capturing");
  }
  for (auto& pool : pools)
    pool.reserved = std::clamp<std::size_t>(pool.release_threshold, pool.used, pool.reserved);
  if (pending.nodes.empty()) return cudaSuccess;
  std::string error;
  set_allocations_open(true);
  for (auto& node : std::exchange(pending.nodes, {})) {
    if (error.empty()) error = node();
    node = nullptr;
  }
  set_allocations_open(false);
  return error.empty() ? cudaSuccess : refuse(cudaErrorLaunchFailure, error);
}

void enqueue(std::function<std::string()> node) {
  (capture ? *capture : pending).nodes.push_back(std::move(node));
}

bool fits(const void* entry, std::size_t shared_bytes) {
  return shared_bytes <= allowed_shared_bytes.try_emplace(entry, kDefaultSharedBytes).first->second;
}

}  // namespace

namespace octavo::emulator {

void begin_capture() { capture.emplace(); }
Graph end_capture() { return std::exchange(capture, std::nullopt).value_or(Graph{}); }

void replay(const Graph& graph) {
  for (const auto& node : graph.nodes) enqueue(node);
}

std::vector<std::string> take_calls() { return std::exchange(calls, {}); }

}  // namespace octavo::emulator

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : message.c_str();
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : refuse(cudaErrorInvalidDevice, "invalid device ordinal");
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "emulator", .major = 9, .minor = 0};
  return cudaSetDevice(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = kMultiprocessors;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = 9;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = 0;
  return cudaSetDevice(device);
}

cudaError_t cudaFuncSetAttribute(const void* entry, cudaFuncAttribute, int value) {
  if (value < 0 || value > kMaxSharedBytes)
    return refuse(cudaErrorInvalidValue, "invalid argument: more shared memory than a block has");
  allowed_shared_bytes[entry] = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* entry, int,
                                                          std::size_t shared_bytes) {
  *blocks = 2 * shared_bytes <= kMaxSharedBytes ? 2 : 1;
  if (!fits(entry, shared_bytes)) *blocks = 0;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* entry,
                                void** arguments) {
  const auto& [blocks, threads, shared_bytes, stream, attributes, count] = *config;
  const auto* const kernel = static_cast<const Entry*>(entry);
  const auto* const bytes = static_cast<const std::byte*>(arguments[0]);
  const Launch launch{kernel, static_cast<int>(blocks.x), static_cast<int>(threads.x), shared_bytes,
                      std::vector(bytes, bytes + kernel->argument_bytes)};
  if (launch.blocks < 1 || launch.threads < 1 || launch.threads % kLanes != 0 ||
      launch.threads > std::min(kernel->threads, kMaxThreads))
    return refuse(cudaErrorInvalidConfiguration, "invalid configuration argument");
  if (!fits(entry, shared_bytes))
    return refuse(cudaErrorInvalidValue, "invalid argument: more shared memory than was allowed");
  note("launch " + name_of(*kernel) + " <<<" + std::to_string(blocks.x) + ", " +
           std::to_string(threads.x) + ", " + std::to_string(shared_bytes) + ">>>",
       stream);
  enqueue([launch] { return run(launch); });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned) {
  calls.emplace_back("pin");
  *memory = pinned.emplace_back(bytes).data();
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  if (properties->allocType != cudaMemAllocationTypePinned ||
      properties->location.type != cudaMemLocationTypeDevice)
    return refuse(cudaErrorInvalidValue, "invalid argument: a pool that is not on the device");
  *pool = &pools.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr, void* value) {
  pool->release_threshold = *static_cast<std::uint64_t*>(value);
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** memory, std::size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  note("allocate", stream);
  pool->used += bytes;
  if (pool->used > pool->reserved) calls.emplace_back("grow");
  pool->reserved = std::max(pool->reserved, pool->used);
  *memory = allocate(bytes);
  pooled[*memory] = {pool, bytes};
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** memory, std::size_t bytes, cudaStream_t stream) {
  return cudaMallocFromPoolAsync(memory, bytes, &pools.front(), stream);
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t) {
  const auto [pool, bytes] = pooled.extract(memory).mapped();
  pool->used -= bytes;
  // It goes with this node, so a graph keeps what was freed during its capture.
  enqueue([owner = std::shared_ptr<void>(memory, release)] { return std::string(); });
  return cudaSuccess;
}

// Pinned memory is read when the stream comes to it. Pageable memory has been on return.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const void* const on_device = kind == cudaMemcpyHostToDevice ? to : from;
  if (bytes > 0 && !is_allocated(on_device, bytes))
    return refuse(cudaErrorInvalidValue, "invalid argument: a copy outside device memory");
  if (std::ranges::any_of(pinned, [&](const auto& memory) { return holds(memory, from, bytes); })) {
    note("upload", stream);
    enqueue([=] { return std::memcpy(to, from, bytes), std::string(); });
    return cudaSuccess;
  }
  if (const cudaError_t error = drain("copy"); error != cudaSuccess || bytes == 0) return error;
  set_allocations_open(true, on_device);
  std::memcpy(to, from, bytes);
  set_allocations_open(false, on_device);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = &events.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  ++event->pending_records;
  // As with cudaFreeAsync, it takes effect when its node goes, even after a kernel's failure.
  const std::shared_ptr<CUevent_st> record(event, [](cudaEvent_t own) { --own->pending_records; });
  enqueue([record] { return std::string(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->pending_records == 0 ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return event->pending_records == 0 ? cudaSuccess : drain("synchronize");
}

cudaError_t cudaDeviceSynchronize() { return drain("synchronize"); }

cudaError_t cudaStreamSynchronize(cudaStream_t) { return drain("synchronize"); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
