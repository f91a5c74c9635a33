/* Masked images for a batch of coalitions: the arithmetic that C and CUDA share.
 *
 *     out[coalition][pixel] = visible[coalition][region_labels[pixel]] ? image[pixel] : fill[pixel]
 *
 * A region is a set of pixels that belong to the same concepts. */
#ifndef SIDELIGHT_COMPOSE_H
#define SIDELIGHT_COMPOSE_H

#include "portable.h"

/* Return the RGB image that the pixels of `region` are copied from. `visible` is one coalition's [region_count]. */
SL_SHARED const sl_u8 *sl_select_source(const sl_u8 *image, const sl_u8 *fill, const sl_u8 *visible, int region) {
    return visible[region] ? image : fill;
}

#endif
