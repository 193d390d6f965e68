// A warp's part of a state that maps keys to values, held in registers.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/kernels/recurrent.h"

namespace octavo::cuda {

/// What 16 bytes hold.
inline constexpr int kQuad = 4;

/// A warp has every key of 16 values, so that a sum over the keys needs no barrier. 8 lanes share
/// the keys, a quad each in turn, and a lane has a quad of values. In memory, the lanes of a load
/// then cover runs of 64 bytes if rows are keys, and of 128 if rows are values.
template <int kKeys, bool kRowsAreKeys>
class StateSlice {
 public:
  static constexpr int kKeyLanes = 8;
  static constexpr int kValueLanes = kLanes / kKeyLanes;
  static constexpr int kValues = kValueLanes * kQuad;

  /// The lane's first value, in the warp's tile.
  OCTAVO_DEVICE static int first_value() {
    return kQuad * (kRowsAreKeys ? lane_index() % kValueLanes : lane_index() / kKeyLanes);
  }

  /// The value for which this lane speaks. Two lanes do so for each, and one of them is `first`.
  OCTAVO_DEVICE static int own_value() { return first_value() + (key_lane() % kQuad); }
  OCTAVO_DEVICE static bool is_first() { return key_lane() < kQuad; }

  /// Zeros, for the values from `value` on of one head in a pool.
  OCTAVO_DEVICE StateSlice(const FloatOutput& pool, int head, int value)
      : pool_(pool),
        head_(head),
        row_(kRowsAreKeys ? kQuad * key_lane() : value + first_value()),
        column_(kRowsAreKeys ? value + first_value() : kQuad * key_lane()) {}

  OCTAVO_DEVICE void load(int slot) {
    move(slot, [](auto& held, const void* at) {
      held = ptx::load<std::remove_reference_t<decltype(held)>>(at);
    });
  }

  OCTAVO_DEVICE void store(int slot) {
    move(slot, [](const auto& held, void* at) { ptx::store(at, held); });
  }

  /// The lane's terms of `S^T x`, where x has kKeys floats.
  [[nodiscard]] OCTAVO_DEVICE Floats read(const float* x) {
    Floats sums{};
    for_each(x, [&](float held, float factor, int value) {
      sums.at[value] = std::fma(held, factor, sums.at[value]);
    });
    return sums;
  }

  /// The sum of all lanes' terms for the lane's own value.
  OCTAVO_DEVICE static float total(const Floats& terms) {
    // Each exchange halves the sums that a lane keeps.
    const auto fold = [](float even, float odd, int bit) {
      const bool keeps_odd = (key_lane() & bit) != 0;
      return (keeps_odd ? odd : even) + ptx::shuffle_xor(keeps_odd ? even : odd, bit * kKeyStep);
    };
    const float low = fold(terms.at[0], terms.at[1], 1);
    const float half = fold(low, fold(terms.at[2], terms.at[3], 1), 2);
    return half + ptx::shuffle_xor(half, kQuad * kKeyStep);
  }

  /// Multiplies each key's values by its own decay.
  OCTAVO_DEVICE void fade(const float* decays) {
    for_each(decays, [](float& held, float decay, int /*value*/) { held *= decay; });
  }

  /// `S = decay S + key update^T`, given the update of the lane's own value.
  OCTAVO_DEVICE void write(float decay, const float* key, float update) {
    float updates[kQuad];
    OCTAVO_UNROLL
    for (int i = 0; i < kQuad; ++i)
      updates[i] = ptx::shuffle(update, lane_index() + ((i - key_lane()) * kKeyStep));
    for_each(key, [&](float& held, float factor, int value) {
      held = std::fma(factor, updates[value], decay * held);
    });
  }

 private:
  static constexpr int kKeyStep = kRowsAreKeys ? kValueLanes : 1;  // Between lanes.
  static constexpr int kRoundKeys = kKeyLanes * kQuad;
  static constexpr int kRounds = kKeys / kRoundKeys;

  OCTAVO_DEVICE static int key_lane() { return lane_index() / kKeyStep % kKeyLanes; }

  // Calls `body(element, x[its key], its value)`.
  template <class Body>
  OCTAVO_DEVICE void for_each(const float* x, const Body& body) {
    OCTAVO_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const auto factors = ptx::load<Floats>(x + (round * kRoundKeys) + (kQuad * key_lane()));
      OCTAVO_UNROLL
      for (int i = 0; i < kQuad * kQuad; ++i) {
        const int key = i / kQuad;
        const int value = i % kQuad;
        body(kRowsAreKeys ? quads_[round][key].at[value] : quads_[round][value].at[key],
             factors.at[key], value);
      }
    }
  }

  // Calls `body(quad, address, whether the state has it)` for one element of each quad.
  template <class Body>
  OCTAVO_DEVICE void for_each_quad(int slot, int element, const Body& body) {
    const int rows = pool_.shape[2] - row_;
    const int columns = pool_.shape[3] - column_ - element;
    const std::int64_t stride = pool_.strides[2];
    const std::int64_t round_stride =
        kRoundKeys * (kRowsAreKeys ? stride : std::int64_t{sizeof(float)});
    std::byte* line = pool_.at(slot, head_, row_) + ((column_ + element) * sizeof(float));
    OCTAVO_UNROLL
    for (int i = 0; i < kQuad; ++i, line += stride) {
      std::byte* at = line;
      OCTAVO_UNROLL
      for (int round = 0; round < kRounds; ++round, at += round_stride) {
        const int row = i + (kRowsAreKeys ? round * kRoundKeys : 0);
        const int column = kRowsAreKeys ? 0 : round * kRoundKeys;
        body(quads_[round][i], at, row < rows && column < columns);
      }
    }
  }

  // Calls `copy(held, its address)` for whole quads if the pool's all are, and else for floats.
  template <class Copy>
  OCTAVO_DEVICE void move(int slot, const Copy& copy) {
    const auto& strides = pool_.strides;
    if (is_aligned(pool_.data) && pool_.shape[3] % kQuad == 0 &&
        (strides[0] | strides[1] | strides[2]) % sizeof(Floats) == 0) {
      return for_each_quad(slot, 0, [&](Floats& quad, std::byte* at, bool inside) {
        if (inside) copy(quad, at);
      });
    }
    // The quads turn instead of the index. Unrolled, this would keep an address for every float.
    OCTAVO_NO_UNROLL
    for (int element = 0; element < kQuad; ++element) {
      for_each_quad(slot, element, [&](Floats& quad, std::byte* at, bool inside) {
        if (inside) copy(quad.at[0], at);
        quad = {quad.at[1], quad.at[2], quad.at[3], quad.at[0]};
      });
    }
  }

  const FloatOutput& pool_;
  int head_;
  int row_;
  int column_;
  Floats quads_[kRounds][kQuad] = {};
};

}  // namespace octavo::cuda
