#include "octavo/plan.h"

#include <nanobind/typing.h>

#include <utility>

#include "options.h"
#include "plan.h"
#include "testing.h"

namespace octavo::python {
namespace {

using AttentionBinding = OwnedBinding<Plan>;

nb::object bind(const AnyPlan& self, const ArrayObject& scratch_object, const OwnedBatch& batch) {
  const Check check("bind");
  Array scratch = Array::output(check, "scratch", scratch_object);
  check.on(self.device).rows("scratch", scratch.view(), {DType::kUInt8}, {{"bytes"}});
  const StreamScope stream = stream_of(scratch_object, scratch.view().device);
  return self.bind(self.plan, std::move(scratch), batch);
}

void append(const AttentionBinding& self, const ArrayObject& k, const ArrayObject& v,
            const ArrayObject& k_cache, const ArrayObject& v_cache, const OptionalFloats& k_scale,
            const OptionalFloats& v_scale) {
  const Check check("append");
  const Binding& binding = self.checked(check);
  const AppendArguments args(check, bits_of(self.plan.spec()), k, v, k_cache, v_cache, k_scale,
                             v_scale);
  const Call call(k, args.k);
  binding.append(args.k, args.v, args.k_cache, args.v_cache, args.scales);
}

ArrayObject run(const AttentionBinding& self, const ArrayObject& q, const ArrayObject& k_cache,
                const ArrayObject& v_cache, const std::optional<ArrayObject>& out,
                const std::optional<ArrayObject>& lse, std::optional<float> scale,
                const OptionalFloats& sinks, const OptionalFloats& alibi_slopes,
                const OptionalFloats& k_scale, const OptionalFloats& v_scale) {
  const Check check("run");
  const Binding& binding = self.checked(check);
  RunArguments args(check, bits_of(self.plan.spec()), q, k_cache, v_cache, out);
  args.set_options(check, lse, scale, sinks, alibi_slopes, k_scale, v_scale);
  {
    const Call call(q, args.q);
    binding.run(args.q, args.k_cache, args.v_cache, args.out, args.options);
  }
  return args.result;
}

void bind_binding(nb::module_& module) {
  nb::class_<AttentionBinding>(module, "Binding", R"(One step, ready to run for each layer.

It is a view of its scratch. After another ``bind`` there with the same plan and table array it
runs the new step; if its schedule is overwritten it raises. Both calls release the GIL.)")
      .def_prop_ro("spec", [](const AttentionBinding& self) { return self.plan.spec(); })
      .def("append", append, "k"_a, "v"_a, "k_cache"_a, "v_cache"_a, nb::kw_only(),
           "k_scale"_a = nb::none(), "v_scale"_a = nb::none(),
           R"(Store the step's keys and values at the end of each sequence.

``k`` and ``v`` are ``[tokens, kv_heads, dim]``; rows past ``sum(query_lens)`` are not read.
Two tokens that the table sends to one slot are refused. The scales are as in ``attention``.)")
      .def("run", run, "q"_a, "k_cache"_a, "v_cache"_a, nb::kw_only(), "out"_a = nb::none(),
           "lse"_a = nb::none(), "scale"_a = nb::none(), "sinks"_a = nb::none(),
           "alibi_slopes"_a = nb::none(), "k_scale"_a = nb::none(), "v_scale"_a = nb::none(),
           R"(Attend, and return ``out``. The arguments are those of ``attention``.

``lse``, if given, is a ``[tokens, q_heads]`` float32 array to fill. With ``out`` given, no
array is allocated.)")
      .def("check", check_binding<Plan>, kCheckDoc)
      .def("describe", describe_binding<Plan>,
           "Report each live sequence's segments, tiles, padded heads and tasks.");
}

}  // namespace

nb::class_<AnyPlan> bind_plan(nb::module_& module) {
  module.attr("_Spec") = nb::type_var("_Spec");
  module.attr("_Binding") = nb::type_var("_Binding");
  bind_binding(module);
  nb::class_<AnyPlan> plans(module, "Plan", nb::is_generic(),
                            nb::sig("class Plan(typing.Generic[_Spec, _Binding])"),
                            R"(A spec, and the largest step that it will run.

Page ids are below ``num_blocks``. ``device`` is where the scratch and the data lie: ``"cpu"``,
``"cuda"``, ``"cuda:1"`` or a torch device. ``max_threads`` is by default the current number of
threads; on a GPU it counts thread blocks, and is best left out. The limits fix ``scratch_bytes``,
and never change a result's bits. Threads may share a plan, each with its own scratch.)");
  def_paged_plan<Plan>(plans, "AttentionSpec", "Binding");
  return plans.def_ro("spec", &AnyPlan::spec, nb::sig("def spec(self) -> _Spec"))
      .def_prop_ro("device", [](const AnyPlan& self) { return name_of(self.device); })
      .def_ro("scratch_bytes", &AnyPlan::scratch_bytes, "The size of scratch that ``bind`` needs.")
      .def("bind", bind, "scratch"_a, "batch"_a,
           nb::sig("def bind(self, scratch: octavo._types.Array, batch: Batch) -> _Binding"),
           R"(Check a step, and write its schedule into ``scratch``.

``scratch`` is a uint8 array with any content. The lengths are copied; the table is borrowed.)")
      .def(
          "_unsplit",
          [](const AnyPlan& self) {
            auto plan = std::any_cast<Plan>(self.plan);
            detail::PlanAccess::disable_split(plan);
            return AnyPlan(plan);
          },
          nb::sig("def _unsplit(self) -> Plan[_Spec, _Binding]"));
}

}  // namespace octavo::python
