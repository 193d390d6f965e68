#include "backends/cuda/kernels/hopper/attend.h"

template octavo::cuda::Kernel octavo::cuda::hopper_kernel<576>(const AttentionLayer&);
