// Paged attention that reads keys and values where they lie. A task is one KV head for one tile of queries,
// with a query in each lane. The softmax sees all its scores before it sums any, so that no rescaling ties
// the result to where a chunk or a packed item began.
#include "kernels.h"

#define MOST_SUMS 8    // The most keys, or dimensions, whose sums are in registers at once.
#define VALUE_RUN 32   // So many values stay in the L1 cache while all their dimensions are summed.
#define KEYS_AHEAD 16  // Pages are scattered, so the processor cannot guess which keys come next.

// Arrays of vectors are [n][width], where the tile's queries fill `width` vectors.
struct work {
    int dim, key_count;
    int64_t value_distance;  // From a key to its value, in floats.
    int shared_keys, own_start;  // The keys are the offsets [0, shared_keys), then those from own_start.
    ints shared_ends[2], own_starts[2], offsets[2];
    floats *queries, *outputs, *scores;
    const float **keys;  // Padded with the last, so that loops may read past it.
};

INLINE void fetch(const float *vector, int dim) {
    for (int d = 0; d < dim; d += 16) __builtin_prefetch(vector + d);
}

INLINE void score(const struct work *work, int width, int count) {
    for (int first = 0; first < work->key_count; first += count) {
        const float *const *keys = work->keys + first;
        floats sums[MOST_SUMS][2] = {0};
        for (int i = 0; i < count; i++) fetch(keys[i + KEYS_AHEAD], work->dim);
        for (int64_t d = 0; d < work->dim; d++)
            UNROLLED for (int i = 0; i < count; i++)
                UNROLLED for (int w = 0; w < width; w++)
                    sums[i][w] = multiply_add(splat(keys[i][d]), work->queries[d * width + w], sums[i][w]);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int w = 0; w < width; w++) work->scores[(first + i) * width + w] = sums[i][w];
    }
}

// Turns vector `w` of the scores into weights, and returns their total.
INLINE floats weigh(const struct work *work, int width, int w) {
    floats *scores = work->scores + w, best = splat(-INFINITY), total = splat(0);
    ints shared_ends = work->shared_ends[w], own_starts = work->own_starts[w], offsets = work->offsets[w];
    int count = work->key_count, shared_keys = work->shared_keys, gap = work->own_start - shared_keys;
    for (int i = 0; i < count; i++) {
        int key = i < shared_keys ? i : i + gap;
        ints visible = (key < shared_ends) | ((own_starts <= key) & (key <= offsets));
        floats masked = scores[i * width] = pick(visible, scores[i * width], splat(-INFINITY));
        best = pick(masked > best, masked, best);
    }
    for (int i = 0; i < count; i++) total += scores[i * width] = exponential(scores[i * width] - best);
    return total;
}

// Adds `count` dimensions of the values [first, end) to the outputs.
INLINE void mix_dimensions(const struct work *work, int width, int first, int end, int d, int count) {
    floats sums[MOST_SUMS][2], *outputs = work->outputs + d * width;
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int w = 0; w < width; w++) sums[i][w] = outputs[i * width + w];
    for (int64_t key = first, at = work->value_distance + d; key < end; key++) {
        const float *value = work->keys[key] + at;
        __builtin_prefetch(work->keys[key + VALUE_RUN] + at);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int w = 0; w < width; w++)
                sums[i][w] = multiply_add(splat(value[i]), work->scores[key * width + w], sums[i][w]);
    }
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int w = 0; w < width; w++) outputs[i * width + w] = sums[i][w];
}

INLINE void mix(const struct work *work, int width, int count) {
    memset(work->outputs, 0, work->dim * width * sizeof(floats));
    for (int first = 0; first < work->key_count; first += VALUE_RUN) {
        int end = smaller(first + VALUE_RUN, work->key_count), d = 0;
        for (; d + count <= work->dim; d += count) mix_dimensions(work, width, first, end, d, count);
        for (; d + 4 <= work->dim; d += 4) mix_dimensions(work, width, first, end, d, 4);
        for (; d < work->dim; d += 2) mix_dimensions(work, width, first, end, d, 2);  // RoPE makes it even.
    }
}

