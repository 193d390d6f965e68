#include "scenario.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/access.h"
#include "numbers.h"

namespace octavo::test {
namespace {

// Each list has room for padding.
std::optional<std::int64_t> padded(const Setting& setting, std::optional<std::int64_t> topk) {
  return topk ? std::optional(*topk + setting.padding) : std::nullopt;
}

AttentionSpec attention_spec(const Setting& setting) {
  AttentionSpec spec = setting.spec;
  spec.topk = padded(setting, spec.topk);
  return spec;
}

MlaSpec mla_spec(const Setting& setting) {
  const AttentionSpec& spec = setting.spec;
  const auto& left = spec.variant.window.left;
  return {.heads = spec.q_heads,
          .head_dim = spec.head_dim,
          .v_dim = spec.v_dim(),
          .block_size = spec.block_size,
          .dtype = spec.dtype,
          .kv_format = spec.kv_format,
          .topk = padded(setting, spec.topk),
          .window = left ? std::optional(*left + 1) : std::nullopt,
          .compress_ratio = setting.compress_ratio,
          .extra_topk = padded(setting, setting.extra_topk)};
}

AttentionLayer layer_of(const Setting& setting) {
  if (setting.latent) return mla_spec(setting);
  return attention_spec(setting);
}

Limits limits_for(const Setting& setting, const PagedCache& cache) {
  Limits limits{.num_blocks = cache.keys().shape[0],
                .max_tokens = setting.padding,
                .max_seqs = std::ssize(setting.seqs),
                .max_threads = setting.threads};
  for (const Seq& seq : setting.seqs) {
    limits.max_tokens += seq.query_len;
    if (seq.query_len > 0) limits.max_kv_len = std::max<std::int64_t>(limits.max_kv_len, seq.end());
  }
  return limits;
}

std::variant<Plan, MlaPlan> plan_for(const Setting& setting, const Limits& limits) {
  if (setting.latent) return MlaPlan(mla_spec(setting), limits);
  return Plan(attention_spec(setting), limits);
}

std::int64_t scratch_bytes(const std::variant<Plan, MlaPlan>& plan) {
  return static_cast<std::int64_t>(std::visit([](auto& own) { return own.scratch_bytes(); }, plan));
}

View view_of(const std::vector<std::int32_t>& values) {
  return {values.data(), DType::kInt32, {std::ssize(values)}};
}

std::optional<View> view_if(bool is_wanted, const std::vector<float>& values) {
  if (!is_wanted) return std::nullopt;
  return View(values.data(), DType::kFloat32, {std::ssize(values)});
}

// The largest of some errors, or NaN if any is.
struct Worst {
  double error = 0;
  void add(double got, double want) {
    const double difference = got == want ? 0 : std::abs(got - want);
    if (!std::isnan(error) && !(difference <= error)) error = difference;
  }
};

}  // namespace

Scenario::Scenario(Setting setting)
    : setting_(std::move(setting)),
      layer_(layer_of(setting_)),
      limits_(limits_for(setting_, cache_)),
      plan_(plan_for(setting_, limits_)),
      appends_(std::ranges::all_of(
          setting_.seqs, [](const Seq& s) { return s.query_len == 0 || s.kv_len >= s.query_len; })),
      scratch_(DType::kUInt8, {scratch_bytes(plan_)}, setting_.junk),
      q_(layer_.dtype, {limits_.max_tokens, layer_.q_heads, layer_.head_dim}, setting_.junk),
      k_(layer_.dtype, {limits_.max_tokens, layer_.kv_heads, layer_.head_dim}, setting_.junk),
      v_(layer_.dtype, {limits_.max_tokens, layer_.kv_heads, layer_.v_dim()}, setting_.junk),
      out_(setting_.float_out ? DType::kFloat32 : layer_.dtype,
           {limits_.max_tokens, layer_.q_heads, layer_.v_dim()}),
      lse_(DType::kFloat32, {limits_.max_tokens, layer_.q_heads}) {
  if (setting_.has_extra()) extra_.emplace(setting_, layer_, Reference::kExtra);
  for (std::int64_t head = 0; head < layer_.q_heads; ++head) {
    sinks_.push_back(reference_.sink(head));
    slopes_.push_back(reference_.slope(head));
  }
  for (std::int64_t index = 0; index < limits_.max_seqs; ++index) {
    fill_step(index);
    if (setting_.seqs[index].query_len == 0) continue;
    fill_cache(index, Reference::kKey, cache_);
    if (extra_) fill_cache(index, Reference::kExtra, *extra_);
  }
  const auto add_padding_rows = [&](std::vector<std::int32_t>& lists, std::int64_t width) {
    lists.resize(lists.size() + (setting_.padding * width), setting_.wild_page);
  };
  add_padding_rows(lists_, layer_.listing.topk * (setting_.lists_by_head ? layer_.kv_heads : 1));
  add_padding_rows(extra_lists_, layer_.listing.extra_topk);
}

void Scenario::put_rows(const Seq& seq, Part part, std::int32_t key, const MutableView& rows,
                        std::int64_t token) const {
  for (std::int64_t head = 0; head < layer_.kv_heads; ++head) {
    std::memcpy(address(rows, token, head), reference_.row(seq, part, key, head).in_dtype,
                stride_bytes(rows, 1));
  }
}

void Scenario::fill_step(std::int64_t index) {
  const Seq& seq = setting_.seqs[index];
  query_lens_.push_back(seq.query_len);
  kv_lens_.push_back(seq.end());
  kv_starts_.push_back(seq.left_padding);
  causal_.push_back(seq.causal ? 1 : 0);
  first_tokens_.push_back(first_tokens_.back() + seq.query_len);
  for (std::int64_t query = 0; query < seq.query_len; ++query) {
    const std::int64_t token = first_tokens_[index] + query;
    const std::int32_t position = seq.position(query);
    for (std::int64_t head = 0; head < layer_.q_heads; ++head) {
      std::memcpy(address(q_.view, token, head), reference_.query(seq, position, head).in_dtype,
                  stride_bytes(q_.view, 1));
    }
    if (!appends_) continue;
    cache_.claim(index, position);
    put_rows(seq, Reference::kKey, position, k_.view, token);
    put_rows(seq, Reference::kValue, position, v_.view, token);
    if (query < seq.nan_from) continue;
    for (const Guarded* array : {&q_, &k_, &v_}) poison(rows_of(array->view, token));
  }
  if (layer_.listing.topk > 0) add_lists(seq, Reference::kKey, lists_);
  if (layer_.listing.extra_topk > 0) add_lists(seq, Reference::kExtra, extra_lists_);
}

void Scenario::add_lists(const Seq& seq, Part part, std::vector<std::int32_t>& lists) const {
  const Listing& listing = layer_.listing;
  const std::int64_t width = part == Reference::kExtra ? listing.extra_topk : listing.topk;
  Random random{setting_.page_seed, std::ssize(lists)};
  for (std::int64_t query = 0; query < seq.query_len; ++query) {
    for (std::int64_t head = 0; head < (setting_.lists_by_head ? layer_.kv_heads : 1); ++head) {
      const Reference::Keys entries = reference_.entries(seq, part, seq.position(query), head);
      auto next = entries.begin();
      for (std::int64_t room = width; room > 0; --room) {
        const bool is_gap = random.number(1, room) > entries.end() - next;
        lists.push_back(is_gap ? -random.magnitude(30) : *next++);
      }
    }
  }
}

void Scenario::fill_cache(std::int64_t index, Part part, PagedCache& cache) {
  const Seq& seq = setting_.seqs[index];
  std::vector<std::uint8_t> is_seen(seq.end());
  for (std::int64_t query = 0; query < seq.query_len; ++query) {
    for (std::int64_t head = 0; head < (setting_.lists_by_head ? layer_.kv_heads : 1); ++head) {
      for (const std::int32_t key : reference_.seen(seq, part, seq.position(query), head))
        is_seen[key] = 1;
    }
  }
  // A few rows at a time, which stay in the processor's cache.
  constexpr std::int64_t kRows = 64;
  const Guarded keys(layer_.dtype, {kRows, layer_.kv_heads, layer_.head_dim});
  const Guarded values(layer_.dtype, {kRows, layer_.kv_heads, layer_.v_dim()});
  for (std::int32_t key = 0; key < seq.end();) {
    Integers slots;
    for (; key < seq.end() && std::ssize(slots) < kRows; ++key) {
      const std::int64_t slot = is_seen[key] != 0 ? cache.claim(index, key) : -1;
      if (slot < 0) continue;
      put_rows(seq, part, key, keys.view, std::ssize(slots));
      if (!layer_.latent) put_rows(seq, Reference::kValue, key, values.view, std::ssize(slots));
      slots.push_back(slot);
    }
    cache.store(rows_of(keys.view, 0, std::ssize(slots)),
                rows_of(values.view, 0, std::ssize(slots)), slots);
  }
}

void Scenario::run() {
  set_num_threads(setting_.threads);
  const Batch batch{.query_lens = view_of(query_lens_),
                    .kv_lens = view_of(kv_lens_),
                    .block_table = cache_.table(),
                    .causal = view_of(causal_),
                    .kv_starts = view_of(kv_starts_)};
  const auto indices = [&](const auto& lists, std::int64_t width) -> std::optional<View> {
    if (width == 0) return std::nullopt;
    if (!setting_.lists_by_head)
      return View(lists.data(), DType::kInt32, {limits_.max_tokens, width});
    return View(lists.data(), DType::kInt32, {limits_.max_tokens, layer_.kv_heads, width});
  };
  if (const Plan* plan = std::get_if<Plan>(&plan_)) {
    const Binding binding = plan->bind(scratch_.bytes(), batch);
    if (appends_) binding.append(k_.view, v_.view, cache_.keys(), cache_.values(), cache_.scales());
    binding.run(q_.view, cache_.keys(), cache_.values(), out_.view,
                {.lse = lse_.view,
                 .sinks = view_if(setting_.sinks, sinks_),
                 .alibi_slopes = view_if(setting_.alibi, slopes_),
                 .kv_scales = cache_.scales(),
                 .indices = indices(lists_, layer_.listing.topk)});
    binding_ = binding;
    return;
  }
  const MlaBinding binding = std::get<MlaPlan>(plan_).bind(scratch_.bytes(), batch);
  if (appends_) binding.append(only_head(k_.view), only_head(cache_.keys()));
  MlaOptions options{.scale = 1 / std::sqrt(static_cast<float>(layer_.head_dim)),
                     .lse = lse_.view,
                     .indices = indices(lists_, layer_.listing.topk),
                     .sinks = view_if(setting_.sinks, sinks_)};
  if (extra_) {
    options.extra = {only_head(extra_->keys()), extra_->table(),
                     indices(extra_lists_, layer_.listing.extra_topk)};
  }
  binding.run(q_.view, only_head(cache_.keys()), out_.view, options);
  binding_ = binding;
}

Description Scenario::describe() const {
  if (!binding_) return {};
  return std::visit([](const auto& binding) { return binding.describe(); }, *binding_);
}

Reference::Stored Scenario::stored(std::int64_t seq) const {
  return [this, seq, decoded = std::vector<float>()](Part part, std::int32_t key,
                                                     std::int64_t kv_head) mutable {
    const float* const given = reference_.row(setting_.seqs[seq], part, key, kv_head).exact;
    if (!layer_.format().rotated) return given;
    cache_.read_integers(seq, part, key, kv_head, decoded);
    float error = 0, size = 0;
    for (std::size_t c = 0; c < decoded.size(); ++c) {
      error += (decoded[c] - given[c]) * (decoded[c] - given[c]);
      size += given[c] * given[c];
    }
    // Three times what docs/formats.md gives as the error of a row.
    const bool is_narrow = part == Reference::kValue && layer_.kv_format == KvFormat::kK8V4;
    EXPECT_LE(std::sqrt(error / size), is_narrow ? 0.3 : 0.02) << "key " << key << " as stored";
    return std::as_const(decoded).data();
  };
}

testing::AssertionResult Scenario::padding_is_intact() const {
  for (std::int64_t token = first_tokens_.back(); token < limits_.max_tokens; ++token) {
    const std::byte* row = address(out_.view, token);
    const std::int64_t size = stride_bytes(out_.view, 0);
    const float* lse = &float_at(lse_.view, token);
    if (std::count(row, row + size, std::byte{0}) != size ||
        std::count(lse, lse + layer_.q_heads, -INFINITY) != layer_.q_heads) {
      return testing::AssertionFailure() << "padding row " << token << " is not 0 and -inf";
    }
  }
  const testing::AssertionResult result = cache_.has_junk_in_all_other_slots();
  return result && extra_ ? extra_->has_junk_in_all_other_slots() : result;
}

testing::AssertionResult Scenario::is_right() {
  run();
  const DType dtype = out_.view.dtype;
  Worst ours, plain, our_lse, plain_lse;
  for (std::int64_t index = 0, token = 0; const Seq& seq : setting_.seqs) {
    const Reference::Stored rows = stored(index++);
    for (std::int64_t query = 0; query < seq.query_len; ++query, ++token) {
      for (std::int64_t head = 0; head < layer_.q_heads; ++head) {
        const auto exact = reference_.attend<double>(seq, seq.position(query), head, rows, dtype);
        const auto rough = reference_.attend<float>(seq, seq.position(query), head, rows, dtype);
        for (std::int64_t c = 0; c < layer_.v_dim(); ++c) {
          ours.add(get(address(out_.view, token, head), dtype, c), exact.out[c]);
          plain.add(rough.out[c], exact.out[c]);
        }
        our_lse.add(float_at(lse_.view, token, head), exact.lse);
        plain_lse.add(rough.lse, exact.lse);
      }
    }
  }
  // One float32 step at the size of the results, for when plain attention is exact by luck.
  constexpr double kOutStep = 0x1p-22;
  constexpr double kLseStep = 0x1p-20;
  // Over an integer cache, queries and weights may be rounded to 16-bit integers.
  const double rounding = layer_.format().rotated ? 0x1p-12 : 0;
  if (ours.error <= (2 * plain.error) + kOutStep + rounding &&
      our_lse.error <= (2 * plain_lse.error) + kLseStep + rounding) {
    return padding_is_intact();
  }
  return testing::AssertionFailure()
         << "out is off by " << ours.error << " (plain: " << plain.error << "), lse by "
         << our_lse.error << " (" << plain_lse.error << ")";
}

testing::AssertionResult Scenario::is_right_in_sample(Random& random, std::int64_t products) {
  run();
  const DType dtype = out_.view.dtype;
  // Scores are below 16, and a few roundings of each are lost: to float32, or over an integer cache
  // to 16 bits.
  const double sums = layer_.format().rotated ? 0x1p-11 : 0x1p-17;
  // The result is rounded to the output's dtype, and for bfloat16 each weight may be too.
  const double result = dtype == DType::kFloat32 ? 0 : std::exp2(-1 - HalfFormat(dtype).mantissa);
  const double weights = dtype == DType::kBFloat16 ? result : 0;
  constexpr double kLargestValue = 3.5;  // 2, and what 4-bit codes may add.
  const std::int64_t per_row = (layer_.head_dim + layer_.v_dim()) *
                               (layer_.sparse() ? layer_.listing.most_keys(limits_.max_kv_len)
                                                : std::max<std::int64_t>(limits_.max_kv_len, 1));
  std::int64_t rows_left = 0, sample = 1 + (products / per_row);
  for (const Seq& seq : setting_.seqs)
    rows_left += std::min(seq.query_len, seq.nan_from) * layer_.q_heads;

  for (std::int64_t index = 0; index < limits_.max_seqs; ++index) {
    const Seq& seq = setting_.seqs[index];
    const Reference::Stored rows = stored(index);
    for (std::int64_t row = 0; row < std::min(seq.query_len, seq.nan_from) * layer_.q_heads;
         ++row) {
      const std::int64_t query = row / layer_.q_heads, head = row % layer_.q_heads;
      const std::byte* out = address(out_.view, first_tokens_[index] + query, head);
      const double lse = float_at(lse_.view, first_tokens_[index] + query, head);
      const auto failure = [&] {
        return testing::AssertionFailure()
               << "sequence " << index << ", query " << query << ", head " << head << ": ";
      };
      if (random.number(1, rows_left--) > sample) {
        const double any = get(out, dtype, random.number(0, layer_.v_dim() - 1));
        const double last = get(out, dtype, layer_.v_dim() - 1);
        if (std::abs(any) < kLargestValue && std::abs(last) < kLargestValue && lse < INFINITY)
          continue;
        return failure() << "out has " << any << " and " << last << ", and lse is " << lse;
      }
      --sample;
      const auto exact = reference_.attend<double>(seq, seq.position(query), head, rows, dtype);
      // ALiBi can take lse far below any score.
      if (lse != exact.lse &&
          !(std::abs(lse - exact.lse) <= sums + (0x1p-22 * std::abs(lse)) && std::isfinite(lse))) {
        return failure() << "lse is off by " << lse - exact.lse << " from " << exact.lse;
      }
      for (std::int64_t c = 0; c < layer_.v_dim(); ++c) {
        const double error = std::abs(get(out, dtype, c) - exact.out[c]);
        if (!(error <= sums + (result * std::abs(exact.out[c])) + (weights * exact.magnitude[c])))
          return failure() << "channel " << c << " is off by " << error << " from " << exact.out[c];
      }
    }
  }
  return padding_is_intact();
}

std::vector<std::byte> Scenario::bits(std::size_t seq, std::int64_t first, std::int64_t count,
                                      std::int64_t group) const {
  std::vector<std::byte> bytes;
  first += first_tokens_[seq];
  for (std::int64_t token = first; token < first + count; ++token) {
    for (std::int64_t head = 0; head < layer_.q_heads; head += layer_.group()) {
      for (const MutableView& view : {out_.view, lse_.view})
        bytes.insert(bytes.end(), address(view, token, head), address(view, token, head + group));
    }
  }
  return bytes;
}

double Scenario::output(std::int64_t token, std::int64_t head) const {
  return get(address(out_.view, token, head), out_.view.dtype);
}

void Scenario::spoil_value(std::int64_t token) { poison(rows_of(v_.view, token)); }

}  // namespace octavo::test
