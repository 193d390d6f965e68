#include "octavo/block_pool.h"

#include "arguments.h"

namespace octavo::python {
namespace {

void bind_layout(nb::module_& module) {
  nb::class_<CacheLayout>(module, "CacheLayout",
                          "How many pages a KV cache has, and which of them may hold live data.")
      .def(nb::init<std::int64_t, std::int64_t>(), "kv_blocks"_a, "kv_block_size"_a)
      .def_prop_ro("kv_blocks", &CacheLayout::kv_blocks)
      .def_prop_ro("kv_block_size", &CacheLayout::kv_block_size)
      .def_prop_ro("live_blocks", &CacheLayout::live_blocks,
                   "Pages that requests may own: a plan's ``num_blocks``.")
      .def_prop_ro("kernel_blocks", &CacheLayout::kernel_blocks,
                   "Pages to allocate, with the spare.")
      .def_prop_ro("pad_block", &CacheLayout::pad_block, "The spare page, which no request owns.")
      .def("__repr__", [](const CacheLayout& layout) {
        return nb::str("CacheLayout(kv_blocks={}, kv_block_size={})")
            .format(layout.kv_blocks(), layout.kv_block_size());
      });
}

auto table(const BlockPool& pool, const IntegersObject& requests) {
  BlockTable result = pool.table(integer_list(Check("table"), "requests", requests));
  const auto rows = static_cast<std::size_t>(result.rows);
  const auto columns = static_cast<std::size_t>(result.columns);
  return nb::ndarray<nb::numpy, std::int32_t>(result.pages.data(), {rows, columns})
      .cast(nb::rv_policy::copy);
}

}  // namespace

void bind_block_pool(nb::module_& module) {
  bind_layout(module);
  nb::class_<BlockPool>(module, "BlockPool",
                        "Hands a cache's pages out to requests, which are any integers.")
      .def(nb::init<const CacheLayout&>(), "layout"_a)
      .def(
          "admit",
          [](BlockPool& pool, std::int64_t request, const IntegersObject& tokens) {
            return pool.admit(request, integer_list(Check("admit"), "tokens", tokens));
          },
          "request"_a, "tokens"_a,
          "Register a request with its prompt, and return how many of those tokens are cached.")
      .def("reserve", &BlockPool::reserve, "request"_a, "n"_a,
           "Make room for ``n`` tokens after the committed ones, or take no page and return False.")
      .def(
          "commit",
          [](BlockPool& pool, std::int64_t request, const IntegersObject& tokens) {
            pool.commit(request, integer_list(Check("commit"), "tokens", tokens));
          },
          "request"_a, "tokens"_a, "Record that these tokens now fill room that was reserved.")
      .def("truncate", &BlockPool::truncate, "request"_a, "n"_a,
           "Keep the first ``n`` committed tokens, and take back the pages after them.")
      .def("release_before", &BlockPool::release_before, "request"_a, "n"_a,
           "Take back the pages wholly before position ``n``, which a window has left behind.")
      .def("free", &BlockPool::free, "request"_a, "Forget the request, and take back its pages.")
      .def("table", table, "requests"_a,
           "One row of page ids per request, filled up with the pad block.")
      .def_prop_ro("free_blocks", &BlockPool::free_blocks);
}

}  // namespace octavo::python
