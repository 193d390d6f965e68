#include "reference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "numbers.h"

namespace octavo::test {
namespace {

// The purposes after a Part's.
constexpr int kQuery = 3;
constexpr int kList = 4;

}  // namespace

// Random numbers from -2 to 2. A row is a stretch of them, so a step costs no time to draw.
class Reference::Pool {
 public:
  static const Pool& of(DType dtype, KvFormat format) {
    static std::map<std::pair<DType, KvFormat>, Pool> pools;
    if (detail::format_of(format).rotated) format = KvFormat::kPlain;
    if (format != KvFormat::kPlain && format != KvFormat::kNvfp4) format = KvFormat::kFp8E4M3;
    return pools.try_emplace({dtype, format}, dtype, format).first->second;
  }

  Pool(DType dtype, KvFormat format)
      : size_(dtype_size(dtype)), exact_(kRows * kGroup + kMaxMlaDim), in_dtype_(exact_.size()) {
    Random random{};
    for (std::int64_t i = 0; float& value : exact_) {
      value = static_cast<float>(
          round_to(format == KvFormat::kPlain ? dtype : DType::kFloat8E4M3, random.between(-2, 2)));
      if (format == KvFormat::kNvfp4) {
        // Each group has the largest code, and so a scale that is a power of two.
        const float code = i % kGroup == 5 ? 6 : random.pick<float>({6, 4, 3, 2, 1.5, 1, 0.5, 0});
        value = std::copysign(code, value) / static_cast<float>(4 << (i / kGroup % 3));
      }
      put(in_dtype_.data(), dtype, i++, value);
    }
  }

  [[nodiscard]] Numbers draw(Random random) const {
    const std::int64_t first = random.number(0, kRows - 1) * kGroup;
    return {&exact_[first], reinterpret_cast<const std::byte*>(in_dtype_.data()) + (first * size_)};
  }

 private:
  static constexpr std::int64_t kRows = 2048;
  static constexpr std::int64_t kGroup = 16;  // NVFP4's.

