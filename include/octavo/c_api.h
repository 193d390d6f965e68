// Octavo for C, and for languages that call C. Link with liboctavo_c.
//
// Make a plan once, bind it once per step, and append and run once per layer. Names are those of
// the C++ headers beside this one, which give each operation's arithmetic and rules in full.
//
// * A struct that starts with `size` may gain fields at its end. Zero it, and set `size` to its
//   sizeof. A field that is 0 is absent, off or at its default.
// * Every number in a struct has 64 bits, flags and dtypes too.
// * A function that can fail returns a status. It checks its arguments before it writes.
// * Octavo keeps no pointer after a call, except for the two that octavo_bind names.
#ifndef OCTAVO_C_API_H
#define OCTAVO_C_API_H
// NOLINTBEGIN(modernize-*)

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors ----

/// Later versions may add codes. Any but OCTAVO_OK is a failure.
typedef int32_t octavo_status;
enum {
  OCTAVO_OK = 0,
  OCTAVO_INVALID_ARGUMENT = 1,
  OCTAVO_WRONG_DTYPE = 2,
  OCTAVO_OUT_OF_MEMORY = 3,
  OCTAVO_POOL_FULL = 4,     ///< The call may succeed once another request is freed.
  OCTAVO_RUNTIME_ERROR = 5  ///< Any other failure, such as one of CUDA.
};

/// The message of this thread's last failure, or "". The next failure overwrites it.
const char* octavo_last_error(void);

/// The library's version, such as "0.1.0".
const char* octavo_version(void);

// ---- Arrays, threads and streams ----

enum {
  OCTAVO_FLOAT32 = 1,
  OCTAVO_BFLOAT16 = 2,
  OCTAVO_FLOAT16 = 3,
  OCTAVO_INT32 = 4,
  OCTAVO_INT64 = 5,
  OCTAVO_UINT8 = 6,
  OCTAVO_BOOL = 7,
  OCTAVO_FLOAT8_E4M3 = 8
};

enum { OCTAVO_CPU = 0, OCTAVO_CUDA = 1 };

typedef struct octavo_device {
  int64_t kind;  ///< OCTAVO_CPU or OCTAVO_CUDA.
  int64_t index;
} octavo_device;

/// A view of the caller's memory. One that is all zeros is absent.
typedef struct octavo_array {
  void* data;
  int64_t dtype;
  int64_t rank;
  int64_t shape[4];
  int64_t strided;     ///< If 0, the array is contiguous and row-major, and `strides` must be 0.
  int64_t strides[4];  ///< In elements, not bytes.
  octavo_device device;
} octavo_array;

/// Calls `work(task, i)` once for each i below `count`, in any order and on any threads, and
/// returns when all of those calls have returned. No call waits for another.
typedef void (*octavo_executor)(void* user, int64_t count, void (*work)(void* task, int64_t i),
                                void* task);

/// Where a call runs. In place of a context, NULL means OpenMP's threads and the default stream.
typedef struct octavo_context {
  size_t size;
  int64_t threads;           ///< How many threads of the CPU to use. An executor needs it.
  octavo_executor executor;  ///< The caller's thread pool, in place of OpenMP's.
  void* user;                ///< The executor's first argument.
  void* stream;              ///< A cudaStream_t. Calls put their work there, and do not wait.
} octavo_context;

// ---- Once: plan ----

/// A kind of layer, its limits, and the step that was bound last. One thread at a time may use it.
typedef struct octavo_plan octavo_plan;

/// The largest step. Limits fix the size of the scratch, and never change a result's bits.
typedef struct octavo_limits {
  size_t size;
  int64_t max_tokens;
  int64_t max_seqs;
  int64_t max_kv_len;   ///< For attention, MLA and the indexer.
  int64_t num_blocks;   ///< For the same: page ids are below it.
  int64_t num_slots;    ///< For the recurrent layers: state slots are below it.
  int64_t max_threads;  ///< By default, the threads of the context that the plan is made with.
  octavo_device device;
} octavo_limits;

/// For context parallelism: runs of `interleave` positions go to the `world` ranks in turn.
typedef struct octavo_shard {
  int64_t rank;
  int64_t world;
  int64_t interleave;
} octavo_shard;

