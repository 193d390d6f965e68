#include "octavo/block_pool.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "cache/pool_access.h"
#include "def.h"
#include "numpy.h"

namespace octavo::python {
namespace {

using Size = std::optional<std::int64_t>;
using Slots = nb::ndarray<nb::numpy, std::int32_t>;
using StateArrays = nb::typed<nb::tuple, Slots, nb::ndarray<nb::numpy, bool>, Slots>;

struct SaltObject : nb::object {
  NB_OBJECT_DEFAULT(SaltObject, object, "str | bytes | int", accept_any)
};

// The first byte tells the type, since 1, "1" and b"1" are three salts.
std::optional<std::string> salt_of(const Check& check, const std::optional<SaltObject>& salt) {
  if (!salt) return std::nullopt;
  const auto text = [](const nb::bytes& bytes) { return std::string(bytes.c_str(), bytes.size()); };
  if (nb::isinstance<nb::bytes>(*salt)) return 'b' + text(nb::borrow<nb::bytes>(*salt));
  if (nb::isinstance<nb::str>(*salt))
    return 's' + text(nb::bytes(salt->attr("encode")("utf-8", "surrogatepass")));
  if (PyIndex_Check(salt->ptr()) == 0) {
    check.fail<TypeError>("salt is ", nb::repr(*salt).c_str(),
                          ", but must be a string, bytes or an integer");
  }
  return 'i' + nb::cast<std::string>(nb::str(salt->attr("__index__")()));
}

StateArrays state_step(BlockPool& pool, const IntegersObject& requests,
                       const IntegersObject& query_lens, const OptionalIntegers& drafts) {
  const Check check("state_step");
  StateStep step = pool.state_step(
      integer_list(check, "requests", requests, kMaxSeqs),
      integer_list(check, "query_lens", query_lens, kMaxSeqs),
      drafts ? integer_list(check, "drafts", *drafts, kMaxSeqs) : std::vector<std::int64_t>());
  return nb::make_tuple(numpy_copy<std::int32_t>(step.state_slots, {step.state_slots.size()}),
                        numpy_copy<bool>(step.has_state, {step.has_state.size()}),
                        numpy_copy<std::int32_t>(step.save_slots, {step.save_slots.size()}));
}

using Copies = std::vector<std::pair<std::int32_t, std::int32_t>>;

std::optional<std::pair<Copies, Copies>> fork_request(BlockPool& pool, std::int64_t parent,
                                                      std::int64_t child) {
  const std::optional<ForkCopies> copies = pool.fork(parent, child);
  if (!copies) return std::nullopt;
  Copies pages;
  Copies states;
  for (const auto [from, to] : copies->pages) pages.emplace_back(from, to);
  for (const auto [from, to] : copies->states) states.emplace_back(from, to);
  return std::pair(pages, states);
}

}  // namespace

void bind_block_pool(nb::module_& module) {
  nb::class_<BlockPool> pools(
      module, "BlockPool",
      "Hands KV blocks and state slots out to requests, which are any 64-bit integers.");
  def(
      pools, "__init__",
      [](BlockPool* pool, const CacheLayout& layout, bool prefix_cache, Size window,
         std::int64_t state_slots, std::int64_t speculate) {
        new (pool) BlockPool(layout, {prefix_cache, window, state_slots, speculate});
      },
      "layout"_a, "prefix_cache"_a = false, nb::kw_only(), "window"_a = nb::none(),
      "state_slots"_a = 0, "speculate"_a = 0);
  def(
      pools, "lookup",
      [](const BlockPool& pool, const IntegersObject& tokens, Size limit,
         const std::optional<SaltObject>& salt) {
        const Check check("lookup");
        return pool.lookup(integer_list(check, "tokens", tokens, kMaxKvLen), limit,
                           salt_of(check, salt));
      },
      "tokens"_a, "limit"_a = nb::none(), "salt"_a = nb::none(),
      "Return what ``admit`` would, and change nothing.");
  def_static(
      pools, "lookup_all",
      [](const std::vector<const BlockPool*>& all, const IntegersObject& tokens, Size limit,
         const std::optional<SaltObject>& salt) {
        const Check check("lookup_all");
        return BlockPool::lookup_all(all, integer_list(check, "tokens", tokens, kMaxKvLen), limit,
                                     salt_of(check, salt));
      },
      "pools"_a, "tokens"_a, "limit"_a = nb::none(), "salt"_a = nb::none(),
      "Return the longest hit that all of a model's pools have: each one's ``limit`` in "
      "``admit``.");
  def(
      pools, "admit",
      [](BlockPool& pool, std::int64_t request, const IntegersObject& tokens, Size limit,
         const std::optional<SaltObject>& salt) {
        const Check check("admit");
        return pool.admit(request, integer_list(check, "tokens", tokens, kMaxKvLen), limit,
                          salt_of(check, salt));
      },
      "request"_a, "tokens"_a, "limit"_a = nb::none(), "salt"_a = nb::none(),
      "Register a request with its prompt, and return how many of those tokens are cached.\n\n"
      "They are whole KV blocks, at most ``limit`` tokens, and never the last token.\n"
      "``salt`` names a tenant, an adapter or an image: other salts share no block.");
  def(pools, "fork", fork_request, "parent"_a, "child"_a,
      "Register ``child`` with the parent's committed tokens, sharing their full blocks.\n\n"
      "Return ``(pages, states)``: the ``(source, destination)`` pairs to copy in every layer\n"
      "before either request steps again. If the pool has no room, take nothing and return None.");
  def(pools, "reserve", &BlockPool::reserve, "request"_a, "n"_a,
      "Make room for ``n`` tokens after the committed ones, or take nothing and return False.");
  pools.def("state_step", state_step, "requests"_a, "query_lens"_a, "drafts"_a = nb::none(),
            "Return a step's ``state_slots``, ``has_state`` and ``save_slots``.\n\n"
            "``drafts`` says how many of each request's last tokens may be rejected.");
  def(
      pools, "commit",
      [](BlockPool& pool, std::int64_t request, const IntegersObject& tokens) {
        pool.commit(request, integer_list(Check("commit"), "tokens", tokens, kMaxKvLen));
      },
      "request"_a, "tokens"_a, "Record the accepted tokens, once every layer has stored them.");
  def(pools, "truncate", &BlockPool::truncate, "request"_a, "n"_a,
      "Keep at most the first ``n`` committed tokens, and return how many are kept.\n\n"
      "They are fewer if ``n`` would cut a shared block, or if no state is saved there.");
  def(pools, "release_before", &BlockPool::release_before, "request"_a, "n"_a,
      "Take back the blocks wholly before position ``n``, which a window has left behind.");
  def(pools, "free", &BlockPool::free, "request"_a,
      "Forget the request, and take back its blocks and slots.");
  def(
      pools, "table",
      [](const BlockPool& pool, const IntegersObject& requests) {
        return to_numpy(pool.table(integer_list(Check("table"), "requests", requests, kMaxSeqs)));
      },
      "requests"_a, "One row of kernel blocks per request, filled up with the pad block.");
  pools
      .def_prop_ro("free_blocks", &BlockPool::free_blocks,
                   "KV blocks that no request holds, cached ones included.")
      .def_prop_ro("free_state_slots", &BlockPool::free_state_slots,
                   "State slots that no request holds, snapshots included.")
      .def("_grow", detail::PoolAccess::grow, "kv_blocks"_a, "state_slots"_a)
      .def("_touched", detail::PoolAccess::touched)
      .def("_collide_hashes", detail::PoolAccess::collide_hashes);
}

}  // namespace octavo::python
