// The runner's fused model.

#include "ops/decoder.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>
#include <utility>
#include <vector>

#include "ops/dense.h"
#include "plan.h"

namespace octavo::python {
namespace {

using ProjectionObject = std::pair<ArrayObject, OptionalArray>;  // A weight and its bias.
using NormObject = std::pair<ArrayObject, float>;                // A weight and eps.
using OptionalNorm = std::optional<NormObject>;
// A binding, its two caches, and the cosines and sines.
using StepObject =
    std::tuple<const OwnedBinding<Plan>*, ArrayObject, ArrayObject, ArrayObject, ArrayObject>;

// Most layers have the binding and the angles of an earlier one, so each of those is read once.
std::vector<detail::LayerStep> steps_of(Call& call, const std::vector<StepObject>& layers) {
  std::vector<detail::LayerStep> steps(layers.size());
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const auto& [binding, k_cache, v_cache, cos, sin] = layers[i];
    if (binding == nullptr) call.check.fail<TypeError>("a binding is None");
    std::size_t first = 0;
    while (get<0>(layers[first]) != binding || !get<3>(layers[first]).is(cos) ||
           !get<4>(layers[first]).is(sin))
      ++first;
    steps[i] =
        first < i
            ? steps[first]
            : detail::LayerStep{
                  &binding->used_in(call), {}, {}, call.input("cos", cos), call.input("sin", sin)};
    const DType stored = binding->plan.spec().cache_dtype();
    steps[i].k_cache = call.output("k_cache", k_cache, stored);
    steps[i].v_cache = call.output("v_cache", v_cache, stored);
  }
  return steps;
}

/// A decoder that keeps its weights alive. Their memory must not be resized meanwhile, which the
/// runner checks wherever its caller could have done so.
class OwnedDecoder {
 public:
  OwnedDecoder(const NormObject& norm, const ProjectionObject& head, bool unit_offset)
      : decoder_{.layers = {},
                 .norm = hold("norm", norm),
                 .norm_kind = unit_offset ? NormWeight::kUnitOffset : NormWeight::kFactor,
                 .head = hold("head", head)} {}
  OwnedDecoder(const OwnedDecoder&) = delete;
  OwnedDecoder& operator=(const OwnedDecoder&) = delete;

  void add_layer(const NormObject& attention_in, const ProjectionObject& q,
                 const ProjectionObject& k, const ProjectionObject& v, const OptionalNorm& q_norm,
                 const OptionalNorm& k_norm, float scale, const ProjectionObject& o,
                 const OptionalNorm& attention_out, const NormObject& mlp_in,
                 const ProjectionObject& gate, const ProjectionObject& up,
                 const std::string& activation, const ProjectionObject& down,
                 const OptionalNorm& mlp_out) {
    decoder_.layers.push_back({.attention_in = hold("attention_in", attention_in),
                               .q = hold("q", q),
                               .k = hold("k", k),
                               .v = hold("v", v),
                               .q_norm = hold("q_norm", q_norm),
                               .k_norm = hold("k_norm", k_norm),
                               .scale = scale,
                               .o = hold("o", o),
                               .attention_out = hold("attention_out", attention_out),
                               .mlp_in = hold("mlp_in", mlp_in),
                               .gate = hold("gate", gate),
                               .up = hold("up", up),
                               .activation = detail::nonlinearity_named(check_, activation),
                               .down = hold("down", down),
                               .mlp_out = hold("mlp_out", mlp_out)});
  }

  [[nodiscard]] ArrayObject run(const ArrayObject& x, const ArrayObject& kept,
                                const std::vector<StepObject>& layers) const {
    Call call("decoder");
    const std::vector<detail::LayerStep> steps = steps_of(call, layers);
    const View embeddings = call.input("x", x);
    const View rows = call.input("kept", kept);
    call.check.shape("kept", rows, {kResultRows});
    OptionalArray logits;
    const MutableView out = call.result("logits", logits, std::nullopt, [&] {
      return empty_like(x, {rows.shape[0], decoder_.head.outputs()});
    });
    call.run([&] { detail::run_decoder(decoder_, steps, embeddings, rows, out); });
    return returned(logits);
  }

 private:
  View hold(const char* name, const ArrayObject& array) {
    return weights_.emplace_back(Array::input(check_, name, array)).view();
  }
  detail::Projection hold(const char* name, const ProjectionObject& projection) {
    const auto& [weight, bias] = projection;
    return {hold(name, weight), bias ? std::optional(hold(name, *bias)) : std::nullopt};
  }
  detail::Norm hold(const char* name, const NormObject& norm) {
    return {hold(name, norm.first), norm.second};
  }
  std::optional<detail::Norm> hold(const char* name, const OptionalNorm& norm) {
    return norm ? std::optional(hold(name, *norm)) : std::nullopt;
  }

  Check check_{"decoder"};
  std::vector<Array> weights_;
  detail::Decoder decoder_;
};

}  // namespace

void bind_decoder(nb::module_& module) {
  nb::class_<OwnedDecoder>(module, "_Decoder", R"(A Llama-like model over weights that it borrows.

A projection is ``(weight, bias)`` and a norm ``(weight, eps)``. Add all layers before ``run``.)")
      .def(nb::init<const NormObject&, const ProjectionObject&, bool>(), "norm"_a, "head"_a,
           "unit_offset"_a)
      .def("add_layer", &OwnedDecoder::add_layer, nb::kw_only(), "attention_in"_a, "q"_a, "k"_a,
           "v"_a, "q_norm"_a.none(), "k_norm"_a.none(), "scale"_a, "o"_a, "attention_out"_a.none(),
           "mlp_in"_a, "gate"_a, "up"_a, "activation"_a, "down"_a, "mlp_out"_a.none())
      .def(
          "run", &OwnedDecoder::run, "x"_a, "kept"_a, "layers"_a,
          R"(Take the embeddings ``x`` through the model, and return the logits of the rows ``kept``.

Each of ``layers`` is ``(binding, k_cache, v_cache, cos, sin)``.)");
}

}  // namespace octavo::python
