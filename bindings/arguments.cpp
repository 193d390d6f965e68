#include "arguments.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string>
#include <utility>

#include "base/access.h"

namespace octavo::python {
namespace {

constexpr std::int64_t kMaxListItems = std::int64_t{1} << 26;

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }
std::string type_of(nb::handle object) { return nb::inst_name(object).c_str(); }

// Exports an array of any library but torch. If a stream is chosen, DLPack passes it to the
// library, which makes that stream wait for its pending work on the array.
nb::object export_array(const Check& check, Name name, nb::handle array) {
  static const nb::handle module = PyUnicode_InternFromString("numpy.ma");
  if (const nb::handle masked = imported(module);
      masked.is_valid() && nb::isinstance(array, masked.attr("MaskedArray")) &&
      nb::cast<bool>(masked.attr("is_masked")(array)))
    check.fail(name, " has masked elements, but Octavo would read them; pass ", name, ".filled()");
  if (!chosen_stream || !nb::hasattr(array, "__dlpack_device__") ||
      !array.attr("__dlpack_device__")()[0].equal(nb::int_(nb::device::cuda::value)))
    return nb::borrow(array);
  constexpr std::uintptr_t kDefaultStream = 1;  // As DLPack numbers it.
  return array.attr("__dlpack__")("stream"_a = std::max(*chosen_stream, kDefaultStream));
}

[[noreturn]] void refuse_array(const Check& check, Name name, nb::handle object) {
  if (nb::hasattr(object, "dtype") && nb::hasattr(object, "strides")) {
    check.fail<TypeError>(name, " has dtype ", text_of(object.attr("dtype")), " and strides ",
                          text_of(object.attr("strides")),
                          ", but must hold plain numbers in this machine's byte order");
  }
  check.fail<TypeError>(name, " is a ", type_of(object), ", but must be a NumPy or torch array");
}

using Code = nb::dlpack::dtype_code;

constexpr std::pair<DType, Code> kDTypes[] = {
    {DType::kFloat32, Code::Float}, {DType::kBFloat16, Code::Bfloat},
    {DType::kFloat16, Code::Float}, {DType::kInt32, Code::Int},
    {DType::kInt64, Code::Int},     {DType::kUInt8, Code::UInt},
    {DType::kBool, Code::Bool},     {DType::kFloat8E4M3, Code::Float8_E4M3FN}};

std::optional<DType> dtype_stored(nb::dlpack::dtype stored, std::optional<DType> stated) {
  const auto is = [&](Code code, DType size) {
    return static_cast<Code>(stored.code) == code && stored.bits == 8 * dtype_size(size);
  };
  if ((stated == DType::kBFloat16 || stated == DType::kFloat8E4M3) && is(Code::UInt, *stated))
    return stated;
  for (const auto& [dtype, code] : kDTypes) {
    if (is(code, dtype)) return dtype;
  }
  return std::nullopt;
}

// Names a dtype that Octavo lacks, for an error message.
std::string name_of(nb::dlpack::dtype dtype) {
  const auto code = static_cast<Code>(dtype.code);
  if (code != Code::Int && code != Code::UInt && dtype.bits <= 8)
    return "another small float than e4m3fn";
  const char* kind = "float";
  if (code == Code::Int) kind = "int";
  if (code == Code::UInt) kind = "uint";
  if (code == Code::Bfloat) kind = "bfloat";
  if (code == Code::Complex) kind = "complex";
  return kind + std::to_string(dtype.bits);
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const auto& [dtype, code] : kDTypes) {
    if (name == dtype_name(dtype)) return dtype;
  }
  return std::nullopt;
}

[[noreturn]] void refuse_scalar(const Check& check, Name name, nb::handle object,
                                const char* kind) {
  check.fail<TypeError>(name, " is ", nb::repr(object).c_str(), ", but must be ", kind);
}

// Empty if the object is no integer.
std::optional<std::int64_t> integer_in(const Check& check, Name name, const char* verb,
                                       nb::handle object) {
  const Py_ssize_t value = PyNumber_AsSsize_t(object.ptr(), PyExc_OverflowError);
  if (value != -1 || PyErr_Occurred() == nullptr) return value;
  const bool too_wide = PyErr_ExceptionMatches(PyExc_OverflowError) != 0;
  PyErr_Clear();
  if (too_wide)
    check.fail(name, verb, text_of(object), ", which does not fit in a signed 64-bit integer");
  return std::nullopt;
}

// Empty if the object has no length. A range may be too long for Python to count.
std::optional<std::int64_t> length_of(const Check& check, Name name, nb::handle object) {
  const Py_ssize_t length = PyObject_Length(object.ptr());
  if (length >= 0) return length;
  const bool too_long = PyErr_ExceptionMatches(PyExc_OverflowError) != 0;
  PyErr_Clear();
  if (too_long) check.fail(name, " has more than ", PY_SSIZE_T_MAX, " items");
  return std::nullopt;
}

