#include "octavo/recurrent.h"

#include <nanobind/stl/string.h>

#include <string>

#include "ops/specs.h"
#include "options.h"
#include "plan.h"
#include "value.h"

namespace octavo::python {
namespace {

template <class Spec>
using BindingOf = OwnedBinding<RecurrentPlan<Spec>>;

constexpr std::initializer_list<Dim> kLargestV = {kResultRows, at_most("v_heads", kMaxHeads),
                                                  at_most("v_dim", kMaxStateDim)};
constexpr std::initializer_list<Dim> kLargestScanX = {kResultRows, at_most("heads", kMaxHeads),
                                                      at_most("head_dim", kMaxStateDim)};
constexpr std::initializer_list<Dim> kLargestConvX = {kResultRows,
                                                      at_most("channels", kMaxConvChannels)};

Activation activation_of(const Check& check, const std::optional<std::string>& name) {
  if (!name) return Activation::kNone;
  if (name != "silu" && name != "swish") {
    check.fail("activation is '", *name, "', but must be 'silu', 'swish' or None");
  }
  return Activation::kSilu;
}

/// A call of any recurrent layer.
class LayerCall : public Call {
 public:
  LayerCall(const char* name, DType dtype) : Call(name, {.values = dtype}) {}
  LayerCall(const char* name, const OptionalDType& dtype) : Call(name, dtypes_of(name, dtype)) {}

  GatedDeltaSpec::Inputs gated_delta(nb::handle q, nb::handle k, nb::handle v, nb::handle g,
                                     nb::handle beta, std::optional<float> scale) {
    return {input("q", q), input("k", k),       values("v", v, kLargestV),
            input("g", g), input("beta", beta), scale};
  }

  Mamba2Spec::Inputs mamba2(nb::handle x, nb::handle dt, nb::handle a, nb::handle b, nb::handle c,
                            const OptionalArray& d) {
    return {values("x", x, kLargestScanX),
            input("dt", dt),
            input("A", a),
            input("B", b),
            input("C", c),
            if_given("D", d)};
  }

  Conv1dSpec::Inputs conv1d(nb::handle x, nb::handle weight, const OptionalArray& bias) {
    return {values("x", x, kLargestConvX), input("weight", weight), if_given("bias", bias)};
  }

  /// Runs `body(state, out)`, and returns `out`: by default, an array like the values.
  template <class Body>
  ArrayObject step(nb::handle state, OptionalArray out, const Body& body) {
    const MutableView state_view = output("state", state, stated.values);
    const MutableView out_view = result("out", out, stated.values, [&] { return new_out(); });
    run([&] { body(state_view, out_view); });
    return returned(out);
  }

  template <class Spec>
  ArrayObject step(const BindingOf<Spec>& self, const auto& inputs, nb::handle state,
                   const OptionalArray& out) {
    const RecurrentBinding<Spec>& binding = self.used_in(*this);
    return step(state, out, [&](const MutableView& states, const MutableView& outs) {
      binding.run(inputs, states, outs);
    });
  }

 private:
  std::optional<View> if_given(Name name, const OptionalArray& object) {
    return object ? std::optional(input(name, *object)) : std::nullopt;
  }

  [[nodiscard]] ArrayObject new_out() const {
    check.shape(like_name_, values_, largest_);
    return empty_like(like_, {values_.shape.begin(), values_.shape.begin() + values_.rank});
  }

  // Reads the input whose shape and dtype a new `out` takes.
  View values(Name name, nb::handle object, std::initializer_list<Dim> largest) {
    largest_ = largest;
    like_name_ = name;
    like_ = object;
    values_ = input(name, object);
    check_stated(*this, name, values_);
    return values_;
  }

