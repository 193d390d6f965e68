#include "octavo/runtime.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "backends/cpu/probes.h"
#include "backends/cuda/backend.h"
#include "base/cgroup.h"
#include "def.h"
#include "formats/format.h"

namespace octavo::python {
namespace {

void bind_probes(nb::module_& module) {
  using cpu::MemoryProbe;
  using Memory = nb::ndarray<std::uint8_t, nb::c_contig, nb::device::cpu>;
  nb::class_<MemoryProbe>(module, "_MemoryProbe")
      .def(
          "__init__",
          [](MemoryProbe* self, const Memory& memory, std::int64_t layer_bytes,
             std::int64_t piece_bytes, std::vector<std::vector<std::int64_t>> lists) {
            new (self) MemoryProbe({memory.data(), memory.size()}, layer_bytes, piece_bytes,
                                   std::move(lists));
          },
          "memory"_a.noconvert(), "layer_bytes"_a, "piece_bytes"_a, "lists"_a,
          nb::keep_alive<1, 2>())
      .def(
          "read",
          [](MemoryProbe& self, int streams, int ahead) { return self.read({streams, ahead}); },
          "streams"_a, "lines_ahead"_a)
      .def(
          "update",
          [](MemoryProbe& self, int streams, int ahead) { self.update({streams, ahead}); },
          "streams"_a, "lines_ahead"_a);
  module.def("_multiply_registers", cpu::multiply_registers, "flops"_a, "bfloat16"_a);
}

}  // namespace

void bind_runtime(nb::module_& module) {
  def(module, "set_num_threads", set_num_threads, "n"_a,
      "Set how many threads later calls use. torch's own setting is left alone.");
  module.def("num_threads", num_threads,
             "Return the value last set, or else OpenMP's default within the container's quota.");
  module.def("cpu_isa", cpu_isa,
             "Return the instruction set in use. The environment variable OCTAVO_ISA caps it.");

  // For the package's own checks, which come before it allocates or loads anything.
  module.attr("HEAD_DIM_STEP") = kHeadDimStep;
  module.attr("MAX_BLOCKS") = kMaxBlocks;
  module.attr("MAX_HEADS") = kMaxHeads;
  module.attr("MAX_KV_LEN") = kMaxKvLen;
  module.attr("MAX_MLA_DIM") = kMaxMlaDim;
  module.attr("MAX_SEQS") = kMaxSeqs;
  module.attr("MAX_STATE_DIM") = kMaxStateDim;
  module.attr("MAX_STATE_SLOTS") = kMaxStateSlots;
  module.attr("MAX_THREADS") = kMaxThreads;
  module.attr("MAX_TOKENS") = kMaxTokens;

  nb::list formats;
  for (const Format& format : kFormats) {
    if (format.dtype && format.for_attention) formats.append(format.name);
  }
  module.attr("ATTENTION_FORMATS") = nb::tuple(formats);

  module.def("_cuda", [] {
    const cuda::Status status = cuda::status();
    return std::tuple(status.architectures, status.devices, status.problem);
  });
  module.def("_override_tuning", cuda::override_tuning, "fields"_a);
  module.def("_memory_under_limit", [] { return cgroup_free_memory(); });
  module.def(
      "_choose_stream",
      [](std::optional<std::uintptr_t> stream) { return std::exchange(chosen_stream, stream); },
      "stream"_a.none());
  module.def("_compiler", [] { return std::string_view(OCTAVO_COMPILER); });
  bind_probes(module);
}

}  // namespace octavo::python