typedef struct octavo_attention_spec {
  size_t size;
  int64_t q_heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t v_head_dim;  ///< By default, head_dim.
  int64_t block_size;
  int64_t dtype;
  const char* kv_format;  ///< Such as "fp8_e4m3". By default, the caches hold `dtype`.
  int64_t window;         ///< A query sees only this many positions up to its own, which counts.
  int64_t window_ahead;   ///< Likewise from its own position on, where it is not causal.
  int64_t chunk;
  int64_t chunk_lookback;
  int64_t clamp_ranges;
  double softcap;
  int64_t topk;              ///< Makes it sparse: a token's list has up to this many entries.
  int64_t index_block_size;  ///< An entry is a block of this many positions.
  octavo_shard shard;
} octavo_attention_spec;

typedef struct octavo_mla_spec {
  size_t size;
  int64_t heads;
  int64_t head_dim;  ///< The latent's channels plus the rope's, such as 576.
  int64_t v_dim;     ///< The latent's channels, such as 512.
  int64_t block_size;
  int64_t dtype;
  const char* kv_format;
  int64_t window;
  int64_t topk;
  int64_t compress_ratio;  ///< An extra cache has one key for each group of this many positions.
  int64_t extra_topk;      ///< A token's list of extra keys has up to this many entries.
  octavo_shard shard;
} octavo_mla_spec;

typedef struct octavo_indexer_spec {
  size_t size;
  int64_t heads;
  int64_t head_dim;
  int64_t block_size;
  int64_t dtype;
  int64_t topk;
  int64_t compress_ratio;    ///< The cache has one key for each group of this many positions.
  int64_t tail;              ///< Whether a list has one more entry, for the unfinished group.
  int64_t index_block_size;  ///< Each head chooses its own blocks of this many positions.
  int64_t local_blocks;      ///< Of those, this many are the last that the token sees.
} octavo_indexer_spec;

typedef struct octavo_gated_delta_spec {
  size_t size;
  int64_t k_heads;
  int64_t v_heads;
  int64_t k_dim;
  int64_t v_dim;
  int64_t dtype;
  int64_t normalize_qk;
} octavo_gated_delta_spec;

typedef struct octavo_mamba2_spec {
  size_t size;
  int64_t heads;
  int64_t groups;
  int64_t head_dim;
  int64_t state_dim;
  int64_t dtype;
} octavo_mamba2_spec;

typedef struct octavo_conv1d_spec {
  size_t size;
  int64_t channels;
  int64_t width;
  int64_t dtype;
  const char* activation;  ///< "silu", or NULL for none.
} octavo_conv1d_spec;

/// Each sets `*plan` to a new plan, or to NULL if it fails.
octavo_status octavo_plan_attention(const octavo_attention_spec* spec, const octavo_limits* limits,
                                    const octavo_context* context, octavo_plan** plan);
octavo_status octavo_plan_mla(const octavo_mla_spec* spec, const octavo_limits* limits,
                              const octavo_context* context, octavo_plan** plan);
octavo_status octavo_plan_indexer(const octavo_indexer_spec* spec, const octavo_limits* limits,
                                  const octavo_context* context, octavo_plan** plan);
octavo_status octavo_plan_gated_delta(const octavo_gated_delta_spec* spec,
                                      const octavo_limits* limits, const octavo_context* context,
                                      octavo_plan** plan);
octavo_status octavo_plan_mamba2(const octavo_mamba2_spec* spec, const octavo_limits* limits,
                                 const octavo_context* context, octavo_plan** plan);
octavo_status octavo_plan_conv1d(const octavo_conv1d_spec* spec, const octavo_limits* limits,
                                 const octavo_context* context, octavo_plan** plan);

/// Does nothing with NULL.
void octavo_plan_destroy(octavo_plan* plan);

/// What the caller must allocate. A field that does not apply to the plan is 0.
typedef struct octavo_plan_info {
  size_t size;
  int64_t scratch_bytes;
  int64_t cache_dtype;
  int64_t row_size;    ///< The last size of k_cache, or of the only cache.
  int64_t v_row_size;  ///< The last size of v_cache.
} octavo_plan_info;

octavo_status octavo_plan_get_info(const octavo_plan* plan, octavo_plan_info* info);

// ---- Once per step: bind ----

