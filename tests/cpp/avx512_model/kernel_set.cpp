// In the model's program, the modelled kernels take the portable path's name. The linker then
// leaves that path out, and the library needs no way to select them.

#include "backends/cpu/kernels.h"
#include "backends/cpu/linear_kernels.h"
#include "backends/cpu/rowwise_kernels.h"

namespace octavo::cpu {

namespace model {
extern const KernelSet kKernelSet;
extern const LinearKernels kLinear;
extern const RowwiseKernels kRowwise;
}  // namespace model

namespace portable {
extern const KernelSet kKernelSet = model::kKernelSet;
extern const LinearKernels kLinear = model::kLinear;
extern const RowwiseKernels kRowwise = model::kRowwise;
}  // namespace portable

}  // namespace octavo::cpu
