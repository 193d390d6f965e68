// A step of a Llama-like model in one call, for Octavo's own runner. It is no part of the API.
//
// It rounds wherever transformers' modules do, so it gives the bits that they give over linear and
// the operations of dense.h.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "octavo/plan.h"
#include "schedule/dense.h"

namespace octavo::detail {

struct Projection {
  [[nodiscard]] std::int64_t outputs() const { return weight.shape[0]; }

  View weight;  ///< [out, in], with the last stride 1.
  std::optional<View> bias;
};

struct Norm {
  View weight;
  float eps;
};

/// `x += attention_out(o(attend(attention_in(x))))`, and then `x += mlp_out(mlp(mlp_in(x)))`.
struct DecoderLayer {
  Norm attention_in;
  Projection q;
  Projection k;
  Projection v;
  std::optional<Norm> q_norm;  ///< Of each head, before it is rotated.
  std::optional<Norm> k_norm;
  float scale;
  Projection o;
  std::optional<Norm> attention_out;

  Norm mlp_in;
  Projection gate;
  Projection up;
  Nonlinearity activation;
  Projection down;
  std::optional<Norm> mlp_out;
};

/// All weights have one dtype.
struct Decoder {
  std::vector<DecoderLayer> layers;
  Norm norm;
  NormWeight norm_kind;  ///< Of all its norms.
  Projection head;
};

/// What one layer has of a step.
struct LayerStep {
  const Binding* binding;
  MutableView k_cache;
  MutableView v_cache;
  View cos;  ///< [tokens, head_dim]. Channel i turns with channel i + head_dim / 2.
  View sin;
};

/// Appends each layer's keys and values, and gives the logits of some tokens.
///
/// The weights are checked before anything is written, but each cache only as its layer is reached.
///
/// @param x       [tokens, hidden], the embeddings.
/// @param kept    [rows], the tokens that need logits.
/// @param logits  [rows, vocabulary].
void run_decoder(const Decoder& decoder, std::span<const LayerStep> steps, const View& x,
                 const View& kept, const MutableView& logits);

}  // namespace octavo::detail
