// The runner's checks that a model has not changed, which it makes before each step of a stream.
#include <cstdint>
#include <limits>
#include <vector>

#include "backends/cpu/checksum.h"
#include "def.h"

namespace octavo::python {
namespace {

using List = nb::typed<nb::list, nb::any>;

// Arrays that are described once and hashed often. Their memory must not be resized meanwhile.
class Memory {
 public:
  explicit Memory(const List& arrays) {
    const Check check("_Memory");
    for (const nb::handle object : arrays) {
      const MutableView& view = arrays_.emplace_back(Array::input(check, "arrays", object)).view();
      if (view.device.is_cuda() || view.rank != 1 || (view.shape[0] > 1 && view.strides[0] != 1)) {
        check.fail("arrays must be flat, contiguous and on the CPU");
      }
      bytes_.emplace_back(static_cast<const std::byte*>(view.data),
                          view.shape[0] * dtype_size(view.dtype));
    }
  }

  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() = default;

  [[nodiscard]] std::uint64_t checksum(std::optional<std::int64_t> most_bytes) const {
    const nb::gil_scoped_release release;
    return cpu::checksum(bytes_, most_bytes.value_or(std::numeric_limits<std::int64_t>::max()));
  }

 private:
  std::vector<Array> arrays_;
  std::vector<cpu::Bytes> bytes_;
};

// A dict's items are not even dereferenced: after a step, each would be a miss in the caches.
std::uint64_t hash_identities(const List& containers) {
  std::uint64_t sum = 0;
  std::uint64_t position = 0;
  const auto add = [&](const PyObject* a, const PyObject* b) {
    sum += cpu::hash_at(position++, reinterpret_cast<std::uintptr_t>(a),
                        reinterpret_cast<std::uintptr_t>(b));
  };
  for (const nb::handle container : containers) __builtin_prefetch(container.ptr());
  for (const nb::handle container : containers) {
    add(container.ptr(), nullptr);
    if (PyDict_Check(container.ptr()) != 0) {
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(container.ptr(), &at, &key, &value) != 0;)
        add(key, value);
    } else {
      for (const nb::handle item : container) add(nullptr, item.ptr());
    }
  }
  return sum;
}

}  // namespace

void bind_fingerprint(nb::module_& module) {
  nb::class_<Memory>(module, "_Memory")
      .def(nb::init<const List&>(), "arrays"_a)
      .def("checksum", &Memory::checksum, "most_bytes"_a = nb::none(),
           "Hash the arrays, or an evenly spread sample of ``most_bytes`` from each.");
  module.def("_hash_identities", hash_identities, "containers"_a,
             "Hash the addresses of the objects that these dicts, lists and sets hold.");
}

}  // namespace octavo::python
