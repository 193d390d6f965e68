#include "formats/format.h"

#include "octavo/limits.h"

namespace octavo {
namespace {

bool serves(const Format& format, bool latent) {
  return latent ? format.for_mla : format.for_attention;
}

std::int64_t channels_in(const Check& check, const Format& format, const auto& row_size,
                         const NamedView& cache) {
  const std::int64_t size = cache.view.shape[3];
  if (!format.packed()) return size;
  const std::int64_t step = format.channel_step;
  for (std::int64_t channels = step; channels <= kMaxHeadDim; channels += step) {
    if (row_size(channels) == size) return channels;
  }
  check.fail(cache.name, " has rows of ", size, " bytes, but in '", format.name, "' a row of ",
             step, " channels has ", row_size(step),
             ", and a head is a multiple of that many channels, up to ", kMaxHeadDim);
}

}  // namespace

std::string format_names(bool latent) {
  std::string names;
  for (const Format& format : kFormats) {
    if (format.dtype && serves(format, latent))
      names += (names.empty() ? "'" : " or '") + std::string(format.name) + "'";
  }
  return names;
}

KvFormat format_named(const Check& check, const std::optional<std::string>& name, bool latent) {
  if (!name) return KvFormat::kPlain;
  for (const Format& format : kFormats) {
    if (format.name == *name && format.dtype && serves(format, latent))
      return static_cast<KvFormat>(&format - kFormats);
  }
  check.fail("kv_format is '", *name, "', but must be ", format_names(latent), " or None");
}

std::optional<std::string_view> name_of(KvFormat format) {
  return format == KvFormat::kPlain ? std::nullopt : std::optional(format_of(format).name);
}

void validate_format(const Check& check, KvFormat format, bool latent) {
  check.range("kv_format", static_cast<int>(format), 0, std::ssize(kFormats) - 1);
  if (!serves(format_of(format), latent)) {
    check.fail("kv_format is '", format_of(format).name, "', but ", latent ? "MLA" : "attention",
               " takes only ", format_names(latent));
  }
}

std::int64_t key_channels(const Check& check, KvFormat format, const View& k_cache) {
  const Format& own = format_of(format);
  const auto size = [&](std::int64_t channels) { return own.row_size(channels, 0); };
  return channels_in(check, own, size, {"k_cache", k_cache});
}

std::int64_t value_channels(const Check& check, KvFormat format, const View& v_cache) {
  const Format& own = format_of(format);
  const auto size = [&](std::int64_t channels) { return own.v_row_size(channels); };
  return channels_in(check, own, size, {"v_cache", v_cache});
}

}  // namespace octavo