// Called twice on nested lists. With a null `to`, it grows the view's shape to hold them; otherwise
// it copies their integers to `to`.
void walk(const Check& check, Name name, nb::handle object, int axis, MutableView& view,
          std::int64_t* to) {
  if (axis == view.rank) {
    const std::int64_t value = integer_of(check, name, object);
    if (to != nullptr) *to = value;
    return;
  }
  const auto length = length_of(check, name, object);
  if (!length || PySequence_Check(object.ptr()) == 0) {
    check.fail<TypeError>(name, " holds ", nb::repr(object).c_str(), ", but must be lists ",
                          view.rank, " deep");
  }
  const std::int64_t size = *length;
  if (to == nullptr && size > view.shape[axis]) {
    view.shape[axis] = size;
    double items = 1;
    for (int i = 0; i < view.rank; ++i) items *= std::max(static_cast<double>(view.shape[i]), 1.0);
    if (items > kMaxListItems)
      check.fail(name, " has a list of ", size, ", but lists hold at most ", kMaxListItems,
                 " integers in all; pass an array");
  }
  for (std::int64_t i = 0; i < std::min(size, view.shape[axis]); ++i) {
    walk(check, name, object[i], axis + 1, view,
         to == nullptr ? to : to + (i * view.strides[axis]));
  }
}

}  // namespace

bool is_bool(nb::handle object) {
  return nb::isinstance<nb::bool_>(object) ||
         nb::isinstance(object, nb::module_::import_("numpy").attr("bool_"));
}

bool is_list(nb::handle object) {
  return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object) ||
         PyRange_Check(object.ptr());
}

bool float_in(const Check& check, Name name, nb::handle object, float& value) {
  if (torch_of(object).is_valid()) refuse_derivatives(check, name, object);
  return nb::try_cast(object, value);
}

std::int64_t integer_of(const Check& check, Name name, nb::handle item) {
  if (const auto value = integer_in(check, name, " holds ", item)) return *value;
  if (is_bool(item)) return PyObject_IsTrue(item.ptr());
  check.fail<TypeError>(name, " holds ", nb::repr(item).c_str(), ", but must hold integers");
}

void read_scalar(const Check& check, Name name, nb::handle object, std::int64_t& value) {
  const auto integer = integer_in(check, name, " is ", object);
  if (!integer) refuse_scalar(check, name, object, "an integer");
  value = *integer;
}

void read_scalar(const Check& check, Name name, nb::handle object, float& value) {
  if (!float_in(check, name, object, value)) refuse_scalar(check, name, object, "a float");
}

void read_scalar(const Check& check, Name name, nb::handle object, bool& value) {
  if (!is_bool(object)) refuse_scalar(check, name, object, "a bool");
  value = PyObject_IsTrue(object.ptr()) == 1;
}

void read_scalar(const Check& check, Name name, nb::handle object, std::string& value) {
  if (!nb::try_cast(object, value)) refuse_scalar(check, name, object, "a string");
}

Array Array::input(const Check& check, Name name, nb::handle object, std::optional<DType> dtype) {
  return {check, name, object, dtype, /*writes=*/false};
}

Array Array::output(const Check& check, Name name, nb::handle object, std::optional<DType> dtype) {
  return {check, name, object, dtype, /*writes=*/true};
}

void Array::check_unmoved(const Check& check) const {
  static const nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  if (!is_torch_ || std::count(view_.shape.begin(), view_.shape.begin() + view_.rank, 0) > 0)
    return;
  if (nb::cast<std::uintptr_t>(source_.attr(data_ptr)()) !=
      reinterpret_cast<std::uintptr_t>(view_.data))
    check.fail(name_, " has been resized or moved since it was passed in; pass it again");
}

Array::Array(const Check& check, Name name, nb::handle source, std::optional<DType> dtype,
             bool writes)
    : name_(name.text), source_(nb::borrow(source)), is_torch_(torch_of(source).is_valid()) {
  const nb::dlpack::dltensor array =
      is_torch_ ? describe_tensor(check, name, source, exported_) : import(check, name, writes);
  if (const int type = array.device.device_type; type == nb::device::cuda::value) {
    view_.device = Device::cuda(array.device.device_id);
  } else if (type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
    check.fail(name, " is on DLPack device type ", type, ", but must be on the CPU or CUDA");
  }
  const auto known = dtype_stored(array.dtype, dtype);
  if (!known) {
    const std::string stored = name_of(array.dtype);
    if (stored == "int8" && std::string_view(name.text).ends_with("_cache"))
      check.fail<TypeError>(name, " is int8, but a cache with a kv_format, even 'int8', is uint8");
    check.fail<TypeError>(
        name, " is ", stored,
        ", but data must be float32, bfloat16 or float16, and indices int32 or int64",
        stored == "uint16" ? "; for the bits of bfloat16, pass dtype='bfloat16'" : "");
  }
  view_.rank = array.ndim;
  if (view_.rank > kMaxRank)
    check.fail(name, " has ", view_.rank, " dimensions, but no argument has more than ", kMaxRank);
  view_.data = static_cast<std::byte*>(array.data) + array.byte_offset;
  view_.dtype = *known;
  std::copy_n(array.shape, view_.rank, view_.shape.begin());
  std::copy_n(array.strides, view_.rank, view_.strides.begin());
}

