// The keyword arguments that several calls share.
#pragma once

#include <nanobind/stl/string.h>

#include <optional>
#include <string>

#include "arguments.h"
#include "octavo/plan.h"

namespace octavo::python {

struct WindowObject : nb::object {
  NB_OBJECT_DEFAULT(WindowObject, object, "octavo._types.Window", accept_any)
};

using OptionalFloats = std::optional<FloatsObject>;

Window window_of(const Check& check, const std::optional<WindowObject>& window);

/// From "fp8_e4m3", or None for a plain cache.
KvFormat kv_format_of(const Check& check, const std::optional<std::string>& name);
std::optional<std::string> name_of(KvFormat format);

/// How a call is to read arrays of unsigned integers.
struct Bits {
  std::optional<DType> values;
  std::optional<DType> caches;
};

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