/// The sequences of a step, whose tokens lie back to back. A sequence with a query_len of 0 is
/// padding, and so are the rows after the last token. Lengths, pages and slots are int32 or int64.
typedef struct octavo_batch {
  size_t size;
  octavo_array query_lens;  ///< [seqs]

  // For attention, MLA and the indexer. Only the first two are required.
  octavo_array kv_lens;      ///< [seqs], with this step's keys.
  octavo_array block_table;  ///< [seqs, max_blocks]
  octavo_array causal;       ///< [seqs] flags, or on the CPU [1] for all. By default, true.
  octavo_array ranges;       ///< [seqs, max_ranges, 2]: spans whose queries see the whole span.
  octavo_array parents;      ///< [tokens], for draft trees.
  octavo_array q_starts;     ///< [seqs]: the first query's position, if not kv_len - query_len.
  octavo_array kv_starts;    ///< [seqs]: the first key that is not padding.

  // For the recurrent layers. Only the first is required.
  octavo_array state_slots;  ///< [seqs]: the slot that a sequence starts from.
  octavo_array has_state;    ///< As `causal`. Where it is false, the state starts as zeros.
  octavo_array save_slots;   ///< [tokens]: the slot for the state after each token, or -1.
} octavo_batch;

/// Checks a step, and writes its schedule into `scratch`, which may have any alignment.
///
/// The scratch and the block table's memory must stay unchanged until the step's last call has
/// finished. After a failure, the plan holds no step.
octavo_status octavo_bind(octavo_plan* plan, void* scratch, int64_t scratch_bytes,
                          const octavo_batch* batch, const octavo_context* context);

/// Waits for a GPU's stream, and fails if a kernel has skipped a sequence with bad metadata since
/// octavo_bind. On the CPU, octavo_bind itself refuses such a step.
octavo_status octavo_check(const octavo_plan* plan, const octavo_context* context);

// ---- Once per layer: append and run ----
// On the CPU these allocate nothing, and neither does octavo_bind. Arrays in braces are optional.

/// MLA and the indexer have one cache, and no axis of KV heads. They take k, k_cache and slots.
typedef struct octavo_append_args {
  size_t size;
  octavo_array k;        ///< [tokens, kv_heads, head_dim]
  octavo_array v;        ///< [tokens, kv_heads, v_head_dim]
  octavo_array k_cache;  ///< [blocks, block_size, kv_heads, row_size], written.
  octavo_array v_cache;  ///< [blocks, block_size, kv_heads, v_row_size], written.
  octavo_array k_scale;  ///< {[kv_heads] or [1]} float32: a key is the stored one times this.
  octavo_array v_scale;  ///< Likewise.
  /// {[tokens]}: `page * block_size + row` for each token, or -1. With these, no step need be
  /// bound, and the cache may have any block size, as MLA's extra cache may.
  octavo_array slots;
} octavo_append_args;

/// Stores the step's keys and values at the last query_len positions of each sequence.
octavo_status octavo_append(const octavo_plan* plan, const octavo_append_args* args,
                            const octavo_context* context);

typedef struct octavo_attention_args {
  size_t size;
  octavo_array q;             ///< [tokens, q_heads, head_dim]
  octavo_array k_cache;       ///< As for octavo_append.
  octavo_array v_cache;       ///< Likewise.
  octavo_array out;           ///< [tokens, q_heads, v_head_dim], written.
  octavo_array lse;           ///< {[tokens, q_heads]} float32, written.
  double scale;               ///< By default, 1 / sqrt(head_dim).
  octavo_array k_scale;       ///< As for octavo_append.
  octavo_array v_scale;       ///< Likewise.
  octavo_array sinks;         ///< {[q_heads]} float32
  octavo_array alibi_slopes;  ///< {[q_heads]} float32
  octavo_array indices;       ///< With a topk: [tokens, topk] or [tokens, kv_heads, topk].
} octavo_attention_args;

typedef struct octavo_mla_args {
  size_t size;
  octavo_array q;                  ///< [tokens, heads, head_dim]
  octavo_array kv_cache;           ///< [blocks, block_size, row_size]
  octavo_array out;                ///< [tokens, heads, v_dim], written.
  octavo_array lse;                ///< {[tokens, heads]} float32, written.
  double scale;                    ///< Required.
  octavo_array sinks;              ///< {[heads]} float32
  octavo_array indices;            ///< With a topk: [tokens, topk].
  octavo_array extra_kv_cache;     ///< With extra keys: [blocks, any block size, row_size].
  octavo_array extra_block_table;  ///< With extra keys: [seqs, max_blocks].
  octavo_array extra_indices;      ///< With an extra_topk: [tokens, extra_topk].
} octavo_mla_args;