nb::dlpack::dltensor Array::import(const Check& check, Name name, bool writes) {
  const nb::object exported = export_array(check, name, source_);
  if (nb::ndarray<> writable;
      writes && !exported.is_none() && nb::try_cast(exported, writable, /*convert=*/false)) {
    array_ = nb::ndarray<nb::ro>(writable);
  } else if (exported.is_none() || !nb::try_cast(exported, array_, /*convert=*/false)) {
    refuse_array(check, name, source_);
  } else if (writes) {
    check.fail(name, " is read-only, but must be writable");
  }
  return {const_cast<void*>(array_.data()),
          {array_.device_type(), array_.device_id()},
          static_cast<std::int32_t>(array_.ndim()),
          array_.dtype(),
          const_cast<std::int64_t*>(array_.shape_ptr()),
          const_cast<std::int64_t*>(array_.stride_ptr())};
}

Array Array::integers(const Check& check, Name name, nb::handle object, int rank) {
  if (!is_list(object)) return input(check, name, object);
  Array array;
  MutableView& view = array.view_;
  view.dtype = DType::kInt64;
  view.rank = rank;
  walk(check, name, object, 0, view, nullptr);
  std::int64_t count = 1;
  for (int axis = rank - 1; axis >= 0; count *= view.shape[axis--]) view.strides[axis] = count;
  array.list_.assign(count, -1);
  view.data = array.list_.data();
  if (count > 0) walk(check, name, object, 0, view, array.list_.data());
  return array;
}

Array Array::floats(const Check& check, Name name, nb::handle object) {
  if (!is_list(object)) {
    const std::string dtype = text_of(nb::getattr(object, "dtype", nb::str("float32")));
    if (!dtype.ends_with("float32"))
      check.fail<TypeError>(name, " is ", dtype.substr(dtype.rfind('.') + 1),
                            ", but must be float32");
    return input(check, name, object);
  }
  check_length(check, name, object, kMaxHeads);
  Array array;
  for (const nb::handle item : object) {
    if (!float_in(check, name, item, array.float_list_.emplace_back())) {
      check.fail<TypeError>(name, " holds ", nb::repr(item).c_str(), ", but must hold numbers");
    }
  }
  array.view_ = {array.float_list_.data(), DType::kFloat32, {std::ssize(array.float_list_)}};
  return array;
}

void check_length(const Check& check, Name name, nb::handle items, std::int64_t most) {
  const auto length = length_of(check, name, items);
  if (!length) {
    check.fail<TypeError>(name, " is a ", type_of(items), ", but must be a list of at most ", most,
                          " items");
  }
  if (*length > most) check.fail(name, " has ", *length, " items, but may have at most ", most);
}

std::vector<std::int64_t> integer_list(const Check& check, Name name, nb::handle object,
                                       std::int64_t most) {
  check_length(check, name, object, most);
  const Array array = Array::integers(check, name, object);
  check.integers(name, array.view(), {{"items"}});
  std::vector<std::int64_t> list(array.size(0));
  for (std::int64_t i = 0; i < array.size(0); ++i) list[i] = integer_at(array.view(), i);
  return list;
}

DType dtype_of(const Check& check, nb::handle dtype) {
  const std::string name = text_of(nb::getattr(dtype, "__name__", dtype));
  const auto known = dtype_named(std::string_view(name).substr(name.rfind('.') + 1));
  if (!known)
    check.fail<TypeError>("dtype is ", name, ", but must be float32 or bfloat16 or float16");
  check.dtype("dtype", *known, kFloatDTypes);
  return *known;
}

ArrayObject empty_like(nb::handle like, const std::vector<std::int64_t>& shape,
                       std::optional<DType> dtype) {
  const nb::tuple sizes(nb::cast(shape));
  nb::object library = nb::borrow(torch_of(like));
  if (library.is_valid() && !dtype) return nb::borrow<ArrayObject>(like.attr("new_empty")(sizes));
  if (!library.is_valid()) {
    if (!nb::hasattr(like, "__array_namespace__"))
      throw TypeError("Octavo cannot make a result like a " + type_of(like) + "; pass out=");
    library = like.attr("__array_namespace__")();
  }
  const nb::object type =
      dtype ? nb::getattr(library, nb::cast(dtype_name(*dtype))) : nb::getattr(like, "dtype");
  return nb::borrow<ArrayObject>(
      library.attr("empty")(sizes, "dtype"_a = type, "device"_a = like.attr("device")));
}

}  // namespace octavo::python
