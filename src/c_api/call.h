// What every function of the C API does: read C's arguments, and turn an exception into a status.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>

#include "base/check.h"
#include "octavo/c_api.h"
#include "octavo/executor.h"
#include "octavo/kv_format.h"

namespace octavo::c {

/// Thrown for OCTAVO_POOL_FULL.
class PoolFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Converts a caller's arguments to those of the C++ API, and checks what that API cannot see.
class Call : public Check {
 public:
  using Check::Check;

  template <class T>
  T& at(Name name, T* pointer) const {
    if (pointer == nullptr) fail(name, " is NULL");
    return *pointer;
  }

  /// A pointer to `count` items. It may be NULL if there are none.
  template <class T>
  std::span<T> items(Name name, T* first, Name count_name, std::int64_t count,
                     std::int64_t most) const {
    range(count_name, count, 0, most);
    if (first == nullptr && count > 0) fail(name, " is NULL, but ", count_name, " is ", count);
    return {first, static_cast<std::size_t>(count)};
  }

  /// Copies a struct that starts with its size. Fields that an older caller lacks are 0, and those
  /// of a newer caller that this library lacks must be 0.
  template <class Struct>
  Struct read(Name name, const Struct* given) const {
    Struct own{};
    copy_in(name, given, std::as_writable_bytes(std::span(&own, 1)));
    return own;
  }

  /// The bytes of a struct that the call will fill, as many as its size says.
  std::span<std::byte> result(Name name, void* given) const;

  [[nodiscard]] DType to_dtype(Name name, std::int64_t dtype) const;
  [[nodiscard]] Device to_device(Name name, const octavo_device& device) const;
  [[nodiscard]] KvFormat to_format(const char* name, bool latent) const;

  [[nodiscard]] std::optional<MutableView> optional(Name name, const octavo_array& array) const;
  [[nodiscard]] MutableView required(Name name, const octavo_array& array) const;

  // An array with one element on the CPU stands for that number.
  [[nodiscard]] Scale scale(Name name, const octavo_array& array) const;
  [[nodiscard]] std::variant<bool, View> flags(Name name, const octavo_array& array) const;

 private:
  [[nodiscard]] std::size_t size_of(Name name, const void* given) const;
  void copy_in(Name name, const void* given, std::span<std::byte> own) const;
};

/// Fills the bytes from Call::result, but for their size. Fields that this library lacks become 0.
void fill(std::span<std::byte> result, std::span<const std::byte> own);

template <class Struct>
void write(std::span<std::byte> result, const Struct& own) {
  fill(result, std::as_bytes(std::span(&own, 1)));
}

std::int64_t from_dtype(DType dtype);

inline std::optional<std::int64_t> unless_zero(std::int64_t value) {
  return value != 0 ? std::optional(value) : std::nullopt;
}

inline std::optional<float> unless_zero(double value) {
  return value != 0 ? std::optional(static_cast<float>(value)) : std::nullopt;
}

/// While it lives, this thread's calls use a context's threads and stream.
class ContextScope : Executor {
 public:
  ContextScope(const Call& call, const octavo_context* context);

 private:
  [[nodiscard]] int threads() const override { return static_cast<int>(context_.threads); }
  void run(int count, const std::function<void(int)>& work) override;

  const octavo_context context_;
  const StreamScope stream_;
  std::optional<ExecutorScope> executor_;
};

/// Keeps the message of the exception that is being handled, and returns its status.
octavo_status report(const char* function) noexcept;

/// Runs `body(call)` as the C function named `function`.
template <class Body>
octavo_status guarded(const char* function, const Body& body) noexcept {
  try {
    body(Call(function));
    return OCTAVO_OK;
  } catch (...) {
    return report(function);
  }
}

template <class Body>
octavo_status guarded(const char* function, const octavo_context* context,
                      const Body& body) noexcept {
  return guarded(function, [&](const Call& call) {
    const ContextScope scope(call, context);
    body(call);
  });
}

}  // namespace octavo::c
