// The Mamba-2 mixer, a token at a time. A task takes some channels, or one head, through all the rows of one
// span, so that their state stays in the L1 cache. A row of `x` is [gates][channels][steps].
#include "kernels.h"

#define TASK_CHANNELS 256
#define SCAN_VECTORS 4  // So many vectors of a head's inputs and outputs are in registers at once.

static int width_of(const struct mamba *group) { return group->heads * group->head_dim; }

static int channels_of(const struct mamba *group) {
    return width_of(group) + 2 * group->bundles * group->state_dim;
}

static float *history_at(const struct op *op, int span) {
    const struct mamba *group = op->mamba;
    return group->pages + group->slots[span] * group->page_floats + op->layer * group->layer_floats;
}

// A sequence's first span starts from zeros, whatever its slot holds.
static int is_first(const struct mamba *group, int span) { return !group->offsets[group->row_starts[span]]; }

static void convolution_task(const void *job, int task, int thread) {
    const struct op *op = job;
    const struct mamba *group = op->mamba;
    int span = task % group->spans, channels = channels_of(group), last = group->taps - 1;
    int first = task / group->spans * TASK_CHANNELS, end = smaller(first + TASK_CHANNELS, channels);
    const float *taps = op->weight;
    float *history = history_at(op, span);
    if (is_first(group, span))
        for (int tap = 0; tap < last; tap++)
            memset(history + tap * channels + first, 0, (end - first) * sizeof(float));

    for (int64_t row = group->row_starts[span]; row < group->row_starts[span + 1]; row++) {
        float *x = op->out + row * op->inputs + width_of(group);
        for (int i = first; i < end; i += LANES) {
            floats sum = load_some(op->bias + i, end - i);
            for (int tap = 0, at = i; tap <= last; tap++, at += channels) {
                floats input = load_some(tap < last ? history + at : x + i, end - i);
                sum = multiply_add(input, load_some(taps + at, end - i), sum);
                if (tap) store_some(history + at - channels, input, end - i);
            }
            store_some(x + i, silu(sum), end - i);
        }
    }
}

// One token's part in one head.
struct token {
    const float *gates, *inputs, *writes, *reads;
    float *outputs;
    float step, decay, skip;
};

// Advances `dims` dimensions of the state, from `d` on, in `count` vectors.
INLINE void advance(const struct mamba *group, struct token token, float *state, int d, int dims, int count) {
    floats inputs[SCAN_VECTORS], sums[SCAN_VECTORS];
    UNROLLED for (int i = 0; i < count; i++) {
        floats input = load_some(token.inputs + d + i * LANES, dims - i * LANES);
        inputs[i] = input * token.step;
        sums[i] = input * token.skip;
    }
    state += d;
    for (int n = 0, end = group->state_dim, stride = group->head_dim; n < end; n++, state += stride) {
        floats write = splat(token.writes[n]), read = splat(token.reads[n]);
        UNROLLED for (int i = 0; i < count; i++) {
            floats kept = load_some(state + i * LANES, dims - i * LANES) * token.decay;
            floats value = multiply_add(write, inputs[i], kept);
            store_some(state + i * LANES, value, dims - i * LANES);
            sums[i] = multiply_add(read, value, sums[i]);
        }
    }
    UNROLLED for (int i = 0; i < count; i++) {
        floats gate = silu(load_some(token.gates + d + i * LANES, dims - i * LANES));
        store_some(token.outputs + d + i * LANES, sums[i] * gate, dims - i * LANES);
    }
}

static struct token token_at(const struct op *op, int64_t row, int head) {
    const struct mamba *group = op->mamba;
    int width = width_of(group), column = head * group->head_dim;
    const float *x = (const float *)op->x + row * op->inputs, *constants = (const float *)op->weight + head;
    const float *writes = x + 2 * width + head / (group->heads / group->bundles) * group->state_dim;
    float step = x[width + channels_of(group) + head] + constants[0];
    if (step < 20) step = log1pf(expf(step));  // Above that, softplus changes nothing in float32.
    step = step < group->least_step ? group->least_step : step > group->most_step ? group->most_step : step;
    return (struct token){
        .gates = x + column,
        .inputs = x + width + column,
        .writes = writes,
        .reads = writes + group->bundles * group->state_dim,
        .outputs = op->out + row * width + column,
        .step = step,
        .decay = exponential(splat(step * constants[group->heads]))[0],
        .skip = constants[2 * group->heads],
    };
}

static void scan_task(const void *job, int task, int thread) {
    const struct op *op = job;
    const struct mamba *group = op->mamba;
    int span = task / group->heads, head = task % group->heads, dim = group->head_dim;
    int64_t size = group->state_dim * dim;
    float *state = history_at(op, span) + (group->taps - 1) * channels_of(group) + head * size;
    if (is_first(group, span)) memset(state, 0, size * sizeof(float));

    for (int row = group->row_starts[span]; row < group->row_starts[span + 1]; row++) {
        struct token token = token_at(op, row, head);
        int d = 0;
        for (; d + SCAN_VECTORS * LANES <= dim; d += SCAN_VECTORS * LANES)
            advance(group, token, state, d, SCAN_VECTORS * LANES, SCAN_VECTORS);
        for (; d < dim; d += LANES) advance(group, token, state, d, dim - d, 1);
    }
}

void run_mamba(struct team *team, const struct op *op) {
    const struct mamba *group = op->mamba;
    if (op->kind == SCAN) team_run(team, scan_task, op, group->spans * group->heads);
    else team_run(team, convolution_task, op, group->spans * divide_up(channels_of(group), TASK_CHANNELS));
}