INLINE void attend(const struct work *work, int width, int count) {
    floats totals[2];
    score(work, width, count);
    for (int w = 0; w < width; w++) totals[w] = weigh(work, width, w);
    mix(work, width, count);
    for (int d = 0; d < work->dim; d++)
        for (int w = 0; w < width; w++) work->outputs[d * width + w] /= totals[w];
}

static void list_keys(struct work *work, const struct op *op, const int32_t *table, int head, int start, int end) {
    int per_block = op->group->tokens_per_block, stride = op->group->kv_heads * work->dim;
    for (int block = start / per_block; start < end; block++) {
        const float *key = keys_at(op, table[block], start - block * per_block) + head * work->dim;
        for (int stop = smaller(end, (block + 1) * per_block); start < stop; start++, key += stride)
            work->keys[work->key_count++] = key;
    }
}

// Finds the keys that any of the tile's queries sees. Other items of a packed sequence are never touched.
static void find_keys(struct work *work, const struct op *op, struct tile tile, int head) {
    const struct group *group = op->group;
    int per_row = group->query_heads / group->kv_heads, own_start = INT32_MAX, end = 0;
    for (int lane = 0; lane < PANEL; lane++) {
        int row = (tile.first_query + smaller(lane, tile.queries - 1)) / per_row, w = lane / LANES;
        work->shared_ends[w][lane % LANES] = group->shared_ends[row];
        work->own_starts[w][lane % LANES] = group->own_starts[row];
        work->offsets[w][lane % LANES] = group->offsets[row];
        work->shared_keys = larger(work->shared_keys, group->shared_ends[row]);
        own_start = smaller(own_start, group->own_starts[row]);
        end = group->offsets[row] + 1;
    }
    work->own_start = larger(own_start, work->shared_keys);
    list_keys(work, op, group->table + tile.table_start, head, 0, work->shared_keys);
    list_keys(work, op, group->table + tile.table_start, head, work->own_start, end);
    for (int i = 0; i < VALUE_RUN; i++) work->keys[work->key_count + i] = work->keys[work->key_count - 1];
}

// Where a KV head's query lies in an array of rows.
static int64_t query_at(const struct group *group, int head, int query, int64_t row_floats) {
    int per_row = group->query_heads / group->kv_heads;
    return query / per_row * row_floats + (head * per_row + query % per_row) * group->head_dim;
}

static void attention_task(const void *job, int task, int thread) {
    const struct op *op = job;
    const struct group *group = op->group;
    struct tile tile = group->tiles[task % group->tile_count];
    int head = task / group->tile_count, dim = group->head_dim, width = divide_up(tile.queries, LANES);
    floats *scratch = (floats *)(group->scratch + thread * group->scratch_floats);
    struct work work = {
        .dim = dim,
        .value_distance = (int64_t)group->tokens_per_block * group->kv_heads * dim,
        .queries = scratch,
        .outputs = scratch + 2 * dim,
        .keys = (const float **)(scratch + 4 * dim),
    };
    find_keys(&work, op, tile, head);
    work.scores = scratch + 4 * dim + divide_up(work.key_count + VALUE_RUN, sizeof(floats) / sizeof(float *));

    memset(work.queries, 0, dim * width * sizeof(floats));
    for (int lane = 0; lane < tile.queries; lane++) {
        const float *query = (const float *)op->x + query_at(group, head, tile.first_query + lane, op->inputs);
        for (int d = 0; d < dim; d++) ((float *)work.queries)[d * width * LANES + lane] = query[d] * group->scale;
    }
    if (width == 1) attend(&work, 1, 8);
    else attend(&work, 2, 6);
    for (int lane = 0; lane < tile.queries; lane++) {
        float *out = op->out + query_at(group, head, tile.first_query + lane, op->outputs);
        for (int d = 0; d < dim; d++) out[d] = ((float *)work.outputs)[d * width * LANES + lane];
    }
}

// What one thread needs for a sequence of `keys` tokens: queries, outputs, key addresses and scores.
int64_t attention_scratch_floats(int head_dim, int keys) {
    int64_t padded = keys + VALUE_RUN;
    return (2 * head_dim + divide_up(padded, LANES) + padded) * PANEL;
}

void run_attention(struct team *team, const struct op *op) {
    team_run(team, attention_task, op, op->group->kv_heads * op->group->tile_count);
}
