/* Marginal contributions on a surrogate, for Monte Carlo Shapley values: the arithmetic that C and CUDA share.
 *
 * The concepts join the coalition one by one in the order of a random permutation, and each is credited with the
 * change in value. Every surrogate has one layer of hidden units that is linear in the coalition, so adding a concept
 * costs one row of additions, not a matrix product:
 *
 *     hidden = hidden_bias + Σ hidden_weights[concept]
 *     logits = output_bias + activation(hidden) · output_weights
 *
 * One permutation is shared by 32 lanes: a warp's threads on the GPU, and a vectorized loop on the CPU. `width` and
 * `output_count` are padded to a multiple of 32, unless `output_count` is 1. */
#ifndef SIDELIGHT_PERMUTATIONS_H
#define SIDELIGHT_PERMUTATIONS_H

#include "random.h"

#define SL_LANE_COUNT 32
#ifdef __CUDACC__
#define SL_LANES_PER_THREAD 1
#define SL_FIRST_LANE ((int)threadIdx.x)
#define SL_SYNC_LANES() __syncwarp()
#else
#define SL_LANES_PER_THREAD SL_LANE_COUNT
#define SL_FIRST_LANE 0
#define SL_SYNC_LANES()
#endif
/* Loop i over this thread's elements of [0, count). `lane` is the index among this thread's lanes. */
#define SL_FOR_EACH(i, count) \
    for (int base = SL_FIRST_LANE; base < (count); base += SL_LANE_COUNT) \
        for (int lane = 0, i = base; lane < SL_LANES_PER_THREAD; lane++, i++)

/* In the order of `Activation` and `Link` in sdk/kernels/permutations.py. */
enum { SL_NONE, SL_TANH, SL_RELU, SL_SIGMOID, SL_DECAY /* exp(−x): the Gaussian process's kernel */ };
enum { SL_IDENTITY_LINK, SL_SIGMOID_LINK, SL_SOFTMAX_LINK };

enum { SL_SUM, SL_MAX };

typedef struct {
    const float *hidden_bias;      /* [width] */
    const float *hidden_weights;   /* [concept_count][width] */
    const float *output_weights;   /* [width][output_count]; null if the hidden units are the logits */
    const float *output_bias;      /* [output_count] */
    const float *pairwise_weights; /* [concept_count][concept_count] or null; added to a single output, and linear on
                                      the diagonal */
    sl_u64 seed;
    int concept_count, width, output_count, activation, link, target;
} sl_surrogate;

/* exp(x) to a relative error of 2e-7, in operations that vectorize and that round identically on all hardware:
 * x = exponent · ln 2 + r, with ln 2 split into two floats, and a Taylor polynomial for exp(r). */
SL_SHARED float sl_exp(float x) {
    x = x < -80 ? -80 : x > 80 ? 80 : x; /* clamps without a branch, so that 2^exponent is a normal float */
    /* Converting NaN to int is undefined. NaN still propagates through r. */
    const int exponent = (int)((x == x ? x : 0) * 1.44269504f + 128.5f) - 128;
    const float r = x - exponent * 0.693359375f + exponent * 2.12194440e-4f;
    union { int bits; float value; } power;
    power.bits = (exponent + 127) << 23;
    const float high_order_terms = 0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))));
    return power.value * (1 + r * (1 + r * high_order_terms));
}

SL_SHARED float sl_combine(int reduction, float a, float b) {
    if (reduction == SL_SUM) return a + b;
    return a > b ? a : b;
}

/* Return the SL_SUM or SL_MAX over all 32 lanes, combined in the same order on the CPU and the GPU. */
SL_SHARED float sl_reduce_lanes(float *lanes, int reduction) {
    for (int half = SL_LANE_COUNT / 2; half; half /= 2) {
#ifdef __CUDACC__
        lanes[0] = sl_combine(reduction, lanes[0], __shfl_xor_sync(0xFFFFFFFFu, lanes[0], half));
#else
        for (int k = 0; k < half; k++) lanes[k] = sl_combine(reduction, lanes[k], lanes[k + half]);
#endif
    }
    return lanes[0];
}

