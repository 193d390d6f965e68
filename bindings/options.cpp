#include "options.h"

namespace octavo::python {
namespace {

constexpr const char* kFp8Name = "fp8_e4m3";

// An array of one element stands for all heads, as a number does.
Scale scale_of(const Check& check, Name name, const OptionalFloats& object, Arrays& arrays) {
  if (!object) return 1.0F;
  const nb::object shape = nb::getattr(*object, "shape", nb::none());
  const bool is_single = shape.equal(nb::tuple()) || shape.equal(nb::make_tuple(1));
  float value = 0;
  if (is_single && nb::try_cast(object->attr("item")(), value)) return value;
  if (shape.is_none() && nb::try_cast(*object, value)) return value;
  return View(arrays.hold(Array::floats(check, name, *object)));
}

KvScales scales_of(const Check& check, const OptionalFloats& k, const OptionalFloats& v,
                   Arrays& arrays) {
  return {.k = scale_of(check, "k_scale", k, arrays), .v = scale_of(check, "v_scale", v, arrays)};
}

}  // namespace

Window window_of(const Check& check, const std::optional<WindowObject>& window) {
  if (!window) return {};
  const auto size_of = [&](nb::handle size) {
    if (is_bool(size)) check.fail<TypeError>("window holds a bool, but must hold integers");
    return integer_of(check, "window", size);
  };
  if (!is_list(*window)) return Window::of(size_of(*window));
  if (nb::len(*window) != 2)
    check.fail("window is ", nb::repr(*window).c_str(), ", but must be a size or (left, right)");
  const auto side = [&](int index) {
    const nb::object bound = (*window)[index];
    return bound.is_none() ? std::nullopt : std::optional(size_of(bound));
  };
  return {.left = side(0), .right = side(1)};
}

KvFormat kv_format_of(const Check& check, const std::optional<std::string>& name) {
  if (!name) return KvFormat::kPlain;
  if (name != kFp8Name && name != "fp8")
    check.fail("kv_format is '", *name, "', but must be '", kFp8Name, "' or None");
  return KvFormat::kFp8E4M3;
}

std::optional<std::string> name_of(KvFormat format) {
  return format == KvFormat::kPlain ? std::nullopt : std::optional<std::string>(kFp8Name);
}

AppendArguments::AppendArguments(const Check& check, Bits bits, nb::handle k_object,
                                 nb::handle v_object, nb::handle k_pages, nb::handle v_pages,
                                 const OptionalFloats& k_scale, const OptionalFloats& v_scale)
    : k(arrays.hold(Array::input(check, "k", k_object, bits.values))),
      v(arrays.hold(Array::input(check, "v", v_object, bits.values))),
      k_cache(arrays.hold(Array::output(check, "k_cache", k_pages, bits.caches))),
      v_cache(arrays.hold(Array::output(check, "v_cache", v_pages, bits.caches))),
      scales(scales_of(check, k_scale, v_scale, arrays)) {}

RunArguments::RunArguments(const Check& check, Bits bits, nb::handle q_object, nb::handle k_pages,
                           nb::handle v_pages, const std::optional<ArrayObject>& out_object)
    : q(arrays.hold(Array::input(check, "q", q_object, bits.values))),
      k_cache(arrays.hold(Array::input(check, "k_cache", k_pages, bits.caches))),
      v_cache(arrays.hold(Array::input(check, "v_cache", v_pages, bits.caches))),
      result(out_object ? *out_object
                        : empty_like(q_object, {q.shape[0], q.shape[1], v_cache.shape[3]})),
      out(arrays.hold(Array::output(check, "out", result, bits.values))) {}

void RunArguments::set_options(const Check& check, const std::optional<ArrayObject>& lse,
                               std::optional<float> scale, const OptionalFloats& sinks,
                               const OptionalFloats& alibi_slopes, const OptionalFloats& k_scale,
                               const OptionalFloats& v_scale) {
  options.scale = scale;
  if (lse) options.lse = arrays.hold(Array::output(check, "lse", *lse));
  if (sinks) options.sinks = arrays.hold(Array::floats(check, "sinks", *sinks));
  if (alibi_slopes)
    options.alibi_slopes = arrays.hold(Array::floats(check, "alibi_slopes", *alibi_slopes));
  options.kv_scales = scales_of(check, k_scale, v_scale, arrays);
}

}  // namespace octavo::python
