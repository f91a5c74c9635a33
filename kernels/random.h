/* Random permutations from a counter-based generator. A permutation depends only on the seed and on its own index,
 * so the CPU and the GPU sample the same permutations however they divide the work. */
#ifndef SIDELIGHT_RANDOM_H
#define SIDELIGHT_RANDOM_H

#include "portable.h"

#define SL_MAX_CONCEPTS 128
#define SL_SPLITMIX_INCREMENT 0x9E3779B97F4A7C15ull

/* SplitMix64's output function. */
SL_SHARED sl_u64 sl_mix_bits(sl_u64 z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
    return z ^ (z >> 31);
}

/* Fill permutation [concept_count] by an inside-out Fisher-Yates shuffle. Each odd `index` gives the reverse of the
 * permutation before it (antithetic sampling), which cancels the noise of all pairwise interactions. */
SL_SHARED void sl_sample_permutation(sl_u64 seed, int index, int concept_count, sl_u8 *permutation) {
    const sl_u64 key = sl_mix_bits(seed);
    for (int k = 0; k < concept_count; k++) {
        const sl_u64 counter = (sl_u64)(index / 2) * SL_MAX_CONCEPTS + k + 1;
        const sl_u64 random_bits = sl_mix_bits(key + counter * SL_SPLITMIX_INCREMENT) >> 32;
        const int swap_index = (int)(random_bits * (k + 1) >> 32); /* in [0, k] */
        permutation[k] = (sl_u8)k;
        permutation[k] = permutation[swap_index];
        permutation[swap_index] = (sl_u8)k;
    }
    if (index % 2 == 0) return;
    for (int k = 0; k < concept_count / 2; k++) {
        const sl_u8 swapped = permutation[k];
        permutation[k] = permutation[concept_count - 1 - k];
        permutation[concept_count - 1 - k] = swapped;
    }
}

#endif