typedef struct octavo_indexer_args {
  size_t size;
  octavo_array q;        ///< [tokens, heads, head_dim]
  octavo_array weights;  ///< {[tokens, heads]}
  octavo_array k_cache;  ///< [blocks, block_size, head_dim]
  /// [tokens, topk + tail] int32, or with an index_block_size [tokens, heads, topk], written.
  octavo_array out;
} octavo_indexer_args;

typedef struct octavo_gated_delta_args {
  size_t size;
  octavo_array q;      ///< [tokens, k_heads, k_dim]
  octavo_array k;      ///< [tokens, k_heads, k_dim]
  octavo_array v;      ///< [tokens, v_heads, v_dim]
  octavo_array g;      ///< The log decay: [tokens, v_heads] or [tokens, v_heads, k_dim].
  octavo_array beta;   ///< [tokens, v_heads]
  octavo_array state;  ///< [slots, v_heads, k_dim, v_dim] float32, updated.
  octavo_array out;    ///< Shaped like v, written.
  double scale;        ///< By default, 1 / sqrt(k_dim).
} octavo_gated_delta_args;

typedef struct octavo_mamba2_args {
  size_t size;
  octavo_array x;      ///< [tokens, heads, head_dim]
  octavo_array dt;     ///< [tokens, heads], after the softplus.
  octavo_array A;      ///< [heads], negative.
  octavo_array B;      ///< [tokens, groups, state_dim]
  octavo_array C;      ///< [tokens, groups, state_dim]
  octavo_array D;      ///< {[heads]}
  octavo_array state;  ///< [slots, heads, head_dim, state_dim] float32, updated.
  octavo_array out;    ///< Shaped like x, written.
} octavo_mamba2_args;

typedef struct octavo_conv1d_args {
  size_t size;
  octavo_array x;       ///< [tokens, channels]
  octavo_array weight;  ///< [channels, width]
  octavo_array bias;    ///< {[channels]}
  octavo_array state;   ///< [slots, width - 1, channels], updated.
  octavo_array out;     ///< Shaped like x, written.
} octavo_conv1d_args;

/// Each runs the bound step, and takes a plan of its own kind.
octavo_status octavo_run_attention(const octavo_plan* plan, const octavo_attention_args* args,
                                   const octavo_context* context);
octavo_status octavo_run_mla(const octavo_plan* plan, const octavo_mla_args* args,
                             const octavo_context* context);
octavo_status octavo_run_indexer(const octavo_plan* plan, const octavo_indexer_args* args,
                                 const octavo_context* context);
octavo_status octavo_run_gated_delta(const octavo_plan* plan, const octavo_gated_delta_args* args,
                                     const octavo_context* context);
octavo_status octavo_run_mamba2(const octavo_plan* plan, const octavo_mamba2_args* args,
                                const octavo_context* context);
octavo_status octavo_run_conv1d(const octavo_plan* plan, const octavo_conv1d_args* args,
                                const octavo_context* context);

// ---- Without a plan ----

typedef struct octavo_linear_args {
  size_t size;
  octavo_array x;       ///< [rows, in]
  octavo_array weight;  ///< [out, in]
  octavo_array bias;    ///< {[out]}
  octavo_array out;     ///< [rows, out], written.
} octavo_linear_args;

/// `out = x weight^T + bias`, on the CPU.
octavo_status octavo_linear(const octavo_linear_args* args, const octavo_context* context);

typedef struct octavo_merge_args {
  size_t size;
  int64_t parts;
  const octavo_array* outs;  ///< For each part, [tokens, heads, dim].
  const octavo_array* lses;  ///< For each part, [tokens, heads] float32.
  octavo_array out;          ///< [tokens, heads, dim], written.
  octavo_array lse;          ///< [tokens, heads] float32, written.
} octavo_merge_args;

/// Joins results over disjoint sets of keys into the result over their union.
octavo_status octavo_merge_states(const octavo_merge_args* args, const octavo_context* context);

// ---- The block pool ----

/// Hands pages and state slots out to requests. A request is any integer of the caller's choice.
/// A call that is refused changes nothing. One thread at a time may use a pool.
typedef struct octavo_pool octavo_pool;

