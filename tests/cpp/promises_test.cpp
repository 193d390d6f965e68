// The first two promises, on random steps of attention and MLA: dense and sparse, in every format.

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "property.h"
#include "scenario.h"

namespace octavo::test {
namespace {

// About the most multiply-adds of one sequence. The scheduler cuts a task from about a million on.
constexpr std::int64_t kMostProducts = 12'000'000;

// A window, a chunk or a list: inside one tile of keys, over several, or over several segments.
std::int64_t draw_reach(Random& random) {
  return random.number(1, random.pick({4, 70, 200, 1300}));
}

void draw_attention(Random& random, Setting& setting) {
  AttentionSpec& spec = setting.spec;
  if (random.one_in(2)) {
    spec.kv_format = random.pick<KvFormat>(
        {KvFormat::kFp8E4M3, KvFormat::kNvfp4, KvFormat::kInt8, KvFormat::kK8V4});
    setting.kv_scales = random.one_in(2);
  }
  const auto dim = [&] {
    const std::int64_t step = detail::format_of(spec.kv_format).channel_step;
    if (random.one_in(16)) return step * random.number(1, kMaxHeadDim / step);
    return random.one_in(6) ? random.pick({64, 64, 128, 128, 256}) : step * random.number(1, 5);
  };
  spec.kv_heads = random.pick({1, 1, 1, 2, 2, 3, 5});
  spec.q_heads *= spec.kv_heads;
  spec.head_dim = dim();
  if (random.one_in(3)) spec.v_head_dim = dim();
  if (random.one_in(5)) spec.variant.softcap = random.pick<float>({0.1, 2, 50});
  if (random.one_in(4)) {
    const std::int64_t reach = draw_reach(random);
    if (random.one_in(2)) spec.index_block_size = random.pick({1, 4, 24, 128});
    spec.topk = 1 + (reach / spec.index_block_size.value_or(1));
    setting.lists_by_head = random.one_in(2);
    return;
  }
  setting.alibi = random.one_in(6);
  if (random.one_in(8)) {
    spec.variant.chunk = draw_reach(random);
    spec.variant.chunk_lookback = random.number(0, 1);
  } else if (random.one_in(3)) {
    spec.variant.window.left = draw_reach(random) - 1;
    if (random.one_in(2)) spec.variant.window.right = random.number(0, 20);
  }
}

void draw_mla(Random& random, Setting& setting) {
  AttentionSpec& spec = setting.spec;
  spec.kv_heads = 1;
  spec.head_dim = 2 * random.number(1, random.pick({20, 20, 20, 80, 300}));
  spec.v_head_dim = random.number(1, spec.head_dim);
  if (random.one_in(3)) spec.kv_format = KvFormat::kFp8DsMla;
  if (random.one_in(16)) {
    spec.head_dim = 576;
    spec.v_head_dim = 512;
  } else if (random.one_in(8)) {
    spec.kv_format = random.pick<KvFormat>({KvFormat::kFp8DsV4Mla, KvFormat::kFp8DsV41Mla});
    spec.v_head_dim = spec.head_dim = 512;
  }
  if (random.one_in(2)) return;
  const std::int64_t reach = std::min(draw_reach(random), 1 + (40'000 / spec.head_dim));
  if (random.one_in(2)) {
    spec.topk = reach;
  } else {
    spec.variant.window = Window::of(reach);
    spec.variant.window.right = 0;
  }
  if (random.one_in(2)) return;
  if (random.one_in(2)) setting.extra_topk = random.number(1, reach + 9);
  if (!setting.extra_topk || random.one_in(2)) setting.compress_ratio = random.pick({2, 4, 24});
}

// What a result may depend on, but for the sequences.
Setting draw_layer(Random& random) {
  Setting setting;
  setting.spec = {.q_heads = random.one_in(8) ? random.number(9, 70) : random.magnitude(3),
                  .dtype = random.dtype()};
  setting.float_out = !random.one_in(setting.spec.dtype == DType::kBFloat16 ? 2 : 4);
  setting.sinks = random.one_in(4);
  setting.latent = random.one_in(3);
  setting.latent ? draw_mla(random, setting) : draw_attention(random, setting);
  return setting;
}

// What no result may depend on.
void draw_memory(Random& random, Setting& setting) {
  setting.spec.block_size = random.pick({1, 2, 7, 16, 16, 16, 53, 64, 256});
  setting.head_major = random.one_in(2);
  setting.threads = random.pick({1, 2, 2, 3, 5});
  setting.padding = random.pick({0, 1, 3});
  setting.page_seed = random.number(0, 1 << 30);
  // NaN, a huge number, infinity or a NaN by dtype, and 0.
  setting.junk = static_cast<std::byte>(random.pick({0xff, 0xff, 0x7b, 0x7f, 0}));
  setting.wild_page = random.pick({2'147'480'000, -1, 0});
}

// Whether left padding leaves the edges of chunks, blocks and groups where they were.
bool ignores_left_padding(const Setting& setting) {
  return !setting.spec.variant.chunk && !setting.spec.index_block_size && !setting.has_extra();
}

// Shortens a sequence until it takes about `products` at most.
void trim(const Setting& setting, Seq& seq, std::int64_t products) {
  const AttentionSpec& spec = setting.spec;
  // To write a key to the cache takes about as long as to multiply it with this many rows.
  constexpr std::int64_t kRowsPerWrite = 24;
  const auto is_long = [&] {
    const std::int64_t keys =
        spec.topk ? *spec.topk * spec.index_block_size.value_or(1) : seq.kv_len - seq.common;
    // A sparse token shares no loads with the others.
    const std::int64_t rows = seq.query_len * (spec.group() + (spec.topk ? kRowsPerWrite : 0));
    return ((rows * (keys + seq.common + 16)) + (kRowsPerWrite * keys)) * spec.kv_heads *
               (spec.head_dim + spec.v_dim()) >
           products;
  };
  for (; is_long() && seq.query_len > 1; seq.query_len /= 2) seq.kv_len -= (seq.query_len + 1) / 2;
  while (!spec.topk && is_long() && seq.kv_len > seq.common + 64)
    seq.kv_len -= (seq.kv_len - seq.common) / 3;
}

std::int32_t draw_context(Random& random) {
  if (random.one_in(8)) return (random.number(1, 3) * 512) + random.number(-3, 3);
  return random.number(0, random.pick({0, 20, 70, 200, 1300, 2200, 2200, 4500}));
}

Seq draw_seq(Random& random, const Setting& setting, std::int64_t products) {
  Seq seq{.query_len = random.number(1, random.pick({1, 1, 3, 8, 30, 70, 150}))};
  seq.kv_len = seq.query_len + draw_context(random);
  seq.causal = setting.spec.topk || setting.has_extra() || !random.one_in(5);
  seq.seed = random.number(0, 1 << 30);
  trim(setting, seq, products);
  return seq;
}

// Adds sequences that are padding, strangers, and followers of earlier ones, some of them all NaN.
// Then it moves the first sequence, and returns its new place.
std::size_t add_others(Random& random, Setting& setting) {
  std::vector<Seq>& seqs = setting.seqs;
  for (int others = random.pick({0, 1, 2, 2, 3, 6}); others > 0; --others) {
    Seq seq = draw_seq(random, setting, kMostProducts / 16);
    const std::int32_t parent = random.one_in(2) ? 0 : random.number(0, std::ssize(seqs) - 1);
    if (random.one_in(6)) {
      seq = {.kv_len = random.pick({-7, 0, 77, 1 << 30})};
    } else if (seqs[parent].query_len > 0 && !random.one_in(3)) {
      const std::int32_t context = seqs[parent].kv_len - seqs[parent].query_len;
      seq.parent = parent;
      seq.common = random.one_in(3) ? random.number(0, context) : context;
      seq.kv_len += seq.common;
      seq.left_padding = seqs[parent].left_padding;
      trim(setting, seq, kMostProducts / 4);
    }
    if (random.one_in(3)) seq.nan_from = 0;
    seqs.push_back(seq);
  }
  const std::int32_t place = random.number(0, std::ssize(seqs) - 1);
  std::swap(seqs[0], seqs[place]);
  for (Seq& seq : seqs) seq.parent = seq.parent == 0 ? place : seq.parent == place ? 0 : seq.parent;
  return place;
}

void tally_paths(const Setting& setting, const SequenceDescription& sequence) {
  tally("sparse", setting.spec.topk || setting.has_extra());
  tally("of MLA", setting.latent);
  tally("in a narrow format", setting.spec.kv_format != KvFormat::kPlain);
  tally("of several segments", sequence.segments.size() > 1);
  tally("split", sequence.split);
  tally("on a shared prefix", sequence.shared_keys > 0);
  tally("in tiles of 32 rows or more", sequence.tile_rows >= 32);
}

SequenceDescription described(const Scenario& scenario, std::size_t seq) {
  const Description step = scenario.describe();
  return *std::ranges::find(step.sequences, seq, &SequenceDescription::index);
}

TEST(Property, PaddingCannotTouchLiveData) {
  for_each_seed(100, [](Random& random) {
    Setting setting = draw_layer(random);
    draw_memory(random, setting);
    Seq seq = draw_seq(random, setting, kMostProducts);
    if (!setting.has_extra() && random.one_in(4)) seq.left_padding = random.magnitude(9);
    if (seq.causal && random.one_in(8)) seq.nan_from = random.number(1, seq.query_len);
    setting.seqs = {seq};
    const std::size_t place = add_others(random, setting);
    if (ignores_left_padding(setting) && !setting.spec.topk && random.one_in(16))
      setting.seqs.push_back({random.number(4, 9), random.number(0, 3), random.one_in(2)});

    const Threads threads(random, setting.threads);
    Scenario scenario(setting);
    EXPECT_TRUE(scenario.is_right_in_sample(random, /*products=*/100'000));
    tally_paths(setting, described(scenario, place));
  });
}

// A request is served alone. Some of its tokens are then served again, in a step that differs in
// all else.
TEST(Property, ATokensBitsDependOnlyOnItsContext) {
  for_each_seed(100, [](Random& random) {
    Setting setting = draw_layer(random);
    draw_memory(random, setting);
    const Seq whole = draw_seq(random, setting, kMostProducts);
    setting.seqs = {whole};
    setting.threads = 1;
    Scenario alone(setting);
    alone.run();

    // A query that sees later keys needs them all.
    const std::int32_t end = whole.causal ? random.number(1, whole.query_len) : whole.query_len;
    Seq part = whole;
    part.query_len = std::min(random.pick({1, 1, 2, 5, random.number(1, end), end}), end);
    part.kv_len -= whole.query_len - end;
    const std::int32_t count =
        whole.causal && random.one_in(4) ? random.number(1, part.query_len) : part.query_len;
    part.nan_from = count;
    if (ignores_left_padding(setting) && random.one_in(3)) part.left_padding = random.magnitude(9);
    const std::int64_t group =
        random.one_in(3) ? random.number(1, setting.spec.group()) : setting.spec.group();
    setting.spec.q_heads = group * setting.spec.kv_heads;
    draw_memory(random, setting);
    setting.seqs = {part};
    const std::size_t place = add_others(random, setting);

    const Threads threads(random, setting.threads);
    Scenario again(setting);
    again.run();
    EXPECT_TRUE(again.bits(place, 0, count, group) ==
                alone.bits(0, end - part.query_len, count, group));
    tally_paths(setting, described(again, place));
  });
}

TEST(Executor, TakesThePlaceOfOpenMpWhileItsScopeLivesAndChangesNoBit) {
  const Setting setting{.seqs = {{40, 3000}}, .threads = 5};
  Scenario own(setting), usual({.seqs = setting.seqs});
  InTurn executor(5);
  {
    const ExecutorScope scope(executor);
    EXPECT_EQ(Plan(setting.spec, {}).limits().max_threads, 5);
    own.run();
  }
  EXPECT_EQ(std::exchange(executor.most_workers, 0), 5);
  usual.run();
  EXPECT_EQ(executor.most_workers, 0);
  EXPECT_EQ(own.bits(0, 0, 40, 2), usual.bits(0, 0, 40, 2));
}

}  // namespace
}  // namespace octavo::test
