#include "backends/cpu/dispatch.h"

#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#ifdef OCTAVO_HAS_AVX2
#include <cpuid.h>
#endif
#ifdef OCTAVO_HAS_NEON_BF16
#include <sys/auxv.h>
#endif

#include "octavo/runtime.h"

namespace octavo::cpu {

// The files of isa/ define these once for each instruction set. A bf16 one has no recurrent
// or row-wise kernels, and takes those of its plain twin.
#define OCTAVO_DECLARE_ISA(name)            \
  namespace name {                          \
  extern const KernelSet kKernelSet;        \
  extern const RecurrentKernels kRecurrent; \
  extern const LinearKernels kLinear;       \
  extern const RowwiseKernels kRowwise;     \
  extern const Probes kProbes;              \
  }
OCTAVO_DECLARE_ISA(portable)
OCTAVO_DECLARE_ISA(avx2)
OCTAVO_DECLARE_ISA(avx512)
OCTAVO_DECLARE_ISA(avx512_bf16)
OCTAVO_DECLARE_ISA(neon)
OCTAVO_DECLARE_ISA(neon_bf16)
#define OCTAVO_TABLES(name, plain) \
  #name, &name::kKernelSet, &plain::kRecurrent, &name::kLinear, &plain::kRowwise, &name::kProbes

namespace {

struct Isa {
  std::string_view name;
  const KernelSet* kernels;
  const RecurrentKernels* recurrent;
  const LinearKernels* linear;
  const RowwiseKernels* rowwise;
  const Probes* probes;
  bool supported;
  bool opt_in = false;
};

// From the weakest to the strongest. docs/cpu.md says why each opt-in path is one.
std::vector<Isa> built_isas() {
  std::vector<Isa> isas = {{OCTAVO_TABLES(portable, portable), true}};
#ifdef OCTAVO_HAS_AVX2
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C) != 0;
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  isas.push_back({OCTAVO_TABLES(avx2, avx2), has_avx2});
  isas.push_back({OCTAVO_TABLES(avx512, avx512), has_avx512});
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16") &&
                        __builtin_cpu_supports("avx512vnni") &&
                        __builtin_cpu_supports("avx512vbmi");
  isas.push_back({OCTAVO_TABLES(avx512_bf16, avx512), has_bf16, !__builtin_cpu_is("amd")});
#endif
#ifdef OCTAVO_HAS_NEON
  isas.push_back({OCTAVO_TABLES(neon, neon), true});
#endif
#ifdef OCTAVO_HAS_NEON_BF16
  isas.push_back({OCTAVO_TABLES(neon_bf16, neon), (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0, true});
#endif
  return isas;
}

Isa choose_isa() {
  const char* variable = std::getenv("OCTAVO_ISA");  // NOLINT(concurrency-mt-unsafe)
  std::string_view cap = variable != nullptr ? variable : "";
  if (cap == "amx") cap = "avx512_bf16";
  const std::vector<Isa> isas = built_isas();
  Isa best = isas.front();
  std::string names;
  for (const Isa& isa : isas) {
    if (isa.supported && (!isa.opt_in || isa.name == cap)) best = isa;
    if (isa.name == cap) return best;
    names += (names.empty() ? "" : ", ") + std::string(isa.name);
  }
  if (!cap.empty()) Check("cpu_isa").fail("OCTAVO_ISA is '", cap, "', but must be one of ", names);
  return best;
}

const Isa& chosen_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace

const KernelSet& kernel_set() { return *chosen_isa().kernels; }
const RecurrentKernels& recurrent_kernels() { return *chosen_isa().recurrent; }
const LinearKernels& linear_kernels() { return *chosen_isa().linear; }
const RowwiseKernels& rowwise_kernels() { return *chosen_isa().rowwise; }
const Probes& probes() { return *chosen_isa().probes; }

void require_format(const Check& check, KvFormat format) {
  if (kernels_for(DType::kFloat32, format).write_key == nullptr)
    check.fail("the CPU does not support the kv_format '", detail::format_of(format).name, "'");
}

}  // namespace octavo::cpu

std::string_view octavo::cpu_isa() { return cpu::chosen_isa().name; }
