/* compose.h on the GPU: one thread for each pixel of each coalition. */
#include "compose.h"

/* Grid: (blocks across the pixels, coalitions). out is [coalition_count][pixel_count][3]. */
extern "C" __global__ void sl_compose_kernel(const sl_u8 *image, const sl_u8 *fill, const int *region_labels,
                                             const sl_u8 *visible, sl_u8 *out, int pixel_count, int region_count) {
    const sl_i64 pixel = (sl_i64)blockIdx.x * blockDim.x + threadIdx.x;
    const sl_i64 coalition = blockIdx.y;
    if (pixel >= pixel_count) return;
    const sl_u8 *source = sl_select_source(image, fill, visible + coalition * region_count, region_labels[pixel]);
    for (int c = 0; c < 3; c++) out[3 * (coalition * pixel_count + pixel) + c] = source[3 * pixel + c];
}
