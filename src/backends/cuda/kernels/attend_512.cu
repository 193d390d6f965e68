#include "backends/cuda/kernels/attend.h"

template octavo::cuda::Kernel octavo::cuda::attend_kernel<512>(const AttentionLayer&);
