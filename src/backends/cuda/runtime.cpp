#include "backends/cuda/runtime.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cuda/backend.h"
#include "backends/cuda/memory.h"
#include "base/access.h"
#include "base/arithmetic.h"
#include "octavo/limits.h"

namespace octavo::cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;

int count_devices(const Check& check) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    cudaGetLastError();
    check.fail("device is cuda, but no GPU can be used: ", cudaGetErrorString(error));
  }
  return count;
}

void allow_shared_bytes(const Check& check, const Kernel& kernel) {
  if (kernel.shared_bytes <= kDefaultSharedBytes) return;
  require(check, cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      kernel.shared_bytes));
}

bool is_capturing(const Check& check, cudaStream_t stream) {
  cudaStreamCaptureStatus capture{};
  require(check, cudaStreamIsCapturing(stream, &capture));
  return capture != cudaStreamCaptureStatusNone;
}

// The shape of an array of metadata, with 1 for each axis that it lacks.
std::array<std::int64_t, 3> three_axes(const View& view) {
  return {view.shape[0], view.rank > 1 ? view.shape[1] : 1, view.rank > 2 ? view.shape[2] : 1};
}

std::size_t packed_bytes(const View& view) {
  const auto [planes, rows, columns] = three_axes(view);
  return round_up<std::size_t>(planes * rows * columns * dtype_size(view.dtype), 16);
}

// Copies the elements of `view` back to back, and makes its strides those of the copy.
void pack(View& view, std::byte* to) {
  const auto [planes, rows, columns] = three_axes(view);
  const int size = dtype_size(view.dtype);
  for (std::int64_t i = 0; i < planes; ++i) {
    for (std::int64_t j = 0; j < rows; ++j) {
      for (std::int64_t k = 0; k < columns; ++k, to += size)
        std::memcpy(to, address(view, i, j, k), size);
    }
  }
  view.strides = {rows * columns, columns, 1};
}

}  // namespace

Status status() {
  Status found{.architectures = OCTAVO_CUDA_ARCHS, .devices = {}, .problem = {}};
  int count = 0;
  cudaError_t error = cudaGetDeviceCount(&count);
  for (int index = 0; index < count && error == cudaSuccess; ++index) {
    cudaDeviceProp device{};
    error = cudaGetDeviceProperties(&device, index);
    if (error != cudaSuccess) break;
    found.devices.push_back(std::string(device.name) + " (sm_" +
                            std::to_string((10 * device.major) + device.minor) + ")");
  }
  if (error != cudaSuccess) found.problem = cudaGetErrorString(error);
  cudaGetLastError();
  return found;
}

Device current_device(const Check& check) {
  count_devices(check);
  Device device;
  require(check, cudaGetDevice(&device.cuda_index));
  return device;
}

int architecture(Device device) {
  const auto read = [&](cudaDeviceAttr attribute) {
    int value = 0;
    require(Check("Plan"), cudaDeviceGetAttribute(&value, attribute, device.cuda_index));
    return value;
  };
  return (10 * read(cudaDevAttrComputeCapabilityMajor)) + read(cudaDevAttrComputeCapabilityMinor);
}

bool runs_hopper_kernels(Device device) { return OCTAVO_HOPPER != 0 && architecture(device) == 90; }

Queue::Queue(const Context& context)
    : check_(context.check), stream_(context.stream), lend_(context.allocate) {
  const Check& check = check_;
  const int index = check.device().cuda_index;
  check.range("the index of device", index, 0, count_devices(check) - 1, "the last GPU");
  require(check, cudaGetDevice(&outer_device_));
  if (index != outer_device_) require(check, cudaSetDevice(index));
}

Queue::~Queue() {
  for (void* memory : allocations_) cudaFreeAsync(memory, static_cast<cudaStream_t>(stream_));
  if (check_.device().cuda_index != outer_device_) cudaSetDevice(outer_device_);
}

void Queue::launch(const Kernel& kernel, std::int64_t blocks, const void* arguments,
                   Start start) const {
  allow_shared_bytes(check_, kernel);
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t launch{.gridDim = dim3(static_cast<unsigned>(blocks)),
                                  .blockDim = dim3(kernel.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(kernel.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream_),
                                  .attrs = &early,
                                  .numAttrs = start == Start::kEarly ? 1U : 0U};
  void* list[] = {const_cast<void*>(arguments)};
  require(check_, cudaLaunchKernelExC(&launch, kernel.entry, list));
}

int Queue::resident_blocks(const Kernel& kernel) const {
  allow_shared_bytes(check_, kernel);
  int each = 0;
  int multiprocessors = 0;
  require(check_, cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel.entry, kernel.threads,
                                                                kernel.shared_bytes));
  require(check_, cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                         check_.device().cuda_index));
  return std::min<int>(each * multiprocessors, kMaxThreads);
}

std::byte* Queue::allocate(std::size_t bytes) {
  if (lend_ != nullptr) return static_cast<std::byte*>((*lend_)(bytes));
  auto* const stream = static_cast<cudaStream_t>(stream_);
  void* memory = nullptr;
  // A graph owns the memory that is allocated during its capture.
  require(check_, is_capturing(check_, stream)
                      ? cudaMallocAsync(&memory, bytes, stream)
                      : cudaMallocFromPoolAsync(&memory, bytes, memory_pool(check_), stream));
  return static_cast<std::byte*>(allocations_.emplace_back(memory));
}

void Queue::upload(std::span<View* const> views) {
  const auto must_move = [](const View* view) { return view->rank > 0 && on_host(*view); };
  std::size_t bytes = 0;
  for (const View* view : views) bytes += must_move(view) ? packed_bytes(*view) : 0;
  if (bytes == 0) return;
  auto* const stream = static_cast<cudaStream_t>(stream_);
  if (is_capturing(check_, stream)) {
    check_.fail("an argument is a list or on the CPU, but while a graph is captured, every array ",
                "must be on ", check_.device());
  }
  std::byte* const copy = allocate(bytes);
  const StagingBuffer staging(check_, bytes);
  for (std::size_t offset = 0; View* view : views) {
    if (!must_move(view)) continue;
    pack(*view, staging.data() + offset);
    view->data = copy + offset;
    view->device = check_.device();
    offset += packed_bytes(*view);
  }
  staging.copy_to(copy, bytes, stream);
}

void wait_for_all_streams(const Context& context) {
  const Queue queue(context);  // It makes the GPU the current one.
  if (!is_capturing(context.check, static_cast<cudaStream_t>(context.stream)))
    require(context.check, cudaDeviceSynchronize());
}

void Queue::download(void* to, const void* from, std::size_t bytes) const {
  if (bytes == 0) return;
  auto* const stream = static_cast<cudaStream_t>(stream_);
  if (is_capturing(check_, stream))
    check_.fail(
        "a graph is being captured, but this call waits for the stream; make it after a replay");
  require(check_, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream));
  require(check_, cudaStreamSynchronize(stream));
}

}  // namespace octavo::cuda
