// The block pool, through the C API. Beside it lies a cache in which each token and each state is a
// hash of its salt and its prefix, so a block that is wrongly shared or overwritten shows.

#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>

#include "c_api.h"
#include "operations.h"

namespace octavo::fuzz {
namespace {

// A larger pool is made, but not used.
constexpr std::int64_t kMostOfAnySize = 64;
// A salt is some bytes from the start of this, so that one is a prefix of another.
constexpr char kSalt[] = {1, 2};

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "The pool broke a rule: %s\n", rule);
  std::abort();
}

struct Request {
  // One for its salt, and then one after each committed token.
  std::vector<std::uint64_t> hashes;

  [[nodiscard]] std::int64_t length() const { return std::ssize(hashes) - 1; }
  void add(std::int64_t token) { hashes.push_back((hashes.back() * 1'000'003) + token + 1); }
};

class Engine {
 public:
  Engine(Source& source, octavo_pool* pool, const octavo_pool_spec& spec)
      : source_(source),
        pool_(pool),
        spec_(spec),
        page_size_(spec.kernel_block_size != 0 ? spec.kernel_block_size : spec.kv_block_size),
        cache_(info().kernel_blocks * page_size_),
        states_(spec.state_slots) {}

  // Returns whether any token was committed.
  bool run() {
    for (std::int64_t calls = source_.number(1, 60); calls > 0; --calls) {
      const std::int64_t id = source_.number(0, 3);
      try {
        call(id);
      } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): it changed nothing.
      }
      for (const auto& [other, request] : requests_) verify(other, request);
    }
    for (const auto& entry : requests_) check(octavo_pool_free_request(pool_, entry.first));
    require(info().free_blocks == spec_.kv_blocks && info().free_state_slots == spec_.state_slots,
            "all is free once no request is left");
    return has_committed_;
  }

 private:
  [[nodiscard]] octavo_pool_info info() const {
    octavo_pool_info own{};
    own.size = sizeof own;
    check(octavo_pool_get_info(pool_, &own));
    return own;
  }

  [[nodiscard]] std::vector<std::int32_t> pages_of(std::int64_t id) const {
    // A request also has entries for the blocks that it has released.
    std::vector<std::int32_t> row(requests_.at(id).length() + (cache_.size() / page_size_) +
                                  spec_.kv_block_size);
    require(octavo_pool_table(pool_, &id, 1, std::ssize(row), row.data()) == OCTAVO_OK,
            "a live request has a table");
    return row;
  }

  // Mostly zeros, so that prefixes meet.
  Integers draw_tokens(std::int64_t count) {
    Integers tokens(count);
    if (count > 0 && source_.one_in(3)) tokens[source_.number(0, count - 1)] = 1;
    return tokens;
  }

  void call(std::int64_t id) {
    if (!requests_.contains(id) && !source_.one_in(8)) return admit(id);
    const std::int64_t length = requests_.contains(id) ? requests_.at(id).length() : 0;
    switch (source_.number(0, 8)) {
      case 0:
        return fork(id, source_.number(0, 3));
      case 1:
        check(octavo_pool_free_request(pool_, id));
        requests_.erase(id);
        return;
      case 2: {
        std::int64_t kept = 0;
        check(octavo_pool_truncate(pool_, id, source_.twist(source_.number(0, length)), &kept));
        require(kept <= length, "truncate adds no token");
        return requests_.at(id).hashes.resize(kept + 1);
      }
      case 3:
        return check(
            octavo_pool_release_before(pool_, id, source_.twist(source_.number(0, length))));
      default:
        return step(id);
    }
  }

  void admit(std::int64_t id) {
    const Integers tokens = draw_tokens(source_.number(0, 20));
    const std::int64_t salt_bytes = source_.number(0, std::ssize(kSalt));
    const octavo_prompt prompt{sizeof prompt, tokens.data(), std::ssize(tokens),
                               salt_bytes > 0 ? kSalt : nullptr, salt_bytes};
    const std::int64_t limit = source_.size({99, 99, 4});
    std::int64_t foreseen = 0, cached = 0;
    check(octavo_pool_lookup(&pool_, 1, &prompt, limit, &foreseen));
    check(octavo_pool_admit(pool_, id, &prompt, limit, &cached));
    require(cached == foreseen && cached <= limit && cached < std::ssize(tokens),
            "admit gives what lookup said, within the limit and without the last token");
    Request& request = requests_[id] = {{static_cast<std::uint64_t>(salt_bytes + 1) << 40}};
    for (const std::int64_t token : std::span(tokens).first(cached)) request.add(token);
  }

  void fork(std::int64_t parent, std::int64_t child) {
    octavo_fork_copies copies{};
    copies.size = sizeof copies;
    check(octavo_pool_fork(pool_, parent, child, &copies));
    requests_[child] = requests_.at(parent);
    for (std::int64_t i = 0; i < copies.pages * page_size_; ++i)
      cache_.at((copies.to_page * page_size_) + i) = cache_.at((copies.from_page * page_size_) + i);
    if (copies.states > 0) states_.at(copies.to_slot) = states_.at(copies.from_slot);
  }

  // Computes some tokens, and commits all but the drafts that it rejects.
  void step(std::int64_t id) {
    const std::int64_t count = source_.size({1, 1, 3, 8, 13});
    check(octavo_pool_reserve(pool_, id, count));
    if (count == 0) return;
    const std::int64_t drafts = source_.number(0, std::min(spec_.speculate, count - 1));
    const Integers tokens = draw_tokens(count);
    Request request = requests_.at(id);
    const std::int64_t first = request.length();
    for (const std::int64_t token : tokens) request.add(token);

    const std::vector<std::int32_t> pages = pages_of(id);
    for (std::int64_t at = first; at < first + count; ++at)
      cache_.at((pages[at / page_size_] * page_size_) + (at % page_size_)) = request.hashes[at + 1];
    if (spec_.state_slots > 0) {
      std::int32_t start = 0;
      std::uint8_t has_state = 0;
      std::vector<std::int32_t> saves(count);
      require(octavo_pool_state_step(pool_, &id, 1, &count, &drafts, &start, &has_state,
                                     saves.data()) == OCTAVO_OK,
              "a step that was reserved gets its slots");
      require(has_state != 0 ? states_.at(start) == request.hashes[first] : first == 0,
              "a step starts from the state after its own prefix");
      for (std::int64_t i = 0; i < count; ++i) {
        if (saves[i] >= 0) states_.at(saves[i]) = request.hashes[first + i + 1];
      }
    }
    const std::int64_t kept = count - source_.number(0, drafts);
    require(octavo_pool_commit(pool_, id, tokens.data(), kept) == OCTAVO_OK,
            "a step that was reserved can be committed");
    request.hashes.resize(first + kept + 1);
    requests_[id] = request;
    has_committed_ = true;
  }

  void verify(std::int64_t id, const Request& request) const {
    const std::vector<std::int32_t> pages = pages_of(id);
    const std::int64_t pad_block = info().pad_block;
    for (std::int64_t at = 0; at < request.length(); ++at) {
      const std::int64_t page = pages[at / page_size_];
      require(page == pad_block ||
                  cache_.at((page * page_size_) + (at % page_size_)) == request.hashes[at + 1],
              "a request's pages hold its own prefix under its own salt");
    }
  }

  Source& source_;
  octavo_pool* pool_;
  octavo_pool_spec spec_;
  std::int64_t page_size_;
  std::vector<std::uint64_t> cache_, states_;
  std::map<std::int64_t, Request> requests_;
  bool has_committed_ = false;
};

}  // namespace

bool pool(Source& source) {
  const std::int64_t page_size = source.pick({1, 2, 3});
  const octavo_pool_spec spec{sizeof spec,
                              source.size({2, 6, 20}),
                              source.size({page_size, 2 * page_size}),
                              source.size({0, page_size}),
                              source.number(0, 1),
                              source.one_in(4) ? 0 : 1,
                              source.size({0, 0, 1, 5}),
                              source.size({0, 0, 4, 12}),
                              source.size({0, 0, 2})};
  octavo_pool* made = nullptr;
  check(octavo_pool_create(&spec, &made));
  const std::unique_ptr<octavo_pool, void (*)(octavo_pool*)> owner(made, octavo_pool_destroy);
  if (std::max({spec.kv_blocks, spec.kv_block_size, spec.state_slots}) > kMostOfAnySize)
    return false;
  return Engine(source, made, spec).run();
}

}  // namespace octavo::fuzz