typedef struct octavo_pool_spec {
  size_t size;
  int64_t kv_blocks;
  int64_t kv_block_size;
  int64_t kernel_block_size;  ///< The tokens of a page: a divisor of kv_block_size, by default all.
  int64_t shared;             ///< Whether other layers cut the same memory into KV blocks.
  int64_t prefix_cache;       ///< Whether full blocks are kept for later requests.
  int64_t window;             ///< How many keys a query sees, its own included.
  int64_t state_slots;        ///< The size of a hybrid model's pool of states.
  int64_t speculate;          ///< The most draft tokens between two commits.
} octavo_pool_spec;

/// Sets `*pool` to a new pool, or to NULL if it fails.
octavo_status octavo_pool_create(const octavo_pool_spec* spec, octavo_pool** pool);

/// Does nothing with NULL.
void octavo_pool_destroy(octavo_pool* pool);

typedef struct octavo_pool_info {
  size_t size;
  int64_t kernel_blocks;  ///< The pages to allocate.
  int64_t live_blocks;    ///< The pages that requests may own: a plan's num_blocks.
  int64_t pad_block;      ///< The page that fills the unused entries of a table.
  int64_t free_blocks;    ///< The KV blocks that no request holds, cached ones included.
  int64_t free_state_slots;
} octavo_pool_info;

octavo_status octavo_pool_get_info(const octavo_pool* pool, octavo_pool_info* info);

typedef struct octavo_prompt {
  size_t size;
  const int64_t* tokens;
  int64_t num_tokens;
  const void* salt;  ///< Prompts with different salts share no block. NULL is a salt of its own.
  int64_t salt_bytes;
} octavo_prompt;

/// Finds the longest cached prefix, of at most `limit` tokens, that all of a model's pools can
/// resume from. It changes nothing. For no limit, pass INT64_MAX.
octavo_status octavo_pool_lookup(octavo_pool* const* pools, int64_t num_pools,
                                 const octavo_prompt* prompt, int64_t limit, int64_t* cached);

/// Registers a request. Its first `*cached` tokens, at most `limit`, count as committed.
octavo_status octavo_pool_admit(octavo_pool* pool, int64_t request, const octavo_prompt* prompt,
                                int64_t limit, int64_t* cached);

/// What the caller must copy, in every layer, before the parent or the child of a fork steps again.
typedef struct octavo_fork_copies {
  size_t size;
  int64_t pages;  ///< How many consecutive pages.
  int64_t from_page;
  int64_t to_page;
  int64_t states;  ///< 0 or 1.
  int64_t from_slot;
  int64_t to_slot;
} octavo_fork_copies;

/// Registers `child` with the parent's committed tokens, or returns OCTAVO_POOL_FULL.
octavo_status octavo_pool_fork(octavo_pool* pool, int64_t parent, int64_t child,
                               octavo_fork_copies* copies);

/// Makes room for n tokens after the committed ones, or returns OCTAVO_POOL_FULL.
octavo_status octavo_pool_reserve(octavo_pool* pool, int64_t request, int64_t n);

/// Writes a block table of [seqs, columns]: each request's pages, and then the pad block.
octavo_status octavo_pool_table(const octavo_pool* pool, const int64_t* requests, int64_t seqs,
                                int64_t columns, int32_t* table);

/// Writes a step's state_slots and has_state, each [seqs], and its save_slots, [sum(query_lens)].
/// `drafts` is NULL, or [seqs]: how many of a sequence's last tokens may be rejected.
octavo_status octavo_pool_state_step(octavo_pool* pool, const int64_t* requests, int64_t seqs,
                                     const int64_t* query_lens, const int64_t* drafts,
                                     int32_t* state_slots, uint8_t* has_state, int32_t* save_slots);

/// Records that these tokens follow the committed ones. Every layer must have stored them.
octavo_status octavo_pool_commit(octavo_pool* pool, int64_t request, const int64_t* tokens,
                                 int64_t num_tokens);

/// Keeps at most the first n committed tokens. The caller computes those after `*kept` again.
octavo_status octavo_pool_truncate(octavo_pool* pool, int64_t request, int64_t n, int64_t* kept);

/// Takes back the blocks that lie wholly before position n, which a window has left behind.
octavo_status octavo_pool_release_before(octavo_pool* pool, int64_t request, int64_t n);

/// Forgets a request, and takes back its blocks and slots.
octavo_status octavo_pool_free_request(octavo_pool* pool, int64_t request);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*)
#endif  // OCTAVO_C_API_H