  Name like_name_ = "";
  nb::handle like_;
  View values_;
  std::initializer_list<Dim> largest_;
};

ArrayObject gated_delta_rule(const ArrayObject& q, const ArrayObject& k, const ArrayObject& v,
                             const ArrayObject& g, const ArrayObject& beta,
                             const ArrayObject& state, const IntegersObject& query_lens,
                             const IntegersObject& state_slots, std::optional<float> scale,
                             bool normalize_qk, const OptionalFlags& has_state,
                             const OptionalIntegers& save_slots, const OptionalDType& dtype,
                             const OptionalArray& out) {
  LayerCall call("gated_delta_rule", dtype);
  const OwnedBatch owned(call.check, query_lens, state_slots, has_state, save_slots);
  const Batch& batch = owned.read_in(call);
  const auto inputs = call.gated_delta(q, k, v, g, beta, scale);
  return call.step(state, out, [&](const MutableView& states, const MutableView& outs) {
    octavo::gated_delta_rule(inputs, states, batch, outs, normalize_qk);
  });
}

ArrayObject mamba2_scan(const ArrayObject& x, const ArrayObject& dt, const ArrayObject& a,
                        const ArrayObject& b, const ArrayObject& c, const ArrayObject& state,
                        const IntegersObject& query_lens, const IntegersObject& state_slots,
                        const OptionalArray& d, const OptionalFlags& has_state,
                        const OptionalIntegers& save_slots, const OptionalDType& dtype,
                        const OptionalArray& out) {
  LayerCall call("mamba2_scan", dtype);
  const OwnedBatch owned(call.check, query_lens, state_slots, has_state, save_slots);
  const Batch& batch = owned.read_in(call);
  const auto inputs = call.mamba2(x, dt, a, b, c, d);
  return call.step(state, out, [&](const MutableView& states, const MutableView& outs) {
    octavo::mamba2_scan(inputs, states, batch, outs);
  });
}

ArrayObject causal_conv1d(const ArrayObject& x, const ArrayObject& weight, const ArrayObject& state,
                          const IntegersObject& query_lens, const IntegersObject& state_slots,
                          const OptionalArray& bias, const std::optional<std::string>& activation,
                          const OptionalFlags& has_state, const OptionalIntegers& save_slots,
                          const OptionalDType& dtype, const OptionalArray& out) {
  LayerCall call("causal_conv1d", dtype);
  const OwnedBatch owned(call.check, query_lens, state_slots, has_state, save_slots);
  const Batch& batch = owned.read_in(call);
  const auto inputs = call.conv1d(x, weight, bias);
  return call.step(state, out, [&](const MutableView& states, const MutableView& outs) {
    octavo::causal_conv1d(inputs, states, batch, outs, activation_of(call.check, activation));
  });
}

/// Makes the classes `<layer>Spec` and `<layer>Binding`, and a constructor of Plan.
template <class Spec>
struct LayerClasses {
  LayerClasses(nb::module_& module, nb::class_<AnyPlan>& plans, const std::string& layer,
               const char* doc, const std::vector<const char*>& fields)
      : spec(module, (layer + "Spec").c_str(), doc),
        binding(module, (layer + "Binding").c_str(),
                R"(One step of a recurrent layer, ready to run for each layer.

It is a view of its scratch. After another ``bind`` there with the same plan it runs the new step;
if its schedule is overwritten it raises. ``run`` releases the GIL.)") {
    def_spec(spec, fields);
    binding.def_prop_ro("spec", [](const BindingOf<Spec>& self) { return self.plan.spec(); })
        .def("check", check_binding<RecurrentPlan<Spec>>, kCheckDoc);
    def(
        plans, "__init__",
        [](AnyPlan* self, const Spec& own, std::int64_t num_slots, std::int64_t max_tokens,
           std::int64_t max_seqs, std::optional<std::int64_t> max_threads,
           const DeviceObject& device) {
          new (self) AnyPlan(RecurrentPlan<Spec>(own, {num_slots, max_tokens, max_seqs, max_threads,
                                                       device_of(Check("Plan"), device)}));
        },
        "spec"_a, nb::kw_only(), "num_slots"_a, "max_tokens"_a, "max_seqs"_a,
        "max_threads"_a = nb::none(), "device"_a = "cpu",
        nb::sig(plan_signature(layer + "Spec", layer + "Binding",
                               "num_slots: int, max_tokens: int, max_seqs: int")
                    .c_str()));
  }

  nb::class_<Spec> spec;
  nb::class_<BindingOf<Spec>> binding;
};

template <class Spec>
void construct(const Check& check, Spec* self, const Spec& spec) {
  layer_of(check, spec);
  new (self) Spec(spec);
}

// Completes the docstring of a one-call function.
std::string with_shared_arguments(const std::string& start) {
  return start + R"(
    query_lens: ``[seqs]``. The sequences lie back to back, and further rows are padding.
    state_slots: ``[seqs]``: the slot that each starts from. A negative one marks padding.
    has_state: One flag, or ``[seqs]``. Where it is false, the sequence starts from zeros.
    save_slots: ``[tokens]``: where the state after each token goes, or -1. Without it, each
        final state goes back to its slot. A slot that is written must be one sequence's alone.
    dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
    out: An array to fill, in the activations' dtype or float32.

Returns:
    ``out``. Its rows of padding are 0.)";
}

