// A block turns one list's entries into slots. Padding leaves no gap, and so changes no bit.

#include "backends/cuda/arguments.h"
#include "backends/cuda/kernels/team.h"

namespace octavo::cuda {
namespace {

// Each round of the scan waits for two loads in turn, so there are few rounds.
struct List : TeamBody<ListArguments, 512> {
  // A bad entry counts for more than a whole list of good ones.
  static constexpr std::int64_t kBad = std::int64_t{1} << 31;

  OCTAVO_DEVICE static void run(const Arguments& call) {
    const AttentionStep& step = call.step;
    ptx::wait_for_earlier_kernels();
    ptx::let_next_kernel_start();
    if (!is_usable(step.header, step.seal, call.rows)) return;
    const int heads = call.arrays.lists_per_token();
    for (std::int64_t list = ptx::block_index(); list < std::int64_t{step.header->tokens} * heads;
         list += ptx::block_count()) {
      const auto token = static_cast<std::int32_t>(list / heads);
      if (step.owners[token] < 0) continue;
      const auto head = static_cast<int>(list % heads);
      std::int32_t* const slots = step.lists + (list * step.list_room);
      std::int64_t length = write_own(call, token, head, slots);
      if (length < kBad && step.spec.listing.has_extra())
        length += write_extra(call, token, slots + length);
      if (ptx::thread_index() == 0)
        step.list_lengths[list] = length < kBad ? static_cast<std::int32_t>(length) : 0;
    }
  }

  OCTAVO_DEVICE static std::int64_t write_own(const Arguments& call, std::int32_t token, int head,
                                              std::int32_t* slots) {
    const AttentionStep& step = call.step;
    const Sequence& sequence = step.sequences[step.owners[token]];
    const std::int32_t* const pages = step.pages + (sequence.index * step.columns);
    const auto block_size = static_cast<std::int32_t>(step.spec.block_size);
    const int rank = call.arrays.indices.rank;
    Fault fault{.kind = rank == 3 ? Fault::kHeadIndex : Fault::kIndex,
                .index = token,
                .column = head * kMaxTopk};
    if (rank == 0) fault.kind = Fault::kWindowPage;
    return write(call,
                 ListPart::own(step.spec.listing, call.arrays, step, sequence,
                               token - sequence.first_token, head),
                 fault, slots, [&](std::int32_t key) {
                   const std::int32_t page = pages[key / block_size];
                   return page < 0 ? -1 : (page * block_size) + (key % block_size);
                 });
  }

  OCTAVO_DEVICE static std::int64_t write_extra(const Arguments& call, std::int32_t token,
                                                std::int32_t* slots) {
    const AttentionStep& step = call.step;
    const ListArrays& arrays = call.arrays;
    const Sequence& sequence = step.sequences[step.owners[token]];
    const ListPart part =
        ListPart::extra(step.spec.listing, arrays, step, sequence, token - sequence.first_token);
    const auto block_size = static_cast<std::int32_t>(arrays.extra_cache.shape[1]);
    const Fault fault{.kind = part.lists_keys() ? Fault::kExtraIndex : Fault::kCompressedPage,
                      .index = token};
    return write(call, part, fault, slots, [&](std::int32_t key) {
      if (key >= part.bound || sequence.index >= arrays.extra_table.shape[0]) return -1;
      const std::int64_t page = integer_at(arrays.extra_table, sequence.index, key / block_size);
      if (page < 0 || page >= arrays.extra_cache.shape[0]) return -1;
      return call.first_extra_slot + (static_cast<std::int32_t>(page) * block_size) +
             (key % block_size);
    });
  }

  // A thread takes one key that an entry may stand for. `slot_of(key)` is -1 if it has no page.
  // Returns how many keys the part has, or at least kBad.
  template <class SlotOf>
  OCTAVO_DEVICE static std::int64_t write(const Arguments& call, const ListPart& part,
                                          const Fault& fault, std::int32_t* slots,
                                          const SlotOf& slot_of) {
    const std::int32_t per_entry = part.most_keys_per_entry();
    std::int32_t slot = -1;
    return Threads::scan(
        part.width() * per_entry,
        [&](std::int64_t i) -> std::int64_t {
          const std::int32_t column = static_cast<std::int32_t>(i) / per_entry;
          const std::int64_t entry = part.entry(column);
          std::int32_t key = 0;
          slot = -1;
          if (entry < part.bound) {
            const KeyRange keys = part.keys_of(entry);
            key = keys.begin + (static_cast<std::int32_t>(i) % per_entry);
            if (key >= keys.end || part.seen({key, key + 1}) == 0) return 0;
            slot = slot_of(key);
          }
          if (slot >= 0) return 1;
          report(call.step.header, {fault.kind, fault.index, part.entries.rank != 0 ? entry : key,
                                    part.bound, fault.column + column});
          return kBad;
        },
        [&](std::int64_t, std::int64_t before) {
          if (slot >= 0 && before < kBad) slots[before] = slot;
        });
  }
};

}  // namespace

Kernel kernel_for(const ListArguments&) { return kernel_of<List>(); }

}  // namespace octavo::cuda