SL_SHARED void sl_apply_activation(int activation, int width, const float *SL_RESTRICT hidden,
                                   float *SL_RESTRICT activated) {
    switch (activation) {
    case SL_TANH: SL_FOR_EACH(i, width) activated[i] = 2 / (1 + sl_exp(-2 * hidden[i])) - 1; break;
    case SL_RELU: SL_FOR_EACH(i, width) activated[i] = hidden[i] > 0 ? hidden[i] : 0; break;
    case SL_SIGMOID: SL_FOR_EACH(i, width) activated[i] = 1 / (1 + sl_exp(-hidden[i])); break;
    case SL_DECAY: SL_FOR_EACH(i, width) activated[i] = sl_exp(-hidden[i]); break;
    default: SL_FOR_EACH(i, width) activated[i] = hidden[i];
    }
}

/* Return softmax(logits)[target]. */
SL_SHARED float sl_compute_softmax(const float *logits, int count, int target) {
    float lanes[SL_LANES_PER_THREAD];
    for (int lane = 0; lane < SL_LANES_PER_THREAD; lane++) lanes[lane] = -3e38f;
    SL_FOR_EACH(i, count) lanes[lane] = logits[i] > lanes[lane] ? logits[i] : lanes[lane];
    const float max_logit = sl_reduce_lanes(lanes, SL_MAX);
    for (int lane = 0; lane < SL_LANES_PER_THREAD; lane++) lanes[lane] = 0;
    SL_FOR_EACH(i, count) lanes[lane] += sl_exp(logits[i] - max_logit);
    return sl_exp(logits[target] - max_logit) / sl_reduce_lanes(lanes, SL_SUM);
}

/* Return the surrogate's value at `hidden`. `scratch` holds width + output_count floats. */
SL_SHARED float sl_compute_value(const sl_surrogate *model, const float *hidden, float pairwise_sum, float *scratch) {
    const int width = model->width;
    const int output_count = model->output_count;
    const float *SL_RESTRICT output_weights = model->output_weights;
    float *SL_RESTRICT activated = scratch;
    float *SL_RESTRICT logits = scratch + width;
    float lanes[SL_LANES_PER_THREAD] = {0};
    SL_SYNC_LANES(); /* every lane has finished reading the previous value's scratch */
    sl_apply_activation(model->activation, width, hidden, activated);
    if (model->link != SL_SOFTMAX_LINK) {
        SL_FOR_EACH(i, width) lanes[lane] += activated[i] * output_weights[i];
        const float logit = sl_reduce_lanes(lanes, SL_SUM) + model->output_bias[0] + pairwise_sum;
        return model->link == SL_SIGMOID_LINK ? 1 / (1 + sl_exp(-logit)) : logit;
    }
    SL_SYNC_LANES();
    if (!output_weights) return sl_compute_softmax(activated, width, model->target);
    for (int first = SL_FIRST_LANE; first < output_count; first += SL_LANE_COUNT) {
        for (int lane = 0; lane < SL_LANES_PER_THREAD; lane++) lanes[lane] = model->output_bias[first + lane];
        for (int unit = 0; unit < width; unit++)
            for (int lane = 0; lane < SL_LANES_PER_THREAD; lane++)
                lanes[lane] += activated[unit] * output_weights[(sl_i64)unit * output_count + first + lane];
        for (int lane = 0; lane < SL_LANES_PER_THREAD; lane++) logits[first + lane] = lanes[lane];
    }
    SL_SYNC_LANES();
    return sl_compute_softmax(logits, output_count, model->target);
}

/* Fill marginals [concept_count] for permutation `index`. `scratch` holds 2 · width + output_count floats. */
SL_SHARED void sl_evaluate_permutation(const sl_surrogate *model, int index, float *scratch, float *marginals) {
    const int concept_count = model->concept_count;
    const int width = model->width;
    float *SL_RESTRICT hidden = scratch;
    sl_u8 permutation[SL_MAX_CONCEPTS];
    sl_sample_permutation(model->seed, index, concept_count, permutation);
    SL_FOR_EACH(i, width) hidden[i] = model->hidden_bias[i];
    float pairwise_sum = 0;
    float previous_value = sl_compute_value(model, hidden, pairwise_sum, scratch + width);
    for (int k = 0; k < concept_count; k++) {
        const int concept_index = permutation[k];
        const float *SL_RESTRICT weights = model->hidden_weights + (sl_i64)concept_index * width;
        SL_FOR_EACH(i, width) hidden[i] += weights[i];
        if (model->pairwise_weights)
            for (int earlier = 0; earlier <= k; earlier++)
                pairwise_sum += model->pairwise_weights[concept_index * concept_count + permutation[earlier]];
        const float value = sl_compute_value(model, hidden, pairwise_sum, scratch + width);
        if (SL_FIRST_LANE == 0) marginals[concept_index] = value - previous_value;
        previous_value = value;
    }
}

#endif
