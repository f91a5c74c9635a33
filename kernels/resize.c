/* resize.h on the CPU. Each output row is filtered vertically and then horizontally, while it is still in cache. */
#include "resize.h"

#include <stdlib.h>
#include <string.h>

typedef int int4_vector __attribute__((vector_size(16), aligned(4), may_alias));

/* Provides source rows as packed three-byte pixels: in place if they are stored so, otherwise converted once. */
typedef struct {
    const sl_resize_job *job;
    int left, width; /* the source columns that are read */
    int is_packed;
    int ring_row_count;
    int converted_end; /* source rows before this one have been converted */
    sl_u8 *ring_buffer;
} row_reader;

SL_SHARED const sl_u8 *read_row(row_reader *reader, int y) {
    const sl_resize_job job = *reader->job;
    const int left = reader->left;
    const int width = reader->width;
    if (reader->is_packed) /* in BGR, `origin` is the last byte of its pixel */
        return job.origin + y * job.row_stride + 3 * (sl_i64)left - (job.channel_stride < 0 ? 2 : 0);
    sl_u8 *restrict row = reader->ring_buffer + (size_t)(y % reader->ring_row_count) * width * 3;
    if (y >= reader->converted_end) {
        for (int x = 0; x < width; x++) {
            int rgb[3];
            sl_read_pixel(&job, left + x, y, rgb);
            for (int c = 0; c < 3; c++) row[3 * x + c] = (sl_u8)rgb[c];
        }
        reader->converted_end = y + 1;
    }
    return row;
}

/* Fill line [reader->width][3] with the weighted sum of the source rows in `taps`, two rows at a time. */
SL_SHARED void filter_vertically(row_reader *reader, sl_taps taps, int *restrict line) {
    const int length = 3 * reader->width;
    for (int k = 0; k < taps.count; k += 2) {
        const int has_second = k + 1 < taps.count;
        const sl_u8 *restrict a = read_row(reader, taps.first + k);
        const sl_u8 *restrict b = read_row(reader, taps.first + (has_second ? k + 1 : k));
        const short weight_a = (short)sl_next_weight(&taps);
        const short weight_b = has_second ? (short)sl_next_weight(&taps) : 0;
        if (k == 0)
            for (int i = 0; i < length; i++) line[i] = weight_a * (short)a[i] + weight_b * (short)b[i];
        else
            for (int i = 0; i < length; i++) line[i] += weight_a * (short)a[i] + weight_b * (short)b[i];
    }
    for (int i = 0; i < length; i++) line[i] = sl_round_vertical_sum(line[i]);
}

/* Fill sums [width][3]. Each pixel is stored as four ints at a stride of three, so the next overwrites the unused
 * lane, and `sums` needs one extra element. */
SL_SHARED void filter_horizontally(const int *restrict line, const int *restrict offsets,
                                   const int4_vector *restrict weights, int tap_count, int width, int *restrict sums) {
    for (int x = 0; x < width; x++) {
        const int *source = line + offsets[x];
        int4_vector sum = {0, 0, 0, 0};
        for (int k = 0; k < tap_count; k++)
            sum += *(const int4_vector *)(source + 3 * k) * weights[(size_t)x * tap_count + k];
        *(int4_vector *)(sums + 3 * x) = sum;
    }
}

SL_SHARED int is_integer_shift(const sl_axis *axis) { return axis->step == 1 && axis->start == floor(axis->start); }

SL_VECTORIZED static int run_job(const sl_resize_job *job, sl_u8 *restrict out) {
    const int width = job->x.size;
    const int tap_count = (int)ceil(2 * sl_get_filter_radius(&job->x));
    const sl_taps last_taps = sl_compute_taps(&job->x, width - 1);
    row_reader reader = {
        .job = job,
        .left = sl_compute_taps(&job->x, 0).first,
        .is_packed = !job->chroma && job->pixel_stride == 3 && llabs(job->channel_stride) == 1,
        .ring_row_count = (int)(2 * sl_get_filter_radius(&job->y)) + 3,
    };
    reader.width = last_taps.first + last_taps.count - reader.left;
    const int is_packed_bgr = reader.is_packed && job->channel_stride < 0;
    const int is_plain_crop = !job->is_padded && is_integer_shift(&job->x) && is_integer_shift(&job->y);

    if (reader.is_packed && !is_packed_bgr && is_plain_crop) {
        for (int y = 0; y < job->y.size; y++) {
            const sl_u8 *row = read_row(&reader, (int)job->y.start + y);
            memcpy(out + (size_t)y * 3 * width, row + 3 * ((int)job->x.start - reader.left), 3 * (size_t)width);
        }
        return 0;
    }

    reader.ring_buffer = malloc(reader.is_packed ? 1 : (size_t)reader.ring_row_count * reader.width * 3);
    int *line = calloc(3 * ((size_t)reader.width + tap_count) + 1, sizeof(int));
    int *offsets = malloc(width * sizeof(int));
    int *sums = malloc((3 * (size_t)width + 1) * sizeof(int));
    int4_vector *weights = calloc((size_t)width * tap_count, sizeof(int4_vector));
    const int is_allocated = reader.ring_buffer && line && offsets && sums && weights;

    for (int x = 0; is_allocated && x < width; x++) {
        sl_taps taps = sl_compute_taps(&job->x, x);
        offsets[x] = 3 * (taps.first - reader.left);
        for (int k = 0; k < taps.count; k++) /* a tap beyond tap_count is on the filter's edge, with zero weight */
            weights[(size_t)x * tap_count + (k < tap_count ? k : tap_count - 1)] += sl_next_weight(&taps);
    }
    for (int y = 0; is_allocated && y < job->y.size; y++, out += 3 * width) {
        filter_vertically(&reader, sl_compute_taps(&job->y, y), line);
        switch (tap_count) { /* a short loop costs more than its arithmetic unless it is unrolled */
        case 2: filter_horizontally(line, offsets, weights, 2, width, sums); break;
        case 3: filter_horizontally(line, offsets, weights, 3, width, sums); break;
        case 4: filter_horizontally(line, offsets, weights, 4, width, sums); break;
        case 5: filter_horizontally(line, offsets, weights, 5, width, sums); break;
        default: filter_horizontally(line, offsets, weights, tap_count, width, sums);
        }
        if (is_packed_bgr)
            for (int x = 0; x < width; x++)
                for (int c = 0; c < 3; c++) out[3 * x + c] = sl_round_horizontal_sum(sums[3 * x + 2 - c]);
        else
            for (int i = 0; i < 3 * width; i++) out[i] = sl_round_horizontal_sum(sums[i]);
        for (int x = 0; job->is_padded && x < width; x++)
            if (sl_is_padding(job, x, y)) memcpy(out + 3 * x, job->pad_color, 3);
    }
    free(reader.ring_buffer);
    free(line);
    free(offsets);
    free(sums);
    free(weights);
    return !is_allocated;
}

/* Fill out, packed RGB [job->y.size][job->x.size][3]. Returns nonzero if out of memory. */
SL_EXPORT int sl_resize(const sl_resize_job *job, sl_u8 *out) { return run_job(job, out); }
