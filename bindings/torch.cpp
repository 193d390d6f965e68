#include "torch.h"

#include <cstdint>

namespace octavo::python {
namespace {

// DLPack's table of C functions, as far as it is needed. It is ten times as fast as to_dlpack.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* unused[4];
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
};

// The torch objects that every call needs, looked up once and never freed.
struct Torch {
  nb::handle module;
  nb::handle tensor = nb::getattr(module, "Tensor").release();
  nb::handle forward_ad = nb::getattr(module.attr("autograd"), "forward_ad").release();
  // The public function is Python code around the private one, and takes three times as long.
  nb::handle increment_version =
      nb::getattr(module.attr("_C"), "_increment_version",
                  nb::getattr(module.attr("autograd").attr("graph"), "increment_version"))
          .release();
  const ExchangeApi* exchange = nullptr;
  // Python finds an attribute several times sooner by an interned name.
  nb::handle dual_level = PyUnicode_InternFromString("_current_level");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
};

Torch* torch = nullptr;  // Once the program has imported it.

}  // namespace

nb::handle imported(nb::handle name) {
  const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
  return module.is_none() ? nb::handle() : module;
}

nb::handle torch_of(nb::handle object) {
  static const nb::handle name = PyUnicode_InternFromString("torch");
  if (torch == nullptr) {
    // Another thread may still be importing it, but then this is no tensor.
    if (!imported(name).is_valid()) return {};
    const nb::object tensor = nb::getattr(imported(name), "Tensor", nb::none());
    if (!tensor.is_type() || !nb::isinstance(object, tensor)) return {};
    torch = new Torch{imported(name).inc_ref()};
    if (nb::capsule api;
        nb::try_cast(nb::getattr(torch->tensor, "__dlpack_c_exchange_api__", nb::none()), api)) {
      const auto* exchange = static_cast<const ExchangeApi*>(api.data());
      if (exchange->major_version == 1 && exchange->describe != nullptr) torch->exchange = exchange;
    }
  }
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor.ptr()))
             ? torch->module
             : nb::handle();
}

void refuse_derivatives(const Check& check, Name name, nb::handle tensor) {
  if (nb::cast<bool>(tensor.attr(torch->requires_grad)) &&
      nb::cast<bool>(torch->module.attr("is_grad_enabled")()))
    check.fail(name, " requires grad, but Octavo has no backward pass; use torch.no_grad()");
  // unpack_dual is Python code, so it is called only inside a dual_level.
  if (nb::cast<int>(torch->forward_ad.attr(torch->dual_level)) >= 0 &&
      !torch->forward_ad.attr("unpack_dual")(tensor).attr("tangent").is_none())
    check.fail(name, " has a tangent, but Octavo has no forward-mode derivative; detach it");
}

std::optional<nb::dlpack::dltensor> describe_quickly(nb::handle tensor) {
  nb::dlpack::dltensor described;
  if (torch->exchange != nullptr && torch->exchange->describe(tensor.ptr(), &described) == 0)
    return described;
  PyErr_Clear();
  return std::nullopt;
}

nb::dlpack::dltensor describe_tensor(const Check& check, Name name, nb::handle tensor,
                                     nb::object& exported) {
  refuse_derivatives(check, name, tensor);
  if (nb::cast<bool>(tensor.attr(torch->is_neg)()))
    check.fail(name, " has its negative bit set, but its memory must hold its values; pass ", name,
               ".resolve_neg()");
  if (const auto described = describe_quickly(tensor);
      described && (described->device.device_type == nb::device::cpu::value ||
                    described->device.device_type == nb::device::cuda::value))
    return *described;
  if (!nb::cast<bool>(tensor.attr("is_cpu")) && !nb::cast<bool>(tensor.attr("is_cuda"))) {
    // nb::str converts a handle, but would take the result of attr() for a string as it is.
    const nb::object device = tensor.attr("device");
    check.fail(name, " is on ", nb::str(nb::handle(device)).c_str(),
               ", but must be on the CPU or CUDA");
  }
  try {
    exported = torch->module.attr("to_dlpack")(tensor);
  } catch (const nb::python_error& error) {
    check.fail<TypeError>(name, " must be a dense tensor: ", nb::str(error.value()).c_str());
  }
  return *static_cast<const nb::dlpack::dltensor*>(nb::cast<nb::capsule>(exported).data());
}

void increment_versions(const nb::list& tensors) { torch->increment_version(tensors); }

}  // namespace octavo::python