void bind_gated_delta(nb::module_& module, nb::class_<AnyPlan>& plans) {
  using Spec = GatedDeltaSpec;
  LayerClasses<Spec> classes(module, plans, "GatedDelta",
                             "The sizes of a ``gated_delta_rule`` layer, for ``Plan``.",
                             {"k_heads", "v_heads", "k_dim", "v_dim", "dtype", "normalize_qk"});
  def(
      classes.spec, "__init__",
      [](Spec* self, std::int64_t k_heads, std::int64_t v_heads, std::int64_t k_dim,
         std::int64_t v_dim, const DTypeObject& dtype, bool normalize_qk) {
        const Check check("GatedDeltaSpec");
        construct(check, self,
                  {k_heads, v_heads, k_dim, v_dim, dtype_of(check, dtype), normalize_qk});
      },
      "k_heads"_a, "v_heads"_a, "k_dim"_a, "v_dim"_a, "dtype"_a = "float32", nb::kw_only(),
      "normalize_qk"_a = false);
  classes.spec.def_ro("k_heads", &Spec::k_heads)
      .def_ro("v_heads", &Spec::v_heads)
      .def_ro("k_dim", &Spec::k_dim)
      .def_ro("v_dim", &Spec::v_dim)
      .def_ro("normalize_qk", &Spec::normalize_qk);
  def(
      classes.binding, "run",
      [](const BindingOf<Spec>& self, const ArrayObject& q, const ArrayObject& k,
         const ArrayObject& v, const ArrayObject& g, const ArrayObject& beta,
         const ArrayObject& state, std::optional<float> scale, const OptionalArray& out) {
        LayerCall call("run", self.plan.spec().dtype);
        return call.step(self, call.gated_delta(q, k, v, g, beta, scale), state, out);
      },
      "q"_a, "k"_a, "v"_a, "g"_a, "beta"_a, "state"_a, nb::kw_only(), "scale"_a = nb::none(),
      "out"_a = nb::none(), "Return ``out``. The arguments are those of ``gated_delta_rule``.");
  def(module, "gated_delta_rule", gated_delta_rule, "q"_a, "k"_a, "v"_a, "g"_a, "beta"_a, "state"_a,
      "query_lens"_a, "state_slots"_a, nb::kw_only(), "scale"_a = nb::none(),
      "normalize_qk"_a = false, "has_state"_a = nb::none(), "save_slots"_a = nb::none(),
      "dtype"_a = nb::none(), "out"_a = nb::none(),
      with_shared_arguments(R"(Step Gated DeltaNet states through a mixed batch, in place.

For each token, ``S = exp(g) S``, ``S += k (beta (v - S.T k)).T`` and ``out = scale S.T q``.

Args:
    q: ``[tokens, k_heads, k_dim]``.
    k: The same.
    v: ``[tokens, v_heads, v_dim]``, with any multiple of ``k_heads``. ``out`` is like it.
    g: ``[tokens, v_heads]``, the log of the decay, or ``[tokens, v_heads, k_dim]`` for a decay of
        each key channel (KDA). Like ``beta``, it may be float32.
    beta: ``[tokens, v_heads]``.
    state: ``[slots, v_heads, k_dim, v_dim]`` float32.
    scale: By default ``k_dim ** -0.5``.
    normalize_qk: Whether ``q`` and ``k`` are first divided by ``sqrt(|x|^2 + 1e-6)``.)")
          .c_str());
}

