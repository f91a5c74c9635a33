/* permutations.h on the GPU: each block is one warp, and evaluates every gridDim.x-th permutation. */
#include "permutations.h"

/* scratch is [gridDim.x][2 * width + output_count]; marginals is [permutation_count][concept_count]. */
extern "C" __global__ void sl_permutations_kernel(const sl_surrogate model, int first_index, int permutation_count,
                                                  float *scratch, float *marginals) {
    scratch += (sl_i64)blockIdx.x * (2 * model.width + model.output_count);
    for (int k = blockIdx.x; k < permutation_count; k += gridDim.x)
        sl_evaluate_permutation(&model, first_index + k, scratch, marginals + (sl_i64)k * model.concept_count);
}
