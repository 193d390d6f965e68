// The keyword arguments and the results that several calls share.
#pragma once

#include <nanobind/stl/string.h>

#include <optional>
#include <string>

#include "arguments.h"
#include "call.h"
#include "octavo/plan.h"

namespace octavo::python {

struct WindowObject : nb::object {
  NB_OBJECT_DEFAULT(WindowObject, object, "octavo._types.Window", accept_any)
};

struct ShardObject : nb::object {
  NB_OBJECT_DEFAULT(ShardObject, object, "tuple[int, int, int]", accept_any)
};

inline constexpr std::initializer_list<KvFormat> kAttentionFormats = {KvFormat::kFp8E4M3,
                                                                      KvFormat::kNvfp4};

Window window_of(const Check& check, const std::optional<WindowObject>& window);

Shard shard_of(const Check& check, const std::optional<ShardObject>& shard);
ShardObject tuple_of(const Shard& shard);

/// From a name such as "fp8_e4m3", or None for a plain cache.
KvFormat kv_format_of(const Check& check, const std::optional<std::string>& name,
                      std::initializer_list<KvFormat> formats);
std::optional<std::string> name_of(KvFormat format);

/// The dtypes that a call's arrays are stated to have. NumPy holds the bits of those that it lacks
/// as unsigned integers.
struct Bits {
  std::optional<DType> values;
  std::optional<DType> caches;
};

/// From a spec.
template <class Spec>
Bits bits_of(const Spec& spec) {
  return {.values = spec.dtype, .caches = spec.cache_dtype()};
}

/// From the keywords of a call that has no spec. `formats` are those that the call takes.
Bits bits_of(const Check& check, const OptionalDType& dtype,
             const std::optional<std::string>& kv_format = std::nullopt,
             std::initializer_list<KvFormat> formats = {});

/// An array must be of the type that the caller stated, if any.
void check_stated(const Check& check, Name name, const View& view, std::optional<DType> dtype);
/// The same for a cache. One of bytes must have its format stated.
void check_cache(const Check& check, Name name, const View& cache, Bits bits,
                 std::initializer_list<KvFormat> formats);

/// `Class(a=..., b=...)`, from the attributes of these names.
nb::str repr_of(nb::handle object, const std::vector<const char*>& names);

/// Checks the sizes that `out` and `lse` take from `q`.
void check_queries(const Check& check, const View& q, const char* heads);

ArrayObject new_lse(const Check& check, nb::handle like, const View& q, const char* heads);

/// What a call with `return_lse` returns.
ArrayObject with_lse(const ArrayObject& out, const OptionalArray& lse);

}  // namespace octavo::python
