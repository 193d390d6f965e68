#include "call.h"

#include <charconv>
#include <cstdint>
#include <string_view>

#include "cuda/runtime.h"

namespace octavo::python {
namespace {

void* pointer_of(const nb::object& address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch hands addresses out as integers.
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(address));
}

}  // namespace

Device device_of(const Check& check, nb::handle device) {
  const std::string name = nb::str(device).c_str();
  if (name == "cpu") return {};
  if (name == "cuda") return cuda::current_device(check);
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    Device found;
    const char* const end = name.data() + name.size();
    if (std::from_chars(name.data() + kPrefix.size(), end, found.cuda_index).ptr == end &&
        found.is_cuda())
      return found;
  }
  check.fail("device is ", nb::repr(device).c_str(), ", but must be 'cpu', 'cuda' or 'cuda:N'");
}

std::string name_of(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.cuda_index) : "cpu";
}

StreamScope stream_of(nb::handle array, Device device) {
  const nb::object torch = device.is_cuda() ? torch_of(array) : nb::object();
  if (!torch.is_valid()) return StreamScope(nullptr);
  const nb::object stream = torch.attr("cuda").attr("current_stream")(device.cuda_index);
  // torch hands a freed block out again only to later work on the same stream.
  return StreamScope(pointer_of(stream.attr("cuda_stream")),
                     [array, lent = nb::list()](std::size_t bytes) mutable {
                       const nb::gil_scoped_acquire acquire;
                       const nb::object block =
                           empty_like(array, {static_cast<std::int64_t>(bytes)}, DType::kUInt8);
                       lent.append(block);
                       return pointer_of(block.attr("data_ptr")());
                     });
}

}  // namespace octavo::python
