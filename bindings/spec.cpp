#include "octavo/spec.h"

#include <nanobind/stl/string_view.h>

#include "arguments.h"
#include "core/validate.h"

namespace octavo::python {

void bind_spec(nb::module_& module) {
  nb::class_<AttentionSpec>(module, "AttentionSpec",
                            R"(What stays the same for every step of a model.

``q_heads`` is any multiple of ``kv_heads``. ``head_dim`` and ``v_head_dim`` (by default the
same) are multiples of 8 up to 576. ``block_size`` is the tokens per page, from 1. ``dtype``
is that of the queries and both caches: float32, bfloat16 or float16.)")
      .def(
          "__init__",
          [](AttentionSpec* self, std::int64_t q_heads, std::int64_t kv_heads,
             std::int64_t head_dim, std::int64_t block_size, const DTypeObject& dtype,
             std::optional<std::int64_t> v_head_dim) {
            const Check check("AttentionSpec");
            const AttentionSpec spec{.q_heads = q_heads,
                                     .kv_heads = kv_heads,
                                     .head_dim = head_dim,
                                     .v_head_dim = v_head_dim,
                                     .block_size = block_size,
                                     .dtype = dtype_of(check, dtype)};
            validate_spec(check, spec);
            new (self) AttentionSpec(spec);
          },
          "q_heads"_a, "kv_heads"_a, "head_dim"_a, "block_size"_a, "dtype"_a = "float32",
          nb::kw_only(), "v_head_dim"_a = nb::none())
      .def_ro("q_heads", &AttentionSpec::q_heads)
      .def_ro("kv_heads", &AttentionSpec::kv_heads)
      .def_ro("head_dim", &AttentionSpec::head_dim)
      .def_prop_ro("v_head_dim", &AttentionSpec::v_dim)
      .def_ro("block_size", &AttentionSpec::block_size)
      .def_prop_ro("dtype", [](const AttentionSpec& spec) { return dtype_name(spec.dtype); })
      .def("__repr__", [](const AttentionSpec& spec) {
        return nb::str(
                   "AttentionSpec(q_heads={}, kv_heads={}, head_dim={}, block_size={}, "
                   "dtype={!r}, v_head_dim={})")
            .format(spec.q_heads, spec.kv_heads, spec.head_dim, spec.block_size,
                    dtype_name(spec.dtype), spec.v_dim());
      });
}

}  // namespace octavo::python
