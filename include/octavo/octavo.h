// The whole C++ API.
#pragma once

#include "octavo/attention.h"
#include "octavo/batch.h"
#include "octavo/block_pool.h"
#include "octavo/cache_layout.h"
#include "octavo/description.h"
#include "octavo/indexer.h"
#include "octavo/kv_format.h"
#include "octavo/limits.h"
#include "octavo/mla.h"
#include "octavo/plan.h"
#include "octavo/runtime.h"
#include "octavo/shard.h"
#include "octavo/spec.h"
#include "octavo/tensor.h"
#include "octavo/variant.h"
