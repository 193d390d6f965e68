#include "octavo/block_pool.h"

#include "arguments.h"
#include "cache/testing.h"
#include "octavo/limits.h"

namespace octavo::python {
namespace {

constexpr std::int64_t kMaxAxes = 64;  // As in NumPy.

using Size = std::optional<std::int64_t>;
using Slots = nb::ndarray<nb::numpy, std::int32_t>;
using StateArrays = nb::typed<nb::tuple, Slots, nb::ndarray<nb::numpy, bool>, Slots>;

template <class T, class Stored>
auto numpy_copy(std::vector<Stored>& values, std::initializer_list<std::size_t> shape) {
  static_assert(sizeof(T) == sizeof(Stored));
  return nb::ndarray<nb::numpy, T>(values.data(), shape).cast(nb::rv_policy::copy);
}

auto to_numpy(BlockTable table) {
  return numpy_copy<std::int32_t>(
      table.pages, {static_cast<std::size_t>(table.rows), static_cast<std::size_t>(table.columns)});
}

// Only the shape counts, so the cache may have any dtype and lie on any device.
void check_cache(const CacheLayout& layout, const ArrayObject& k_cache) {
  const Check check("check");
  if (!nb::hasattr(k_cache, "shape")) {
    check.fail<TypeError>("k_cache is a ", nb::inst_name(k_cache).c_str(),
                          ", but must be an array");
  }
  layout.check(integer_list(check, "k_cache.shape", k_cache.attr("shape"), kMaxAxes));
}

void bind_layout(nb::module_& module) {
  nb::class_<CacheLayout>(module, "CacheLayout",
                          "How a KV cache is cut into blocks, and which may hold live data.")
      .def(nb::init<std::int64_t, std::int64_t, Size, bool>(), "kv_blocks"_a, "kv_block_size"_a,
           "kernel_block_size"_a = nb::none(), "shared"_a = false)
      .def_static("for_state", &CacheLayout::for_state, "kv_blocks"_a, "state_bytes"_a,
                  "token_bytes"_a, "kernel_block_size"_a = nb::none(), "shared"_a = false,
                  "align"_a = CacheLayout::kDefaultAlign,
                  "The layout with the smallest KV block that has the bytes of one recurrent "
                  "state.\n\nIts size is a multiple of ``align`` and of ``kernel_block_size``.")
      .def_prop_ro("kv_blocks", &CacheLayout::kv_blocks)
      .def_prop_ro("kv_block_size", &CacheLayout::kv_block_size)
      .def_prop_ro("kernel_block_size", &CacheLayout::kernel_block_size)
      .def_prop_ro("shared", &CacheLayout::shared, "Whether the spare is a whole KV block.")
      .def_prop_ro("split", &CacheLayout::split, "Kernel blocks in each KV block.")
      .def_prop_ro("live_blocks", &CacheLayout::live_blocks,
                   "Kernel blocks that requests may own: a plan's ``num_blocks``.")
      .def_prop_ro("kernel_blocks", &CacheLayout::kernel_blocks,
                   "Kernel blocks to allocate, with the spare.")
      .def_prop_ro("pad_block", &CacheLayout::pad_block,
                   "The last kernel block, which no request owns.")
      .def_prop_ro("pad_state_slot", &CacheLayout::pad_state_slot,
                   "The pad id of a pool with one recurrent state per KV block.")
      .def(
          "pad_slots",
          [](const CacheLayout& layout, std::int64_t n, std::int64_t speculate) {
            std::vector<std::int64_t> slots = layout.pad_slots(n, speculate);
            return numpy_copy<std::int64_t>(slots, {slots.size()});
          },
          "n"_a, "speculate"_a = 0,
          "Write slots in the pad block, for ``n`` padding rows of ``1 + speculate`` tokens.")
      .def(
          "expand",
          [](const CacheLayout& layout, const IntegersObject& block_table) {
            return to_numpy(layout.expand(
                Array::integers(Check("expand"), "block_table", block_table, 2).view()));
          },
          "block_table"_a,
          "Turn a table of KV blocks into one of kernel blocks.\n\n"
          "An entry that is negative or ``kv_blocks`` becomes the pad block.")
      .def("check", check_cache, "k_cache"_a,
           "Raise ValueError if the cache has no spare block, or blocks of another size.")
      .def("__repr__", [](const CacheLayout& layout) {
        return nb::str(
                   "CacheLayout(kv_blocks={}, kv_block_size={}, kernel_block_size={}, shared={}, "
                   "kernel_blocks={}, pad_block={})")
            .format(layout.kv_blocks(), layout.kv_block_size(), layout.kernel_block_size(),
                    layout.shared(), layout.kernel_blocks(), layout.pad_block());
      });
}

StateArrays state_step(BlockPool& pool, const IntegersObject& requests,
                       const IntegersObject& query_lens,
                       const std::optional<IntegersObject>& drafts) {
  const Check check("state_step");
  StateStep step = pool.state_step(
      integer_list(check, "requests", requests, kMaxSeqs),
      integer_list(check, "query_lens", query_lens, kMaxSeqs),
      drafts ? integer_list(check, "drafts", *drafts, kMaxSeqs) : std::vector<std::int64_t>());
  return nb::make_tuple(numpy_copy<std::int32_t>(step.state_slots, {step.state_slots.size()}),
                        numpy_copy<bool>(step.has_state, {step.has_state.size()}),
                        numpy_copy<std::int32_t>(step.save_slots, {step.save_slots.size()}));
}

}  // namespace

void bind_block_pool(nb::module_& module) {
  bind_layout(module);
  nb::class_<BlockPool>(module, "BlockPool",
                        "Hands KV blocks and state slots out to requests, which are any integers.")
      .def(
          "__init__",
          [](BlockPool* pool, const CacheLayout& layout, bool prefix_cache, Size window,
             std::int64_t state_slots, std::int64_t speculate) {
            new (pool) BlockPool(layout, {prefix_cache, window, state_slots, speculate});
          },
          "layout"_a, "prefix_cache"_a = false, nb::kw_only(), "window"_a = nb::none(),
          "state_slots"_a = 0, "speculate"_a = 0)
      .def(
          "lookup",
          [](const BlockPool& pool, const IntegersObject& tokens, Size limit) {
            return pool.lookup(integer_list(Check("lookup"), "tokens", tokens, kMaxKvLen), limit);
          },
          "tokens"_a, "limit"_a = nb::none(), "Return what ``admit`` would, and change nothing.")
      .def(
          "admit",
          [](BlockPool& pool, std::int64_t request, const IntegersObject& tokens, Size limit) {
            return pool.admit(request, integer_list(Check("admit"), "tokens", tokens, kMaxKvLen),
                              limit);
          },
          "request"_a, "tokens"_a, "limit"_a = nb::none(),
          "Register a request with its prompt, and return how many of those tokens are cached.\n\n"
          "They are whole KV blocks, at most ``limit`` tokens, and never the last token.")
      .def("reserve", &BlockPool::reserve, "request"_a, "n"_a,
           "Make room for ``n`` tokens after the committed ones, or take nothing and return False.")
      .def("state_step", state_step, "requests"_a, "query_lens"_a, "drafts"_a = nb::none(),
           "Return a step's ``state_slots``, ``has_state`` and ``save_slots``.\n\n"
           "``drafts`` says how many of each request's last tokens may be rejected.")
      .def(
          "commit",
          [](BlockPool& pool, std::int64_t request, const IntegersObject& tokens) {
            pool.commit(request, integer_list(Check("commit"), "tokens", tokens, kMaxKvLen));
          },
          "request"_a, "tokens"_a, "Record the accepted tokens, once every layer has stored them.")
      .def("truncate", &BlockPool::truncate, "request"_a, "n"_a,
           "Keep at most the first ``n`` committed tokens, and return how many are kept.\n\n"
           "They are fewer if ``n`` would cut a shared block, or if no state is saved there.")
      .def("release_before", &BlockPool::release_before, "request"_a, "n"_a,
           "Take back the blocks wholly before position ``n``, which a window has left behind.")
      .def("free", &BlockPool::free, "request"_a,
           "Forget the request, and take back its blocks and slots.")
      .def(
          "table",
          [](const BlockPool& pool, const IntegersObject& requests) {
            return to_numpy(
                pool.table(integer_list(Check("table"), "requests", requests, kMaxSeqs)));
          },
          "requests"_a, "One row of kernel blocks per request, filled up with the pad block.")
      .def_prop_ro("free_blocks", &BlockPool::free_blocks,
                   "KV blocks that no request holds, cached ones included.")
      .def_prop_ro("free_state_slots", &BlockPool::free_state_slots,
                   "State slots that no request holds, snapshots included.")
      .def("_collide_hashes", detail::PoolAccess::collide_hashes);
}

}  // namespace octavo::python
