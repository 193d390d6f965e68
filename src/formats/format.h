// Cache formats by name. octavo/kv_format.h lists them. Each other header in this folder has one
// format's constants and rounding, for the writers of all back ends.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/check.h"
#include "octavo/kv_format.h"

namespace octavo {

using detail::Format;
using detail::format_of;
using detail::kFormats;

// `latent` says whether the cache is MLA's, or else attention's.

/// The formats that such a cache may have, as "'a' or 'b'", for an error message.
std::string format_names(bool latent);

/// Convert between a format and Python's `kv_format`, in which None stands for kPlain.
KvFormat format_named(const Check& check, const std::optional<std::string>& name, bool latent);
std::optional<std::string_view> name_of(KvFormat format);

void validate_format(const Check& check, KvFormat format, bool latent);

// The head size of a cache, from its last size. The cache must have four dimensions.
std::int64_t key_channels(const Check& check, KvFormat format, const View& k_cache);
std::int64_t value_channels(const Check& check, KvFormat format, const View& v_cache);

}  // namespace octavo
