#include "scenario.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "base/access.h"
#include "base/arithmetic.h"
#include "formats/nvfp4.h"
#include "numbers.h"

namespace octavo::test {
namespace {

constexpr std::int32_t kWildPage = 2'147'480'000;

constexpr std::int64_t kListStep = 3;

MlaSpec mla_spec(const Setting& setting, const Limits& limits) {
  const AttentionSpec& spec = setting.spec;
  MlaSpec mla{.heads = spec.q_heads,
              .head_dim = spec.head_dim,
              .v_dim = spec.v_dim(),
              .block_size = spec.block_size,
              .dtype = spec.dtype,
              .kv_format = spec.kv_format};
  if (setting.sparse) mla.topk = limits.max_kv_len;
  return mla;
}

std::int64_t scratch_bytes(const Setting& setting, const Limits& limits) {
  return static_cast<std::int64_t>(setting.latent
                                       ? MlaPlan(mla_spec(setting, limits), limits).scratch_bytes()
                                       : Plan(setting.spec, limits).scratch_bytes());
}

Limits limits_for(const Setting& setting) {
  Limits limits{.num_blocks = setting.padding,
                .max_tokens = setting.padding,
                .max_seqs = std::ssize(setting.seqs),
                .max_threads = setting.threads};
  for (const Seq& seq : setting.seqs) {
    if (seq.query_len == 0) continue;
    limits.num_blocks += ceil_div<std::int64_t>(seq.kv_len, setting.spec.block_size);
    limits.max_tokens += seq.query_len;
    limits.max_kv_len = std::max<std::int64_t>(limits.max_kv_len, seq.kv_len);
  }
  return limits;
}

std::vector<float> random_values(std::int64_t count, DType dtype, std::minstd_rand& random) {
  std::uniform_real_distribution<float> uniform(-2, 2);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(round_to(dtype, uniform(random)));
  return values;
}

// Values that the cache holds exactly, unless it rotates them.
std::vector<float> random_rows(std::int64_t count, const AttentionSpec& spec,
                               std::minstd_rand& random) {
  if (spec.kv_format == KvFormat::kPlain) return random_values(count, spec.dtype, random);
  std::vector<float> values = random_values(count, DType::kFloat8E4M3, random);
  constexpr float kCodes[] = {6, -6, 4, -4, 3, -3, 2, -2, 1.5, -1.5, 1, -1, 0.5, -0.5, 0};
  for (std::int64_t i = 0; spec.kv_format == KvFormat::kNvfp4 && i < count; ++i) {
    const float code = kCodes[random() % (i % formats::Nvfp4::kGroup == 5 ? 2 : std::size(kCodes))];
    values[i] = code / static_cast<float>(4 << (i / formats::Nvfp4::kGroup % 3));
  }
  return values;
}

// As docs/formats.md defines a row of "int8" or "k8v4".
void decode_integers(const std::byte* row, int bits, std::span<float> to) {
  const std::size_t block = std::gcd(to.size(), 128);
  float scale = 0;
  std::memcpy(&scale, row + (to.size() * bits / 8), sizeof scale);
  for (std::size_t i = 0; i < to.size(); ++i) {
    int sum = 0;
    for (std::size_t j = i / block * block; j < (i / block + 1) * block; ++j) {
      const int field = (static_cast<int>(row[j * bits / 8]) >> (j * bits % 8)) % (1 << bits);
      const int code = field - (field >> (bits - 1) << bits);
      sum += (std::popcount(i & j & (block - 1)) + std::popcount(i & (i >> 1))) % 2 ? -code : code;
    }
    to[i] = static_cast<float>(sum) * scale;
  }
}

// Copies one token's heads from `from` to `to[i, j]`, or to `to[i]` for an array of rank 3.
void put_token(const MutableView& to, std::int64_t i, std::int64_t j,
               const std::vector<float>& from, std::int64_t token) {
  const std::int64_t heads = to.shape[to.rank - 2];
  const std::int64_t dim = to.shape[to.rank - 1];
  for (std::int64_t head = 0; head < heads; ++head) {
    void* row = to.rank == 3 ? address(to, i, head) : address(to, i, j, head);
    for (std::int64_t c = 0; c < dim; ++c)
      put(row, to.dtype, c, from[(((token * heads) + head) * dim) + c]);
  }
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

Scenario::Scenario(const Setting& setting)
    : setting_(setting),
      limits_(limits_for(setting)),
      layer_(setting.latent ? AttentionLayer(mla_spec(setting, limits_)) : AttentionLayer(spec_)),
      columns_(ceil_div(limits_.max_kv_len, spec_.block_size) + setting.padding),
      appends_(std::ranges::all_of(
          setting.seqs, [](const Seq& s) { return s.query_len == 0 || s.kv_len >= s.query_len; })),
      table_(setting.seqs.size() * columns_, kWildPage),
      scratch_(DType::kUInt8, {scratch_bytes(setting, limits_)}),
      q_(spec_.dtype, {limits_.max_tokens, spec_.q_heads, spec_.head_dim}),
      k_(spec_.dtype, {limits_.max_tokens, spec_.kv_heads, spec_.head_dim}),
      v_(spec_.dtype, {limits_.max_tokens, spec_.kv_heads, spec_.v_dim()}),
      k_cache_(spec_.cache_dtype(),
               {limits_.num_blocks, spec_.block_size, spec_.kv_heads, layer_.k_size()}),
      v_cache_(spec_.cache_dtype(),
               {limits_.num_blocks, spec_.block_size, spec_.kv_heads, layer_.v_size()}),
      out_(setting.float_out ? DType::kFloat32 : spec_.dtype,
           {limits_.max_tokens, spec_.q_heads, spec_.v_dim()}),
      lse_(DType::kFloat32, {limits_.max_tokens, spec_.q_heads}) {
  if (setting.head_major) {
    for (MutableView* cache : {&k_cache_.view, &v_cache_.view}) {
      cache->strides[1] = cache->shape[3];
      cache->strides[2] = cache->shape[3] * spec_.block_size;
    }
  }
  std::vector<std::int32_t> pages(limits_.num_blocks);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), std::minstd_rand(setting.page_seed + 1));
  std::int64_t token = 0;
  for (std::size_t i = 0; const Seq& seq : setting.seqs) {
    query_lens_.push_back(seq.query_len);
    kv_lens_.push_back(seq.kv_len);
    causal_.push_back(seq.causal ? 1 : 0);
    fill(i++, token, pages);
    token += seq.query_len;
  }
}

void Scenario::fill(std::size_t seq, std::int64_t first_token,
                    std::vector<std::int32_t>& free_pages) {
  const auto [query_len, stated_kv_len, causal, seed] = setting_.seqs[seq];
  const std::int64_t kv_len = query_len == 0 ? 0 : stated_kv_len;
  std::minstd_rand random(seed + (kv_len * 7919) + query_len + 1);
  Data& data = data_.emplace_back(
      Data{first_token, random_rows(kv_len * spec_.kv_heads * spec_.head_dim, spec_, random),
           random_rows(kv_len * spec_.kv_heads * spec_.v_dim(), spec_, random),
           random_values(query_len * spec_.q_heads * spec_.head_dim, spec_.dtype, random)});
  for (std::int64_t p = 0; setting_.latent && p < kv_len; ++p)
    std::copy_n(&data.k[p * spec_.head_dim], spec_.v_dim(), &data.v[p * spec_.v_dim()]);
  for (std::int64_t i = 0; i < query_len; ++i) {
    put_token(q_.view, first_token + i, 0, data.q, i);
    for (std::int64_t entry = 0; entry < layer_.listing.topk; ++entry)
      lists_.push_back(static_cast<std::int32_t>(kv_len - query_len + i - (entry * kListStep)));
  }

  for (std::int64_t p = 0; p < kv_len; ++p) {
    std::int32_t& page = table_[(seq * columns_) + (p / spec_.block_size)];
    if (page == kWildPage) {
      page = free_pages.back();
      free_pages.pop_back();
    }
    const std::int64_t query = p - (kv_len - query_len);
    if (appends_ && query >= 0) {
      put_token(k_.view, first_token + query, 0, data.k, p);
      put_token(v_.view, first_token + query, 0, data.v, p);
    } else {
      put_key(data, p, (page * spec_.block_size) + (p % spec_.block_size));
    }
  }
}

void Scenario::put_key(Data& data, std::int64_t position, std::int64_t slot) const {
  if (!format_of(spec_.kv_format).packed()) {
    put_token(k_cache_.view, slot / spec_.block_size, slot % spec_.block_size, data.k, position);
    put_token(v_cache_.view, slot / spec_.block_size, slot % spec_.block_size, data.v, position);
    return;
  }
  const auto row = [&](std::vector<float>& rows, std::int64_t dim) {
    return MutableView(&rows[position * spec_.kv_heads * dim], DType::kFloat32,
                       {1, spec_.kv_heads, dim});
  };
  const View slots(&slot, DType::kInt64, {1});
  if (setting_.latent) {
    append_mla(only_head(row(data.k, spec_.head_dim)), only_head(k_cache_.view), slots,
               spec_.v_dim());
  } else {
    append_kv(row(data.k, spec_.head_dim), row(data.v, spec_.v_dim()), k_cache_.view, v_cache_.view,
              slots, {}, spec_.kv_format);
  }
}

void Scenario::read_integers_back() {
  for (std::size_t seq = 0; Data& data : data_) {
    for (const bool is_key : {true, false}) {
      const std::int64_t dim = is_key ? spec_.head_dim : spec_.v_dim();
      std::vector<float>& rows = is_key ? data.k : data.v;
      for (std::int64_t row = 0; row < std::ssize(rows) / dim; ++row) {
        const std::int64_t p = row / spec_.kv_heads;
        decode_integers(address((is_key ? k_cache_ : v_cache_).view,
                                table_[(seq * columns_) + (p / spec_.block_size)],
                                p % spec_.block_size, row % spec_.kv_heads),
                        !is_key && spec_.kv_format == KvFormat::kK8V4 ? 4 : 8,
                        std::span(&rows[row * dim], dim));
      }
    }
    ++seq;
  }
}

Batch Scenario::batch() const {
  const std::int64_t seqs = std::ssize(query_lens_);
  return {.query_lens = {query_lens_.data(), DType::kInt32, {seqs}},
          .kv_lens = {kv_lens_.data(), DType::kInt32, {seqs}},
          .block_table = {table_.data(), DType::kInt32, {seqs, columns_}},
          .causal = View(causal_.data(), DType::kInt32, {seqs})};
}

MlaBinding Scenario::run_latent() {
  set_num_threads(setting_.threads);
  const MlaBinding binding =
      MlaPlan(mla_spec(setting_, limits_), limits_).bind(scratch_.bytes(), batch());
  if (appends_) binding.append(only_head(k_.view), only_head(k_cache_.view));
  MlaOptions options{.scale = 1 / std::sqrt(static_cast<float>(spec_.head_dim)), .lse = lse_.view};
  if (setting_.sparse)
    options.indices = View(lists_.data(), DType::kInt32,
                           {std::ssize(lists_) / layer_.listing.topk, layer_.listing.topk});
  binding.run(q_.view, only_head(k_cache_.view), out_.view, options);
  return binding;
}

Binding Scenario::run() {
  set_num_threads(setting_.threads);
  const Binding binding = Plan(spec_, limits_).bind(scratch_.bytes(), batch());
  if (appends_) binding.append(k_.view, v_.view, k_cache_.view, v_cache_.view);
  RunOptions options{.lse = lse_.view};
  if (!setting_.alibi_slopes.empty())
    options.alibi_slopes = View(setting_.alibi_slopes.data(), DType::kFloat32, {spec_.q_heads});
  binding.run(q_.view, k_cache_.view, v_cache_.view, out_.view, options);
  return binding;
}

// In double, this is the reference. In float, it rounds its weights and result to `rounding`.
template <class Real>
Scenario::Row Scenario::plain_row(std::size_t seq, std::int64_t query, std::int64_t head,
                                  DType rounding) const {
  const auto stored = [&](Real x) {
    return std::is_same_v<Real, double> ? x : static_cast<Real>(round_to(rounding, x));
  };
  const Seq& s = setting_.seqs[seq];
  const Data& data = data_[seq];
  const std::int64_t position = s.kv_len - s.query_len + query;
  const std::int64_t seen = s.causal ? position + 1 : s.kv_len;
  const std::int64_t kv_head = head / spec_.group();
  if (seen <= 0) return {.out = std::vector<double>(spec_.v_dim()), .lse = -INFINITY};

  std::vector<Real> scores(seen);
  const float* q = &data.q[((query * spec_.q_heads) + head) * spec_.head_dim];
  for (std::int64_t j = 0; j < seen; ++j) {
    const float* k = &data.k[((j * spec_.kv_heads) + kv_head) * spec_.head_dim];
    Real dot = 0;
    for (std::int64_t c = 0; c < spec_.head_dim; ++c) dot += Real{q[c]} * k[c];
    scores[j] = dot / std::sqrt(static_cast<Real>(spec_.head_dim));
    if (const auto cap = spec_.variant.softcap) scores[j] = *cap * std::tanh(scores[j] / *cap);
    if (!setting_.alibi_slopes.empty())
      scores[j] -= setting_.alibi_slopes[head] * static_cast<Real>(std::abs(position - j));
    if (position - j > spec_.variant.window.left.value_or(kMaxKvLen)) scores[j] = -INFINITY;
    if (setting_.sparse && (position - j) % kListStep != 0) scores[j] = -INFINITY;
  }
  const Real top = *std::ranges::max_element(scores);
  Real sum = 0;
  for (Real& score : scores) sum += score = std::exp(score - top);
  std::vector<Real> out(spec_.v_dim());
  for (std::int64_t j = 0; j < seen; ++j) {
    const Real weight = stored(scores[j] / sum);
    const float* v = &data.v[((j * spec_.kv_heads) + kv_head) * spec_.v_dim()];
    for (std::int64_t c = 0; c < spec_.v_dim(); ++c) out[c] += weight * v[c];
  }
  std::ranges::transform(out, out.begin(), stored);
  return {.out = {out.begin(), out.end()}, .lse = top + std::log(sum)};
}

testing::AssertionResult Scenario::is_right() {
  setting_.latent ? void(run_latent()) : void(run());
  const bool is_integer = layer_.format().rotated;
  if (is_integer) read_integers_back();
  const DType dtype = out_.view.dtype;
  Worst ours, plain, our_lse, plain_lse;
  std::int64_t token = 0;
  for (std::size_t seq = 0; seq < data_.size(); ++seq) {
    for (std::int64_t query = 0; query < query_lens_[seq]; ++query, ++token) {
      for (std::int64_t head = 0; head < spec_.q_heads; ++head) {
        const Row exact = plain_row<double>(seq, query, head, dtype);
        const Row rough = plain_row<float>(seq, query, head, dtype);
        for (std::int64_t c = 0; c < spec_.v_dim(); ++c) {
          ours.add(get(address(out_.view, token, head), dtype, c), exact.out[c]);
          plain.add(rough.out[c], exact.out[c]);
        }
        our_lse.add(float_at(lse_.view, token, head), exact.lse);
        plain_lse.add(rough.lse, exact.lse);
      }
    }
  }
  for (; token < limits_.max_tokens; ++token) {
    const std::byte* row = address(out_.view, token);
    const std::int64_t size = stride_bytes(out_.view, 0);
    const float* lse = &float_at(lse_.view, token);
    if (std::count(row, row + size, std::byte{0}) != size ||
        std::count(lse, lse + spec_.q_heads, -INFINITY) != spec_.q_heads) {
      return testing::AssertionFailure() << "padding row " << token << " is not 0 and -inf";
    }
  }
  // One float32 step at the size of the results, for when plain attention is exact by luck.
  constexpr double kOutStep = 0x1p-22;
  constexpr double kLseStep = 0x1p-20;
  // Over an integer cache, queries and weights may be rounded to 16-bit integers.
  const double rounding = is_integer ? 0x1p-12 : 0;
  if (ours.error <= (2 * plain.error) + kOutStep + rounding &&
      our_lse.error <= (2 * plain_lse.error) + kLseStep + rounding) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "out is off by " << ours.error << " (plain: " << plain.error << "), lse by "
         << our_lse.error << " (" << plain_lse.error << ")";
}

std::vector<std::byte> Scenario::bits(std::size_t seq) const {
  const std::int64_t first = data_[seq].first_token, count = query_lens_[seq];
  return bytes_of({rows_of(out_.view, first, count), rows_of(lse_.view, first, count)});
}

double Scenario::output(std::int64_t token, std::int64_t head) const {
  return get(address(out_.view, token, head), out_.view.dtype);
}

void Scenario::spoil_value(std::int64_t token) { poison(rows_of(v_.view, token)); }

}  // namespace octavo::test