void bind_mamba2(nb::module_& module, nb::class_<AnyPlan>& plans) {
  using Spec = Mamba2Spec;
  LayerClasses<Spec> classes(module, plans, "Mamba2",
                             "The sizes of a ``mamba2_scan`` layer, for ``Plan``.",
                             {"heads", "groups", "head_dim", "state_dim", "dtype"});
  def(
      classes.spec, "__init__",
      [](Spec* self, std::int64_t heads, std::int64_t groups, std::int64_t head_dim,
         std::int64_t state_dim, const DTypeObject& dtype) {
        const Check check("Mamba2Spec");
        construct(check, self, {heads, groups, head_dim, state_dim, dtype_of(check, dtype)});
      },
      "heads"_a, "groups"_a, "head_dim"_a, "state_dim"_a, "dtype"_a = "float32");
  classes.spec.def_ro("heads", &Spec::heads)
      .def_ro("groups", &Spec::groups)
      .def_ro("head_dim", &Spec::head_dim)
      .def_ro("state_dim", &Spec::state_dim);
  classes.binding.def(
      "run",
      [](const BindingOf<Spec>& self, const ArrayObject& x, const ArrayObject& dt,
         const ArrayObject& a, const ArrayObject& b, const ArrayObject& c, const ArrayObject& state,
         const OptionalArray& d, const OptionalArray& out) {
        LayerCall call("run", self.plan.spec().dtype);
        return call.step(self, call.mamba2(x, dt, a, b, c, d), state, out);
      },
      "x"_a, "dt"_a, "A"_a, "B"_a, "C"_a, "state"_a, nb::kw_only(), "D"_a = nb::none(),
      "out"_a = nb::none(), "Return ``out``. The arguments are those of ``mamba2_scan``.");
  def(module, "mamba2_scan", mamba2_scan, "x"_a, "dt"_a, "A"_a, "B"_a, "C"_a, "state"_a,
      "query_lens"_a, "state_slots"_a, nb::kw_only(), "D"_a = nb::none(),
      "has_state"_a = nb::none(), "save_slots"_a = nb::none(), "dtype"_a = nb::none(),
      "out"_a = nb::none(),
      with_shared_arguments(R"(Step Mamba2 states through a mixed batch, in place.

For each token, ``H = exp(dt A) H + dt x B.T`` and ``out = H C + D x``.

Args:
    x: ``[tokens, heads, head_dim]``. ``out`` is like it.
    dt: ``[tokens, heads]``, after the softplus. Like ``A`` and ``D``, it may be float32.
    A: ``[heads]``, negative.
    B: ``[tokens, groups, state_dim]``, where ``groups`` divides ``heads``.
    C: The same.
    state: ``[slots, heads, head_dim, state_dim]`` float32.
    D: ``[heads]``.)")
          .c_str());
}

void bind_conv1d(nb::module_& module, nb::class_<AnyPlan>& plans) {
  using Spec = Conv1dSpec;
  LayerClasses<Spec> classes(module, plans, "Conv1d",
                             "The sizes of a ``causal_conv1d`` layer, for ``Plan``.",
                             {"channels", "width", "dtype", "activation"});
  def(
      classes.spec, "__init__",
      [](Spec* self, std::int64_t channels, std::int64_t width, const DTypeObject& dtype,
         const std::optional<std::string>& activation) {
        const Check check("Conv1dSpec");
        construct(check, self,
                  {channels, width, dtype_of(check, dtype), activation_of(check, activation)});
      },
      "channels"_a, "width"_a, "dtype"_a = "float32", nb::kw_only(), "activation"_a = nb::none());
  classes.spec.def_ro("channels", &Spec::channels)
      .def_ro("width", &Spec::width)
      .def_prop_ro("activation", [](const Spec& self) {
        return self.activation == Activation::kSilu ? std::optional<std::string>("silu")
                                                    : std::nullopt;
      });
  classes.binding.def(
      "run",
      [](const BindingOf<Spec>& self, const ArrayObject& x, const ArrayObject& weight,
         const ArrayObject& state, const OptionalArray& bias, const OptionalArray& out) {
        LayerCall call("run", self.plan.spec().dtype);
        return call.step(self, call.conv1d(x, weight, bias), state, out);
      },
      "x"_a, "weight"_a, "state"_a, nb::kw_only(), "bias"_a = nb::none(), "out"_a = nb::none(),
      "Return ``out``. The arguments are those of ``causal_conv1d``.");
  def(module, "causal_conv1d", causal_conv1d, "x"_a, "weight"_a, "state"_a, "query_lens"_a,
      "state_slots"_a, nb::kw_only(), "bias"_a = nb::none(), "activation"_a = nb::none(),
      "has_state"_a = nb::none(), "save_slots"_a = nb::none(), "dtype"_a = nb::none(),
      "out"_a = nb::none(),
      with_shared_arguments(R"(Convolve each channel of a mixed batch with its own past.

``out[t] = activation(bias + sum(weight[:, i] * x[t - width + 1 + i] for i in range(width)))``.

Args:
    x: ``[tokens, channels]``. ``out`` is like it.
    weight: ``[channels, width]``. Like ``bias`` and ``state``, it may be float32.
    state: ``[slots, width - 1, channels]`` with any strides: the last inputs, oldest first.
    bias: ``[channels]``.
    activation: None, or ``"silu"``, also called ``"swish"``.)")
          .c_str());
}

}  // namespace

void bind_recurrent(nb::module_& module, nb::class_<AnyPlan>& plans) {
  bind_gated_delta(module, plans);
  bind_mamba2(module, plans);
  bind_conv1d(module, plans);
}

}  // namespace octavo::python
