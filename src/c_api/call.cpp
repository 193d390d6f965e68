#include "c_api/call.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <limits>
#include <new>

#include "base/access.h"
#include "formats/format.h"
#include "octavo/limits.h"

namespace octavo::c {
namespace {

// In the order of their numbers in C, which start at 1 so that a forgotten dtype is an error.
constexpr DType kDTypes[] = {DType::kFloat32, DType::kBFloat16,  DType::kFloat16,
                             DType::kInt32,   DType::kInt64,     DType::kUInt8,
                             DType::kBool,    DType::kFloat8E4M3};

// Every struct has a field after its size, and none will come near the upper bound.
constexpr std::size_t kFieldBytes = 8;
constexpr std::size_t kMaxStructBytes = 8192;

// A fixed buffer, so that a lack of memory can be reported too.
thread_local char last_error[1024];

bool is_one_number(const View& view) {
  return on_host(view) && view.rank == 1 && view.shape[0] == 1;
}

}  // namespace

std::size_t Call::size_of(Name name, const void* given) const {
  const std::size_t size = at(name, static_cast<const std::size_t*>(given));
  if (size < 2 * kFieldBytes || size > kMaxStructBytes || size % kFieldBytes != 0)
    fail(name, "->size is ", size, ", but must be sizeof(*", name, ")");
  return size;
}

void Call::copy_in(Name name, const void* given, std::span<std::byte> own) const {
  const std::span bytes(static_cast<const std::byte*>(given), size_of(name, given));
  for (std::size_t i = own.size(); i < bytes.size(); ++i) {
    if (bytes[i] == std::byte{0}) continue;
    fail(name, " sets a field at byte ", i / kFieldBytes * kFieldBytes, ", but Octavo ",
         OCTAVO_VERSION, " knows only the first ", own.size(), " bytes; use a newer library");
  }
  std::memcpy(own.data(), given, std::min(own.size(), bytes.size()));
}

std::span<std::byte> Call::result(Name name, void* given) const {
  return {static_cast<std::byte*>(given), size_of(name, given)};
}

void fill(std::span<std::byte> result, std::span<const std::byte> own) {
  const auto fields = result.subspan(sizeof(std::size_t));
  std::ranges::fill(fields, std::byte{0});
  std::memcpy(fields.data(), &own[sizeof(std::size_t)],
              std::min(result.size(), own.size()) - sizeof(std::size_t));
}

DType Call::to_dtype(Name name, std::int64_t dtype) const {
  if (dtype < 1 || dtype > std::ssize(kDTypes)) {
    fail<TypeError>("the dtype of ", name, " is ", dtype,
                    ", but must be OCTAVO_FLOAT32 or another of those constants");
  }
  return kDTypes[dtype - 1];
}

std::int64_t from_dtype(DType dtype) { return std::ranges::find(kDTypes, dtype) - kDTypes + 1; }

Device Call::to_device(Name name, const octavo_device& device) const {
  const auto [kind, index] = device;
  if (kind == OCTAVO_CPU && index == 0) return {};
  if (kind == OCTAVO_CUDA && index >= 0 && index <= std::numeric_limits<std::int32_t>::max())
    return Device::cuda(static_cast<std::int32_t>(index));
  fail("the device of ", name, " is {", kind, ", ", index,
       "}, but must be {OCTAVO_CPU, 0} or {OCTAVO_CUDA, a GPU's index}");
}

KvFormat Call::to_format(const char* name, bool latent) const {
  if (name == nullptr) return KvFormat::kPlain;
  const Format* format = std::ranges::find(kFormats, std::string_view(name), &Format::name);
  if (format == std::end(kFormats) || !format->dtype)
    fail("kv_format is '", name, "', but must be ", format_names(latent), " or NULL");
  return static_cast<KvFormat>(format - kFormats);
}

std::optional<MutableView> Call::optional(Name name, const octavo_array& array) const {
  if (array.rank == 0 && array.data == nullptr) return std::nullopt;
  if (array.rank < 1 || array.rank > std::ssize(array.shape))
    fail("the rank of ", name, " is ", array.rank, ", but must be from 1 to ", kMaxRank);
  MutableView view;
  view.data = array.data;
  view.dtype = to_dtype(name, array.dtype);
  view.rank = static_cast<int>(array.rank);
  view.device = to_device(name, array.device);
  std::uint64_t stride = 1;  // Unsigned, so that an absurd shape wraps and is refused on use.
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (array.strided == 0 && array.strides[axis] != 0)
      fail(name, " has strides, but its `strided` is 0; set that to 1");
    view.shape[axis] = array.shape[axis];
    view.strides[axis] =
        array.strided != 0 ? array.strides[axis] : static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(array.shape[axis]);
  }
  return view;
}

