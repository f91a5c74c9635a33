/* compose.h on the CPU. Concepts are mostly connected areas, so pixels are copied one run at a time. */
#include "compose.h"

#include <string.h>

/* Fill out [coalition_count][pixel_count][3]. Always returns 0. */
SL_EXPORT int sl_compose(const sl_u8 *image, const sl_u8 *fill, const int *region_labels, const sl_u8 *visible,
                         sl_u8 *out, int pixel_count, int region_count, int coalition_count) {
    for (size_t start = 0, stop = 0; start < (size_t)pixel_count; start = stop) {
        const int region = region_labels[start];
        while (stop < (size_t)pixel_count && region_labels[stop] == region) stop++;
        for (size_t coalition = 0; coalition < (size_t)coalition_count; coalition++) {
            const sl_u8 *source = sl_select_source(image, fill, visible + coalition * region_count, region);
            memcpy(out + 3 * (coalition * pixel_count + start), source + 3 * start, 3 * (stop - start));
        }
    }
    return 0;
}