  std::int64_t size_;
  std::vector<float> exact_;
  std::vector<float> in_dtype_;
};

Reference::Reference(const Setting& setting)
    : setting_(setting),
      queries_(Pool::of(spec_.dtype, KvFormat::kPlain)),
      rows_(Pool::of(spec_.dtype, spec_.kv_format)) {}

Random Reference::random_for(const Seq& seq, std::int32_t position, int purpose,
                             std::int64_t kv_head, std::int64_t member) const {
  position -= seq.left_padding;
  const Seq* owner = &seq;
  while (position < owner->common && position >= 0) owner = &setting_.seqs[owner->parent];
  return {owner->seed.value_or((owner->kv_len * 7919) + owner->query_len), position,
          (((kv_head * kMaxHeads) + member) * 8) + purpose};
}

// A head keeps its numbers in a group of any size.
Numbers Reference::query(const Seq& seq, std::int32_t position, std::int64_t head) const {
  return queries_.draw(
      random_for(seq, position, kQuery, head / spec_.group(), head % spec_.group()));
}

float Reference::sink(std::int64_t head) const {
  return Random{head / spec_.group(), head % spec_.group()}.between(-3, 5);
}

float Reference::slope(std::int64_t head) const { return std::exp2(-5 - sink(head)); }

Numbers Reference::row(const Seq& seq, Part part, std::int32_t key, std::int64_t kv_head) const {
  if (part == kExtra) key = (key + 1) * static_cast<std::int32_t>(setting_.extra_span()) - 1;
  return rows_.draw(random_for(seq, key, setting_.latent && part == kValue ? kKey : part, kv_head));
}

Reference::Keys Reference::entries(const Seq& seq, Part part, std::int32_t position,
                                   std::int64_t kv_head) const {
  Random random = random_for(seq, position, kList + part, setting_.lists_by_head ? kv_head : 0);
  const std::int64_t most = (part == kExtra ? setting_.extra_topk : spec_.topk).value_or(0);
  const std::int64_t block = spec_.index_block_size.value_or(1);
  const std::int64_t first = seq.left_padding / block;
  const std::int64_t choices =
      part == kExtra ? (position + 1) / setting_.extra_span() : (position / block) + 1 - first;
  if (choices == 0) return {};
  Keys list(random.one_in(2) ? most : random.number(0, most));
  const bool has_runs = random.one_in(2);
  for (std::int64_t at = 0; std::int32_t& entry : list) {
    at = has_runs && !random.one_in(20) ? (at + 1) % choices : random.number(0, choices - 1);
    entry = static_cast<std::int32_t>(first + at);
  }
  return list;
}

Reference::Keys Reference::seen(const Seq& seq, Part part, std::int32_t position,
                                std::int64_t kv_head) const {
  Keys keys;
  const auto add = [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t count = std::max<std::int64_t>(end - begin, 0);
    keys.resize(keys.size() + count);
    std::iota(keys.end() - count, keys.end(), begin);
  };
  if (part == kExtra) {
    if (setting_.extra_topk) return entries(seq, part, position, kv_head);
    if (setting_.compress_ratio) add(0, (position + 1) / *setting_.compress_ratio);
    return keys;
  }
  const Variant& variant = spec_.variant;
  std::int64_t begin = position - variant.window.left.value_or(kMaxKvLen);
  if (variant.chunk) begin = (position / *variant.chunk - variant.chunk_lookback) * *variant.chunk;
  begin = std::max<std::int64_t>(begin, seq.left_padding);
  const std::int64_t ahead = seq.causal ? 0 : variant.window.right.value_or(kMaxKvLen);
  const std::int64_t end = std::min<std::int64_t>(position + ahead + 1, seq.end());
  if (!spec_.topk) {
    add(begin, end);
  } else if (const auto& block = spec_.index_block_size) {
    for (const std::int32_t entry : entries(seq, kKey, position, kv_head))
      add(std::max(entry * *block, begin), std::min((entry + 1) * *block, end));
  } else {
    return entries(seq, kKey, position, kv_head);
  }
  return keys;
}

template <class Real>
Reference::Row Reference::attend(const Seq& seq, std::int32_t position, std::int64_t head,
                                 const Stored& stored, DType rounding) const {
  const auto rounded = [&](Real x) {
    return std::is_same_v<Real, double> ? x : static_cast<Real>(round_to(rounding, x));
  };
  const std::int64_t kv_head = head / spec_.group(), v_dim = spec_.v_dim();
  Keys keys = seen(seq, kKey, position, kv_head);
  const std::size_t own = keys.size();
  for (const std::int32_t key : seen(seq, kExtra, position, kv_head)) keys.push_back(key);

  const float* q = query(seq, position, head).exact;
  const Real decline = setting_.alibi ? slope(head) : 0;
  std::vector<Real> scores;
  for (std::size_t j = 0; j < keys.size(); ++j) {
    const float* k = stored(j < own ? kKey : kExtra, keys[j], kv_head);
    Real score = 0;
    for (std::int64_t c = 0; c < spec_.head_dim; ++c) score += Real{q[c]} * k[c];
    score /= std::sqrt(static_cast<Real>(spec_.head_dim));
    if (const auto cap = spec_.variant.softcap) score = *cap * std::tanh(score / *cap);
    scores.push_back(score - (decline * static_cast<Real>(std::abs(position - keys[j]))));
  }
  if (setting_.sinks) scores.push_back(sink(head));
  Row row{std::vector<double>(v_dim), -INFINITY, std::vector<double>(v_dim)};
  if (scores.empty()) return row;

  const Real top = *std::ranges::max_element(scores);
  Real sum = 0;
  for (Real& score : scores) sum += score = std::exp(score - top);
  std::vector<Real> out(v_dim);
  for (std::size_t j = 0; j < keys.size(); ++j) {
    const Real weight = rounded(scores[j] / sum);
    const float* v = stored(j < own ? kValue : kExtra, keys[j], kv_head);
    for (std::int64_t c = 0; c < v_dim; ++c) {
      out[c] += weight * v[c];
      row.magnitude[c] += weight * std::abs(v[c]);
    }
  }
  std::ranges::transform(out, row.out.begin(), rounded);
  row.lse = top + std::log(sum);
  return row;
}

template Reference::Row Reference::attend<float>(const Seq&, std::int32_t, std::int64_t,
                                                 const Stored&, DType) const;
template Reference::Row Reference::attend<double>(const Seq&, std::int32_t, std::int64_t,
                                                  const Stored&, DType) const;

}  // namespace octavo::test
