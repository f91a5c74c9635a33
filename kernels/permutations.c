/* permutations.h on the CPU. */
#include "permutations.h"

#include <stdlib.h>

SL_VECTORIZED static void evaluate_permutations(const sl_surrogate *model, int first_index, int permutation_count,
                                                float *scratch, float *marginals) {
    for (int k = 0; k < permutation_count; k++)
        sl_evaluate_permutation(model, first_index + k, scratch, marginals + (size_t)k * model->concept_count);
}

/* Fill marginals [permutation_count][concept_count], from permutation `first_index` on. Returns nonzero if out of
 * memory. */
SL_EXPORT int sl_compute_marginals(const sl_surrogate *model, int first_index, int permutation_count,
                                   float *marginals) {
    float *scratch = malloc((2 * (size_t)model->width + model->output_count) * sizeof(float));
    if (!scratch) return 1;
    evaluate_permutations(model, first_index, permutation_count, scratch, marginals);
    free(scratch);
    return 0;
}

/* Fill permutations [permutation_count][concept_count] with those that sl_compute_marginals uses. Always returns 0. */
SL_EXPORT int sl_sample_permutations(const sl_u64 *seed, int concept_count, int first_index, int permutation_count,
                        sl_u8 *permutations) {
    for (int k = 0; k < permutation_count; k++)
        sl_sample_permutation(*seed, first_index + k, concept_count, permutations + (size_t)k * concept_count);
    return 0;
}