MutableView Call::required(Name name, const octavo_array& array) const {
  const std::optional<MutableView> view = optional(name, array);
  if (!view) fail(name, " is absent, but is required");
  return *view;
}

Scale Call::scale(Name name, const octavo_array& array) const {
  const std::optional<View> view = optional(name, array);
  if (!view) return 1.0F;
  if (!is_one_number(*view)) return *view;
  metadata(name, *view, {DType::kFloat32}, {{"1"}});
  return float_at(*view, 0);
}

std::variant<bool, View> Call::flags(Name name, const octavo_array& array) const {
  const std::optional<View> view = optional(name, array);
  if (!view) return true;
  if (!is_one_number(*view)) return *view;
  metadata(name, *view, {DType::kBool, DType::kUInt8, DType::kInt32, DType::kInt64}, {{"1"}});
  return integer_at(*view, 0) != 0;
}

ContextScope::ContextScope(const Call& call, const octavo_context* context)
    : context_(context != nullptr ? call.read("context", context) : octavo_context{}),
      stream_(context_.stream) {
  if (context_.threads == 0 && context_.executor == nullptr) return;
  call.range("context->threads", context_.threads, 1, kMaxThreads);
  executor_.emplace(static_cast<Executor&>(*this));
}

void ContextScope::run(int count, const std::function<void(int)>& work) {
  if (context_.executor != nullptr) {
    const auto* task = &work;
    const auto step = [](void* own, std::int64_t i) {
      (**static_cast<decltype(task)*>(own))(static_cast<int>(i));
    };
    context_.executor(context_.user, count, step, static_cast<void*>(&task));
    return;
  }
  // The whole team, even for few tasks: GNU OpenMP ends the threads that a smaller team leaves out.
#pragma omp parallel for num_threads(threads()) schedule(static, 1)
  for (int i = 0; i < count; ++i) work(i);
}

octavo_status report(const char* function) noexcept {
  const auto keep = [&](octavo_status status, const char* message) {
    std::snprintf(last_error, sizeof last_error, "%s: %s", function, message);
    return status;
  };
  // A Check starts its message with the name of a call, which may be the C++ API's.
  const auto without_call = [](const std::exception& error) {
    const char* const colon = std::strstr(error.what(), ": ");
    return colon != nullptr ? colon + 2 : error.what();
  };
  try {
    throw;
  } catch (const TypeError& error) {
    return keep(OCTAVO_WRONG_DTYPE, without_call(error));
  } catch (const std::invalid_argument& error) {
    return keep(OCTAVO_INVALID_ARGUMENT, without_call(error));
  } catch (const PoolFull& error) {
    return keep(OCTAVO_POOL_FULL, without_call(error));
  } catch (const std::bad_alloc&) {
    return keep(OCTAVO_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return keep(OCTAVO_RUNTIME_ERROR, without_call(error));
  } catch (...) {
    return keep(OCTAVO_RUNTIME_ERROR, "the executor threw an exception");
  }
}

}  // namespace octavo::c

const char* octavo_last_error() { return octavo::c::last_error; }

const char* octavo_version() { return OCTAVO_VERSION; }
