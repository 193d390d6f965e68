// Argument checks. A message names the call, the argument, its value and the rule.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <variant>

#include "octavo/tensor.h"

namespace octavo {

/// An argument's name, such as `q` or `outs[2]`.
struct Name {
  Name(const char* name, std::int64_t item = -1) : text(name), index(item) {}
  const char* text;
  std::int64_t index;
};

/// An array and its name. An argument that is absent, or a plain number, is an array of rank 0.
struct NamedView {
  NamedView(Name label, const View& array) : name(label), view(array) {}
  NamedView(Name label, const MutableView& array) : name(label), view(array) {}
  template <class Void>
  NamedView(Name label, const std::optional<BasicView<Void>>& array)
      : name(label), view(array ? View(*array) : View()) {}
  template <class Number>
  NamedView(Name label, const std::variant<Number, View>& array)
      : name(label), view(holds_alternative<View>(array) ? get<View>(array) : View()) {}

  Name name;
  View view;
};

/// What one dimension must be. Without a size, it may be anything.
struct Dim {
  enum class Rule : std::int8_t { kExactly, kAtLeast, kAtMost };
  static constexpr std::int64_t kAny = -1;

  const char* name = "";
  std::int64_t size = kAny;
  Rule rule = Rule::kExactly;
};

constexpr Dim at_least(const char* name, std::int64_t size) {
  return {name, size, Dim::Rule::kAtLeast};
}
constexpr Dim at_most(const char* name, std::int64_t size) {
  return {name, size, Dim::Rule::kAtMost};
}

std::ostream& operator<<(std::ostream& stream, Name name);
std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);

/// The checks of one call. None allocates unless it fails.
class Check {
 public:
  explicit Check(std::string_view call, Device device = {}) : call_(call), device_(device) {}

  /// Where the call runs.
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Check on(Device device) const { return Check(call_, device); }
  /// For a model's weights, which kernels read with unaligned loads alone: mapped from an older
  /// safetensors file, such as GPT-2's, they start at any address.
  [[nodiscard]] Check unaligned() const {
    Check check = *this;
    check.unaligned_ = true;
    return check;
  }

  template <class Error = std::invalid_argument, class... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << call_ << ": ";
    ((message << parts), ...);
    throw Error(message.str());
  }

  /// `low <= value <= high`. `bound` says where `high` comes from, if not from Octavo itself.
  void range(Name name, std::int64_t value, std::int64_t low, std::int64_t high,
             std::string_view bound = {}) const;

  void dtype(Name name, DType dtype, std::initializer_list<DType> allowed) const;
  void shape(Name name, const View& view, std::initializer_list<Dim> dims) const;

  /// An addressable array of this shape on the call's device, with any strides.
  void array(Name name, const View& view, std::initializer_list<DType> allowed,
             std::initializer_list<Dim> dims) const;
  /// As array(), with a contiguous last dimension.
  void rows(Name name, const View& view, std::initializer_list<DType> allowed,
            std::initializer_list<Dim> dims) const;
  /// As array(), but it may lie on the host even if the call runs on a GPU. Callers can check the
  /// values only of an array on the host.
  void metadata(Name name, const View& view, std::initializer_list<DType> allowed,
                std::initializer_list<Dim> dims) const;
  /// As metadata(), in int32 or int64.
  void integers(Name name, const View& view, std::initializer_list<Dim> dims) const;

  /// An array to be written: no two of its elements coincide, and it overlaps none of the others.
  void output(Name name, const View& view, std::initializer_list<NamedView> others) const;

 private:
  std::string_view call_;
  Device device_;
  bool unaligned_ = false;
};

inline constexpr std::initializer_list<DType> kFloatDTypes = {DType::kFloat32, DType::kBFloat16,
                                                              DType::kFloat16};

}  // namespace octavo
