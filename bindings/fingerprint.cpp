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

class Hasher {
 public:
  void add(std::uint64_t a, std::uint64_t b) { sum_ += cpu::hash_at(position_++, a, b); }
  void add(const void* a, const void* b) {
    add(reinterpret_cast<std::uintptr_t>(a), reinterpret_cast<std::uintptr_t>(b));
  }
  [[nodiscard]] std::uint64_t sum() const { return sum_; }

 private:
  std::uint64_t sum_ = 0;
  std::uint64_t position_ = 0;
};

// After a step, every object is a miss in the caches. These misses then overlap.
void prefetch(const List& objects) {
  for (const nb::handle object : objects) __builtin_prefetch(object.ptr());
}

std::uint64_t hash_identities(const List& containers) {
  prefetch(containers);
  Hasher hasher;
  for (const nb::handle container : containers) {
    hasher.add(container.ptr(), nullptr);
    if (PyDict_Check(container.ptr()) == 0) {
      for (const nb::handle item : container) hasher.add(nullptr, item.ptr());
      continue;
    }
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t at = 0;
    for (Py_ssize_t left = PyDict_Size(container.ptr()); left > 0; --left) {
      PyDict_Next(container.ptr(), &at, &key, &value);
      hasher.add(key, value);
    }
  }
  return hasher.sum();
}

// Returns false for a tensor that only Python can describe.
bool add_layout(Hasher& hasher, nb::handle tensor) {
  if (!torch_of(tensor).is_valid()) return false;
  const auto layout = describe_quickly(tensor);
  if (!layout) return false;
  hasher.add(reinterpret_cast<std::uintptr_t>(layout->data), layout->byte_offset);
  for (int axis = 0; axis < layout->ndim; ++axis)
    hasher.add(layout->shape[axis], layout->strides == nullptr ? 0 : layout->strides[axis]);
  return true;
}

std::uint64_t hash_layouts(const List& tensors) {
  prefetch(tensors);
  Hasher hasher;
  for (const nb::handle tensor : tensors) {
    if (!add_layout(hasher, tensor))
      hasher.add(nb::hash(tensor.attr("data_ptr")()), nb::hash(tensor.attr("stride")()));
  }
  return hasher.sum();
}

}  // namespace

void bind_fingerprint(nb::module_& module) {
  nb::class_<Memory>(module, "_Memory")
      .def(nb::init<const List&>(), "arrays"_a)
      .def("checksum", &Memory::checksum, "most_bytes"_a = nb::none(),
           "Hash the arrays, or an evenly spread sample of ``most_bytes`` from each.");
  module.def("_hash_identities", hash_identities, "containers"_a,
             "Hash the addresses of the objects that these dicts, lists and sets hold.");
  module.def("_hash_layouts", hash_layouts, "tensors"_a,
             "Hash the addresses and the strides of torch's tensors.");
}

}  // namespace octavo::python
