// Prefills two requests and then decodes both, over an FP8 cache. It prints the bits of each step's
// outputs as a checksum, which decode_loop.py beside it matches.
#include <octavo/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { SEQS = 2, ROWS = 64, Q_HEADS = 4, KV_HEADS = 2, DIM = 64, PAGE = 16, COLUMNS = 4 };

static void must(octavo_status status) {
  if (status == OCTAVO_OK) return;
  fprintf(stderr, "%s\n", octavo_last_error());
  exit(1);
}

static octavo_array rows(float* data, int64_t heads) {
  return (octavo_array){
      .data = data, .dtype = OCTAVO_FLOAT32, .rank = 3, .shape = {ROWS, heads, DIM}};
}

// Stands in for a model's projection.
static void project(float* x, int heads, int seed) {
  for (int i = 0; i < ROWS * heads * DIM; ++i) x[i] = (float)((i * 37 + seed) % 101 - 50) / 32;
}

int main(void) {
  // Once: the pool, the plan, its scratch and the caches.
  octavo_pool* pool;
  const octavo_pool_spec blocks = {.size = sizeof blocks, .kv_blocks = 8, .kv_block_size = PAGE};
  octavo_pool_info pages = {.size = sizeof pages};
  must(octavo_pool_create(&blocks, &pool));
  must(octavo_pool_get_info(pool, &pages));

  octavo_plan* plan;
  const octavo_attention_spec spec = {.size = sizeof spec,
                                      .q_heads = Q_HEADS,
                                      .kv_heads = KV_HEADS,
                                      .head_dim = DIM,
                                      .block_size = PAGE,
                                      .dtype = OCTAVO_FLOAT32,
                                      .kv_format = "fp8_e4m3"};
  const octavo_limits limits = {.size = sizeof limits,
                                .max_tokens = ROWS,
                                .max_seqs = SEQS,
                                .max_kv_len = COLUMNS * PAGE,
                                .num_blocks = pages.live_blocks};
  octavo_plan_info info = {.size = sizeof info};
  must(octavo_plan_attention(&spec, &limits, NULL, &plan));
  must(octavo_plan_get_info(plan, &info));

  void* scratch = malloc((size_t)info.scratch_bytes);
  octavo_array k_cache = {.dtype = info.cache_dtype,
                          .rank = 4,
                          .shape = {pages.kernel_blocks, PAGE, KV_HEADS, info.row_size}};
  octavo_array v_cache = k_cache;
  const size_t cache_bytes = (size_t)(pages.kernel_blocks * PAGE * KV_HEADS * info.row_size);
  k_cache.data = malloc(cache_bytes);
  v_cache.data = malloc(cache_bytes);
  static float q[ROWS * Q_HEADS * DIM], k[ROWS * KV_HEADS * DIM], v[ROWS * KV_HEADS * DIM];
  static float out[ROWS * Q_HEADS * DIM];

  const int64_t requests[SEQS] = {0, 1}, tokens[ROWS] = {0};
  int64_t query_lens[SEQS] = {5, 31}, kv_lens[SEQS];
  int32_t table[SEQS][COLUMNS];
  for (int i = 0; i < SEQS; ++i) {
    const octavo_prompt prompt = {
        .size = sizeof prompt, .tokens = tokens, .num_tokens = query_lens[i]};
    must(octavo_pool_admit(pool, requests[i], &prompt, INT64_MAX, &kv_lens[i]));
    query_lens[i] -= kv_lens[i];  // With a prefix cache, some tokens may be there already.
  }

  for (int step = 0; step < 4; ++step) {
    // Once per step: pages for the new tokens, and the schedule.
    for (int i = 0; i < SEQS; ++i) {
      must(octavo_pool_reserve(pool, requests[i], query_lens[i]));
      kv_lens[i] += query_lens[i];
    }
    must(octavo_pool_table(pool, requests, SEQS, COLUMNS, &table[0][0]));
    const octavo_batch batch = {
        .size = sizeof batch,
        .query_lens = {.data = query_lens, .dtype = OCTAVO_INT64, .rank = 1, .shape = {SEQS}},
        .kv_lens = {.data = kv_lens, .dtype = OCTAVO_INT64, .rank = 1, .shape = {SEQS}},
        .block_table = {.data = table, .dtype = OCTAVO_INT32, .rank = 2, .shape = {SEQS, COLUMNS}}};
    must(octavo_bind(plan, scratch, info.scratch_bytes, &batch, NULL));

    // Once per layer.
    project(q, Q_HEADS, step);
    project(k, KV_HEADS, step + 10);
    project(v, KV_HEADS, step + 20);
    const octavo_append_args append = {.size = sizeof append,
                                       .k = rows(k, KV_HEADS),
                                       .v = rows(v, KV_HEADS),
                                       .k_cache = k_cache,
                                       .v_cache = v_cache};
    const octavo_attention_args run = {.size = sizeof run,
                                       .q = rows(q, Q_HEADS),
                                       .k_cache = k_cache,
                                       .v_cache = v_cache,
                                       .out = rows(out, Q_HEADS)};
    must(octavo_append(plan, &append, NULL));
    must(octavo_run_attention(plan, &run, NULL));

    uint32_t checksum = 0;
    for (size_t i = 0; i < sizeof out; ++i) checksum = checksum * 31 + ((unsigned char*)out)[i];
    printf("step %d: first output %.6f, checksum %lu\n", step, out[0], (unsigned long)checksum);
    for (int i = 0; i < SEQS; ++i) {
      must(octavo_pool_commit(pool, requests[i], tokens, query_lens[i]));
      query_lens[i] = 1;  // A model would sample the next token here.
    }
  }

  free(k_cache.data);
  free(v_cache.data);
  free(scratch);
  octavo_plan_destroy(plan);
  octavo_pool_destroy(pool);
}
