#include "options.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace octavo::python {
namespace {

constexpr std::pair<KvFormat, const char*> kFormats[] = {{KvFormat::kFp8E4M3, "fp8_e4m3"},
                                                         {KvFormat::kNvfp4, "nvfp4"},
                                                         {KvFormat::kFp8DsMla, "fp8_ds_mla"},
                                                         {KvFormat::kFp8E4M3, "fp8"}};

std::string names_of(std::initializer_list<KvFormat> formats) {
  std::string names;
  for (const KvFormat format : formats)
    names += (names.empty() ? "'" : " or '") + name_of(format).value_or("") + "'";
  return names;
}

// An array of one element stands for all heads, as a number does.
Scale scale_of(const Check& check, Name name, const OptionalFloats& object, Arrays& arrays) {
  if (!object) return 1.0F;
  const nb::object shape = nb::getattr(*object, "shape", nb::none());
  const bool is_single = shape.equal(nb::tuple()) || shape.equal(nb::make_tuple(1));
  // Reading it from a GPU would wait for the stream, and a graph would keep the old value.
  if (is_single && nb::cast<bool>(nb::getattr(*object, "is_cuda", nb::bool_(false)))) {
    View single = arrays.hold(Array::floats(check, name, *object));
    return View(single.data, single.dtype, {1}).on(single.device);
  }
  float value = 0;
  if (is_single && nb::try_cast(object->attr("item")(), value)) return value;
  if (shape.is_none() && nb::try_cast(*object, value)) return value;
  return View(arrays.hold(Array::floats(check, name, *object)));
}

// A bad size is refused later, by name.
std::int64_t channels_of(const View& cache) {
  const std::int64_t size = cache.shape[3];
  return cache.dtype == DType::kUInt8
             ? size / stored_size(KvFormat::kNvfp4, kNvfp4Group) * kNvfp4Group
             : size;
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

Shard shard_of(const Check& check, const std::optional<ShardObject>& shard) {
  if (!shard) return {};
  if (!is_list(*shard) || nb::len(*shard) != 3) {
    check.fail<TypeError>("shard is ", nb::repr(*shard).c_str(),
                          ", but must be (rank, world, interleave)");
  }
  const auto item = [&](int index) { return integer_of(check, "shard", (*shard)[index]); };
  return {.rank = item(0), .world = item(1), .interleave = item(2)};
}

ShardObject tuple_of(const Shard& shard) {
  return nb::borrow<ShardObject>(nb::make_tuple(shard.rank, shard.world, shard.interleave));
}

KvFormat kv_format_of(const Check& check, const std::optional<std::string>& name,
                      std::initializer_list<KvFormat> formats) {
  if (!name) return KvFormat::kPlain;
  for (const auto& [format, known] : kFormats) {
    if (*name == known && std::ranges::count(formats, format) > 0) return format;
  }
  check.fail("kv_format is '", *name, "', but must be ", names_of(formats), " or None");
}

std::optional<std::string> name_of(KvFormat format) {
  for (const auto& [known, name] : kFormats) {
    if (format == known) return name;
  }
  return std::nullopt;
}

Bits bits_of(const Check& check, const std::optional<DTypeObject>& dtype,
             const std::optional<std::string>& kv_format, std::initializer_list<KvFormat> formats) {
  const auto values = dtype ? std::optional(dtype_of(check, *dtype)) : std::nullopt;
  const KvFormat format = kv_format_of(check, kv_format, formats);
  return {.values = values,
          .caches = format == KvFormat::kPlain ? values : stored_dtype(format, DType::kFloat32)};
}

void check_stated(const Check& check, Name name, const View& view, std::optional<DType> dtype) {
  if (dtype) check.dtype(name, view.dtype, {*dtype});
}

void check_cache(const Check& check, Name name, const View& cache, Bits bits,
                 std::initializer_list<KvFormat> formats) {
  if (bits.caches != bits.values) return check_stated(check, name, cache, bits.caches);
  if (cache.dtype == DType::kUInt8)
    check.fail<TypeError>(name, " is uint8, so it needs kv_format=", names_of(formats));
}

nb::str repr_of(nb::handle object, const std::vector<const char*>& names) {
  nb::list fields;
  for (const char* name : names) fields.append(nb::str("{}={!r}").format(name, object.attr(name)));
  return nb::str("{}({})").format(object.type().attr("__name__"),
                                  nb::str(", ").attr("join")(fields));
}

nb::typed<nb::dict, nb::str, nb::any> dict_of(const Description& description) {
  const nb::handle dict(reinterpret_cast<PyObject*>(&PyDict_Type));
  nb::list sequences;
  for (const SequenceDescription& s : description.sequences) {
    sequences.append(dict("index"_a = s.index, "query_len"_a = s.query_len, "kv_len"_a = s.kv_len,
                          "segments"_a = s.segments, "tile_rows"_a = s.tile_rows,
                          "tile_keys"_a = s.tile_keys, "full_tiles"_a = s.full_tiles,
                          "masked_tiles"_a = s.masked_tiles, "skipped_tiles"_a = s.skipped_tiles,
                          "padded_heads"_a = s.padded_heads, "tasks"_a = s.tasks,
                          "split"_a = s.split));
  }
  return nb::borrow<nb::dict>(dict("tokens"_a = description.tokens,
                                   "threads"_a = description.threads, "tasks"_a = description.tasks,
                                   "sequences"_a = sequences));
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
                        : empty_like(check, "q", q_object,
                                     {q.shape[0], q.shape[1], channels_of(v_cache)})),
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
