#include "ramp.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/access.h"
#include "formats/nvfp4.h"
#include "numbers.h"

namespace octavo::test {
namespace {

constexpr std::int64_t kThreads = 3;
constexpr std::int64_t kRows = Ramp::kBlockSize;
constexpr std::int64_t kMostKeys = 64;
// What each KV head adds to the values of the one before.
constexpr double kHeadOffset = kMostKeys;

// A value is two digits, each in half of the channels, so that formats of few bits hold it exactly.
constexpr std::int64_t kDigitChannels = formats::Nvfp4::kGroup;
constexpr std::int64_t kDim = 2 * kDigitChannels;
constexpr double kBase = 16;

KvScales scales_of(KvFormat format) {
  if (format == KvFormat::kPlain) return {};
  // NVFP4 stores a group's largest value as 6 times an FP8 number.
  return {.k = 4.0F, .v = format == KvFormat::kNvfp4 ? 1.0F / 6 : 0.5F};
}

MlaSpec mla_spec(const Path& path, std::int64_t heads) {
  MlaSpec spec{heads, kDim + 2, kDim, Ramp::kBlockSize, path.dtype, path.format};
  if (path.layer == Path::kSparse) spec.topk = path.context + kMostKeys;
  return spec;
}

AttentionLayer spec_of(const Path& path, const RampOptions& options) {
  const std::int64_t group = options.group.value_or(path.wide ? 49 : 1);
  if (path.layer != Path::kAttention) return mla_spec(path, group);
  const std::int64_t kv_heads = path.wide && path.context > 0 ? 1 : 2;
  return AttentionSpec{group * kv_heads, kv_heads,   kDim,        std::nullopt,
                       Ramp::kBlockSize, path.dtype, path.format, options.variant};
}

std::variant<Plan, MlaPlan> plan_of(const Path& path, const AttentionLayer& spec,
                                    const Limits& limits) {
  if (spec.latent) return MlaPlan(mla_spec(path, spec.q_heads), limits);
  return Plan(spec, limits);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Path& path) {
  constexpr const char* kLayers[] = {"attention_", "mla_", "sparse_"};
  constexpr const char* kFormats[] = {"", "_fp8", "_nvfp4", "_fp8_ds_mla"};
  return stream << kLayers[path.layer] << dtype_name(path.dtype)
                << kFormats[static_cast<int>(path.format)] << (path.wide ? "_wide" : "_narrow")
                << (path.context > 0 ? "_split" : "")
                << (path.out == DType::kFloat32 ? "" : "_throughout");
}

std::vector<Path> paths(Path::Layer first, Path::Layer last) {
  using enum DType;
  using enum KvFormat;
  // Enough keys for the scheduler to split, with two KV heads if they are narrow.
  constexpr std::int64_t kNarrow = 4000, kWide = 1024;
  // Segments are the same for every format, and slow under an emulator. So only some have them.
  std::vector<Path> all = {{Path::kAttention, kFloat32, kPlain, false, kNarrow},
                           {Path::kAttention, kFloat16, kFp8E4M3, false, kNarrow},
                           {Path::kAttention, kBFloat16, kPlain, true, kWide},
                           {Path::kMla, kBFloat16, kPlain, false, 2 * kNarrow},
                           {Path::kSparse, kBFloat16, kFp8DsMla, true, kWide}};
  for (const bool wide : {false, true}) {
    for (const DType dtype : {kFloat32, kBFloat16, kFloat16}) {
      for (const Path::Layer layer : {Path::kAttention, Path::kMla, Path::kSparse})
        all.push_back({layer, dtype, kPlain, wide});
    }
    for (const Path::Layer layer : {Path::kAttention, Path::kMla, Path::kSparse})
      all.push_back({layer, kBFloat16, kPlain, wide, 0, kBFloat16});
    all.insert(all.end(), {{Path::kAttention, kBFloat16, kFp8E4M3, wide},
                           {Path::kAttention, kBFloat16, kNvfp4, wide},
                           {Path::kMla, kBFloat16, kFp8DsMla, wide},
                           {Path::kSparse, kBFloat16, kFp8DsMla, wide}});
  }
  std::erase_if(all, [&](const Path& path) { return path.layer < first || path.layer > last; });
  return all;
}

void Ramp::Unmap::operator()(void* memory) const { munmap(memory, bytes); }

Ramp::Ramp(const Path& path, const std::vector<RampRequest>& requests, const RampOptions& options)
    : path_(path),
      options_(options),
      spec_(spec_of(path, options)),
      limits_{.num_blocks = options.first_page + pages_,
              .max_tokens = std::accumulate(requests.begin(), requests.end(), kPaddingRows,
                                            [](auto sum, auto& r) { return sum + r.query_len; }),
              .max_seqs = std::ssize(requests),
              .max_kv_len = columns_ * kBlockSize,
              .max_threads = kThreads},
      plan_(plan_of(path, spec_, limits_)),
      scratch_(DType::kUInt8,
               {std::visit([](auto& p) -> std::int64_t { return p.scratch_bytes(); }, plan_)}),
      q_(path.dtype, {limits_.max_tokens, spec_.q_heads, spec_.head_dim}),
      k_(path.dtype, {std::max(kRows, limits_.max_tokens), spec_.kv_heads, spec_.head_dim}),
      v_(path.dtype, {k_.view.shape[0], spec_.kv_heads, kDim}),
      out_(path.out, {limits_.max_tokens, spec_.q_heads, kDim}),
      lse_(DType::kFloat32, {limits_.max_tokens, spec_.q_heads}) {
  map_caches();
  std::int64_t next_page = kPages - 2;
  for (const RampRequest& request : requests) add(request, next_page);

  std::int64_t token = 0;
  for (const RampRequest& request : requests) {
    for (std::int64_t p = request.kv_len - request.query_len; p < request.kv_len; ++p) {
      put_rows(token++, static_cast<double>(p));
      if (spec_.sparse()) add_list(request.kv_start, p);
    }
  }
  std::fill(address(q_.view, 0), address(q_.view, token), std::byte{0});
  for (; token < k_.view.shape[0]; ++token) put_rows(token, NAN);
}

// Memory is mapped only where it is touched. The context lies after the pages of the requests.
void Ramp::map_caches() {
  const DType dtype = spec_.cache_dtype();
  const std::int64_t size = spec_.k_size(), page = kBlockSize * spec_.kv_heads * size;
  const std::int64_t stride = std::max(options_.page_stride, 2 * page);
  const std::size_t bytes = limits_.num_blocks * stride * dtype_size(dtype);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  memory_ = {memory, Unmap{bytes}};
  v_cache_ = k_cache_ = {memory,
                         dtype,
                         {limits_.num_blocks, kBlockSize, spec_.kv_heads, size},
                         {stride, spec_.kv_heads * size, size, 1}};
  v_cache_.data = address(k_cache_, 0, kBlockSize);

  // With the sign set, so that a row of padding that was stored here would show.
  const bool is_bytes = dtype_size(dtype) == 1;
  std::byte* const first = address(k_cache_, options_.first_page);
  for (std::int64_t i = 0; i < 2 * page; ++i)
    put(first, is_bytes ? DType::kFloat8E4M3 : dtype, i, -options_.stale);
  for (std::int64_t id = options_.first_page + 1; id < limits_.num_blocks; ++id)
    std::memcpy(address(k_cache_, id), first, 2 * page * dtype_size(dtype));

  for (std::int64_t row = 0; row < kRows; ++row) put_rows(row, 1);
  Integers slots(kBlockSize);
  for (std::int64_t id = kPages; id < pages_; ++id) {
    std::iota(slots.begin(), slots.end(), (options_.first_page + id) * kBlockSize);
    store(slots);
  }
}

void Ramp::add(const RampRequest& request, std::int64_t& next_page) {
  const std::int64_t context = request.kv_len > 0 ? path_.context : 0;
  query_lens_.push_back(request.query_len);
  kv_lens_.push_back(context + request.kv_len);
  kv_starts_.push_back(request.kv_start > 0 ? context + request.kv_start : 0);

  Integers pages = request.pages;
  while (std::ssize(pages) * kBlockSize < request.kv_len) pages.push_back(next_page--);
  for (std::int64_t id = kPages; id < pages_; ++id) table_.push_back(options_.first_page + id);
  for (const std::int64_t id : pages) table_.push_back(options_.first_page + id);
  table_.resize(query_lens_.size() * columns_, -1);

  for (std::int64_t p = 0; request.query_len > 0 && p < request.kv_len - request.query_len; ++p) {
    put_rows(0, static_cast<double>(p));
    store({((options_.first_page + pages[p / kBlockSize]) * kBlockSize) + (p % kBlockSize)});
  }
}

void Ramp::add_list(std::int64_t first, std::int64_t position) {
  const std::size_t token = lists_.size() / spec_.listing.topk;
  Integers list(position + 1 - first);
  std::iota(list.begin(), list.end(), first);
  if (!options_.lists.empty()) list = options_.lists[token];
  for (const std::int64_t p : list) lists_.push_back(p < 0 ? p : path_.context + p);
  const bool sees_context = first == 0 && std::ranges::any_of(list, [](auto p) { return p >= 0; });
  for (std::int64_t p = 0; sees_context && p < path_.context; ++p) lists_.push_back(p);
  lists_.resize((token + 1) * spec_.listing.topk, -1);
}

void Ramp::put_rows(std::int64_t token, double value) const {
  for (std::int64_t head = 0; head < spec_.kv_heads; ++head, value += kHeadOffset) {
    for (std::int64_t c = 0; c < spec_.head_dim; ++c) {
      const double digit = c < kDigitChannels ? std::fmod(value, kBase) : std::floor(value / kBase);
      put(address(k_.view, token, head), path_.dtype, c, spec_.latent ? digit : 1000);
      if (c < kDim) put(address(v_.view, token, head), path_.dtype, c, digit);
    }
  }
}

void Ramp::store(const Integers& slots) const {
  const MutableView k = rows_of(k_.view, 0, std::ssize(slots)),
                    v = rows_of(v_.view, 0, std::ssize(slots));
  if (spec_.latent) return append_mla(only_head(k), only_head(k_cache_), view_of(slots), kDim);
  append_kv(k, v, k_cache_, v_cache_, view_of(slots), scales_of(path_.format));
}

template <class Write>
Integers Ramp::changed_by(const Write& write) const {
  const std::int64_t first = options_.first_page * kBlockSize, count = pages_ * kBlockSize;
  const std::int64_t bytes = stride_bytes(k_cache_, 1);
  const auto snapshot = [&] {
    std::vector<std::byte> all(2 * count * bytes);
    for (std::int64_t n = 0; n < 2 * count; ++n) {
      const std::int64_t slot = first + (n / 2);
      std::memcpy(&all[n * bytes],
                  address(n % 2 == 0 ? k_cache_ : v_cache_, slot / kBlockSize, slot % kBlockSize),
                  bytes);
    }
    return all;
  };
  const auto before = snapshot();
  write();
  const auto after = snapshot();
  Integers changed;
  for (std::int64_t n = 0; n < count; ++n) {
    if (std::memcmp(&before[2 * n * bytes], &after[2 * n * bytes], 2 * bytes) != 0)
      changed.push_back(first + n);
  }
  return changed;
}

Integers Ramp::append_to(const Integers& slots) {
  return changed_by([&] { store(slots); });
}

Integers Ramp::append() {
  bind(kThreads);
  return changed_by([&] {
    if (spec_.latent)
      return get<MlaBinding>(binding_.value()).append(only_head(k_.view), only_head(k_cache_));
    get<Binding>(binding_.value())
        .append(k_.view, v_.view, k_cache_, v_cache_, scales_of(path_.format));
  });
}

Description Ramp::bind(std::int64_t threads) {
  set_num_threads(threads);
  const Batch batch{.query_lens = view_of(query_lens_),
                    .kv_lens = view_of(kv_lens_),
                    .block_table = {table_.data(), DType::kInt64, {limits_.max_seqs, columns_}},
                    .num_seqs = num_seqs,
                    .kv_starts = view_of(kv_starts_)};
  return std::visit(
      [&](const auto& plan) {
        const auto binding = plan.bind(scratch_.bytes(), batch);
        if (!binding_) binding_ = binding;
        return binding.describe();
      },
      plan_);
}

std::vector<std::byte> Ramp::run() {
  const std::vector<float> sinks(spec_.q_heads, std::log(options_.sink_weight));
  RunOptions options{.lse = lse_.view, .kv_scales = scales_of(path_.format)};
  if (options_.sink_weight > 0)
    options.sinks = View(sinks.data(), DType::kFloat32, {spec_.q_heads});
  MlaOptions latent{.scale = 1, .lse = lse_.view};
  if (spec_.sparse())
    latent.indices = View(lists_.data(), DType::kInt64,
                          {std::ssize(lists_) / spec_.listing.topk, spec_.listing.topk});

  const auto run_on = [&](std::int64_t threads) {
    bind(threads);
    poison(out_.view);
    poison(lse_.view);
    if (spec_.latent) {
      get<MlaBinding>(binding_.value()).run(q_.view, only_head(k_cache_), out_.view, latent);
    } else {
      get<Binding>(binding_.value()).run(q_.view, k_cache_, v_cache_, out_.view, options);
    }
    return bytes_of({out_.view, lse_.view});
  };
  auto bits = run_on(kThreads);
  EXPECT_TRUE(path_.context == 0 || run_on(1) == bits) << "one thread gives other bits";
  return bits;
}

void Ramp::merge(std::int64_t a, std::int64_t b, std::int64_t into) {
  const View outs[] = {rows_of(out_.view, a), rows_of(out_.view, b)};
  const View lses[] = {rows_of(lse_.view, a), rows_of(lse_.view, b)};
  merge_states(outs, lses, rows_of(out_.view, into), rows_of(lse_.view, into));
}

testing::AssertionResult Ramp::gives(std::int64_t token, double mean, std::int64_t count,
                                     std::optional<std::int64_t> context) const {
  const auto own = static_cast<double>(count);
  const auto before = static_cast<double>(context.value_or(count > 0 ? path_.context : 0));
  const double weight = own + before + options_.sink_weight;
  // A few steps of float32, or one rounding to bfloat16, and none where the answer is 0 or -inf.
  const auto is_near = [](double got, double want, DType dtype) {
    return got == want ||
           std::abs((got / want) - 1) <= (dtype == DType::kFloat32 ? 0x1p-21 : 0x1p-8);
  };
  for (std::int64_t head = 0; head < spec_.q_heads; ++head) {
    const std::int64_t kv_head = head / spec_.group();
    const double sum = (own * mean) + before + ((own + before) * kHeadOffset * kv_head);
    const double want = count > 0 ? sum / weight : 0;
    const void* out = address(out_.view, token, head);
    const float lse = float_at(lse_.view, token, head);
    for (std::int64_t c = 0; c < kDigitChannels; ++c) {
      const double got = get(out, path_.out, c) + (kBase * get(out, path_.out, kDigitChannels + c));
      if (is_near(got, want, path_.out) && is_near(lse, std::log(weight), DType::kFloat32))
        continue;
      return testing::AssertionFailure()
             << "token " << token << ", head " << head << ", channel " << c << " is " << got
             << " with lse " << lse << ", but must be " << want << " with " << std::log(weight);
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace octavo::test
