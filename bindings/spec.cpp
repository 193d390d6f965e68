#include "octavo/spec.h"

#include <nanobind/stl/pair.h>

#include "def.h"
#include "ops/specs.h"
#include "options.h"
#include "value.h"

namespace octavo::python {

void bind_spec(nb::module_& module) {
  nb::class_<AttentionSpec> specs(module, "AttentionSpec",
                                  R"(What stays the same for every step of a model.

``q_heads`` is any multiple of ``kv_heads``. ``head_dim`` and ``v_head_dim`` (by default the
same) are multiples of 8 up to 576. ``block_size`` is the tokens per page, from 1. ``dtype``
is that of queries, keys and values: float32, bfloat16 or float16. With
``shard=(rank, world, interleave)``, runs of ``interleave`` positions go to the ranks in turn, and
the cache and table hold only this rank's. With ``topk`` the attention is sparse, and ``run`` takes
``indices`` up to that wide. The other arguments are as in ``attention``.)");
  def(
      specs, "__init__",
      [](AttentionSpec* self, std::int64_t q_heads, std::int64_t kv_heads, std::int64_t head_dim,
         std::int64_t block_size, const DTypeObject& dtype, std::optional<std::int64_t> v_head_dim,
         const std::optional<std::string>& kv_format, const std::optional<WindowObject>& window,
         std::optional<std::int64_t> chunk, std::int64_t chunk_lookback, bool clamp_ranges,
         std::optional<float> softcap, const std::optional<ShardObject>& shard,
         std::optional<std::int64_t> topk, std::optional<std::int64_t> index_block_size) {
        const Check check("AttentionSpec");
        const AttentionSpec spec{.q_heads = q_heads,
                                 .kv_heads = kv_heads,
                                 .head_dim = head_dim,
                                 .v_head_dim = v_head_dim,
                                 .block_size = block_size,
                                 .dtype = dtype_of(check, dtype),
                                 .kv_format = format_named(check, kv_format, /*latent=*/false),
                                 .variant = {.window = window_of(check, window),
                                             .chunk = chunk,
                                             .chunk_lookback = chunk_lookback,
                                             .clamp_ranges = clamp_ranges,
                                             .softcap = softcap},
                                 .shard = shard_of(check, shard),
                                 .topk = topk,
                                 .index_block_size = index_block_size};
        layer_of(check, spec);
        new (self) AttentionSpec(spec);
      },
      "q_heads"_a, "kv_heads"_a, "head_dim"_a, "block_size"_a, "dtype"_a = "float32", nb::kw_only(),
      "v_head_dim"_a = nb::none(), "kv_format"_a = nb::none(), "window"_a = nb::none(),
      "chunk"_a = nb::none(), "chunk_lookback"_a = 0, "clamp_ranges"_a = false,
      "softcap"_a = nb::none(), "shard"_a = nb::none(), "topk"_a = nb::none(),
      "index_block_size"_a = nb::none());
  specs.def_ro("q_heads", &AttentionSpec::q_heads)
      .def_ro("kv_heads", &AttentionSpec::kv_heads)
      .def_ro("head_dim", &AttentionSpec::head_dim)
      .def_prop_ro("v_head_dim", &AttentionSpec::v_dim)
      .def_ro("block_size", &AttentionSpec::block_size)
      .def_prop_ro("kv_format", [](const AttentionSpec& spec) { return name_of(spec.kv_format); })
      .def_prop_ro(
          "window",
          [](const AttentionSpec& spec) {
            return std::pair(spec.variant.window.left, spec.variant.window.right);
          },
          "As ``(left, right)``.")
      .def_prop_ro("chunk", [](const AttentionSpec& spec) { return spec.variant.chunk; })
      .def_prop_ro("chunk_lookback",
                   [](const AttentionSpec& spec) { return spec.variant.chunk_lookback; })
      .def_prop_ro("clamp_ranges",
                   [](const AttentionSpec& spec) { return spec.variant.clamp_ranges; })
      .def_prop_ro("softcap", [](const AttentionSpec& spec) { return spec.variant.softcap; })
      .def_prop_ro("shard", [](const AttentionSpec& spec) { return tuple_of(spec.shard); })
      .def_ro("topk", &AttentionSpec::topk)
      .def_ro("index_block_size", &AttentionSpec::index_block_size)
      .def_prop_ro("row_size", &AttentionSpec::row_size, "The last size of ``k_cache``.")
      .def_prop_ro("v_row_size", &AttentionSpec::v_row_size, "The last size of ``v_cache``.");
  def_spec(specs, {"q_heads", "kv_heads", "head_dim", "block_size", "dtype", "v_head_dim",
                   "kv_format", "window", "chunk", "chunk_lookback", "clamp_ranges", "softcap",
                   "shard", "topk", "index_block_size"});
}

}  // namespace octavo::python
