// The emulator's controls, as a second Python module in the file of the emulated `_core`.

#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "emulator/block.h"
#include "emulator/stream.h"

namespace nb = nanobind;

namespace {

using Bytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void require(cudaError_t error) {
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(error));
}

class Buffer {
 public:
  explicit Buffer(std::size_t bytes) { require(cudaMallocAsync(&data_, bytes, nullptr)); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { cudaFreeAsync(data_, nullptr); }

  void write(const Bytes& from) const {
    require(cudaMemcpyAsync(data_, from.data(), from.size(), cudaMemcpyHostToDevice, nullptr));
  }

  void read(const Bytes& to) const {
    require(cudaMemcpyAsync(to.data(), data_, to.size(), cudaMemcpyDeviceToHost, nullptr));
  }

  // An array from byte `offset`, with the dtype of `like`.
  [[nodiscard]] nb::ndarray<> view(std::size_t offset, const std::vector<std::size_t>& shape,
                                   const std::vector<std::int64_t>& strides,
                                   const nb::ndarray<nb::ro>& like) const {
    return {static_cast<std::byte*>(data_) + offset,
            shape.size(),
            shape.data(),
            nb::find(this),
            strides.data(),
            like.dtype(),
            nb::device::cuda::value};
  }

 private:
  void* data_ = nullptr;
};

}  // namespace

NB_MODULE(_emulator, module) {
  using namespace octavo::emulator;
  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<std::size_t>())
      .def("write", &Buffer::write)
      .def("read", &Buffer::read)
      .def("view", &Buffer::view);
  nb::class_<Graph>(module, "Graph").def("replay", replay);
  module.def("synchronize", [] { require(cudaStreamSynchronize(nullptr)); });
  module.def("begin_capture", begin_capture);
  module.def("end_capture", end_capture);
  module.def("take_calls", take_calls);
  module.def("reset", reset);
  module.def("sites", sites);
  module.def("drop", drop);
}
