// The keyword arguments that several calls share.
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

using OptionalFloats = std::optional<FloatsObject>;

inline constexpr std::initializer_list<KvFormat> kAttentionFormats = {KvFormat::kFp8E4M3,
                                                                      KvFormat::kNvfp4};

Window window_of(const Check& check, const std::optional<WindowObject>& window);

Shard shard_of(const Check& check, const std::optional<ShardObject>& shard);
ShardObject tuple_of(const Shard& shard);

/// From a name such as "fp8_e4m3", or None for a plain cache.
KvFormat kv_format_of(const Check& check, const std::optional<std::string>& name,
                      std::initializer_list<KvFormat> formats);
std::optional<std::string> name_of(KvFormat format);

/// How a call is to read arrays of unsigned integers.
struct Bits {
  std::optional<DType> values;
  std::optional<DType> caches;
};

/// From a spec.
template <class Spec>
Bits bits_of(const Spec& spec) {
  return {.values = spec.dtype, .caches = stored_dtype(spec.kv_format, spec.dtype)};
}

/// From the keywords of a call that has no spec. `formats` are those that the call takes.
Bits bits_of(const Check& check, const std::optional<DTypeObject>& dtype,
             const std::optional<std::string>& kv_format = std::nullopt,
             std::initializer_list<KvFormat> formats = {});

/// An array must be of the type that the caller stated, if any.
void check_stated(const Check& check, Name name, const View& view, std::optional<DType> dtype);
/// The same for a cache. One of bytes must have its format stated.
void check_cache(const Check& check, Name name, const View& cache, Bits bits,
                 std::initializer_list<KvFormat> formats);

/// `Class(a=..., b=...)`, from the attributes of these names.
nb::str repr_of(nb::handle object, const std::vector<const char*>& names);

nb::typed<nb::dict, nb::str, nb::any> dict_of(const Description& description);

/// The arrays of `append` and `append_kv`.
struct AppendArguments {
  AppendArguments(const Check& check, Bits bits, nb::handle k_object, nb::handle v_object,
                  nb::handle k_pages, nb::handle v_pages, const OptionalFloats& k_scale,
                  const OptionalFloats& v_scale);

  Arrays arrays;
  View k;
  View v;
  MutableView k_cache;
  MutableView v_cache;
  KvScales scales;
};

/// The arrays of `run` and `attention`.
struct RunArguments {
  /// Without `out_object`, it makes an output in the kind of `q_object`.
  RunArguments(const Check& check, Bits bits, nb::handle q_object, nb::handle k_pages,
               nb::handle v_pages, const std::optional<ArrayObject>& out_object);

  void set_options(const Check& check, const std::optional<ArrayObject>& lse,
                   std::optional<float> scale, const OptionalFloats& sinks,
                   const OptionalFloats& alibi_slopes, const OptionalFloats& k_scale,
                   const OptionalFloats& v_scale);

  Arrays arrays;
  View q;
  View k_cache;
  View v_cache;
  ArrayObject result;
  MutableView out;
  RunOptions options;
};

}  // namespace octavo::python
