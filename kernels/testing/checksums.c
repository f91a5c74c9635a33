/* Runs each CPU kernel on seeded inputs and prints a checksum of each output, to compare two architectures. */
#include <stdio.h>
#include <stdlib.h>

#include "../compose.c"
#include "../permutations.c"
#include "../resize.c"

enum { WIDTH = 202, HEIGHT = 118, PIXEL_COUNT = WIDTH * HEIGHT, CONCEPT_COUNT = 13, PERMUTATION_COUNT = 9 };

static sl_u8 image[4 * PIXEL_COUNT];
static sl_u8 output[16 * PIXEL_COUNT];

static sl_u32 generate_integer(void) {
    static sl_u64 state = 1;
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (sl_u32)(state >> 40);
}

/* Return `count` values in [-scale, scale). They are never freed. */
static float *generate_floats(int count, float scale) {
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = scale * ((float)generate_integer() / (1 << 23) - 1);
    return values;
}

/* End the current line with the kernel's status and the FNV-1a hash of its output. */
static void print_checksum(int status, const void *data, size_t byte_count) {
    sl_u64 hash = 14695981039346656037ULL;
    for (size_t i = 0; i < byte_count; i++) hash = (hash ^ ((const sl_u8 *)data)[i]) * 1099511628211ULL;
    printf(": %d %016llx\n", status, hash);
}

static void run_resize(void) {
    const sl_resize_job layouts[] = {
        /* RGB, BGR, RGBA, gray and NV12 */
        {.origin = image, .row_stride = 3 * WIDTH, .pixel_stride = 3, .channel_stride = 1},
        {.origin = image + 2, .row_stride = 3 * WIDTH, .pixel_stride = 3, .channel_stride = -1},
        {.origin = image, .row_stride = 4 * WIDTH, .pixel_stride = 4, .channel_stride = 1},
        {.origin = image, .row_stride = WIDTH, .pixel_stride = 1},
        {.origin = image, .chroma = image + PIXEL_COUNT, .row_stride = WIDTH, .pixel_stride = 1},
    };
    const double steps[] = {0.7, 1, 1.3, 2.2, 7.9};
    for (size_t layout = 0; layout < sizeof layouts / sizeof *layouts; layout++)
        for (int filter = SL_BILINEAR; filter <= SL_ALIASED; filter++)
            for (size_t i = 0; i < sizeof steps / sizeof *steps; i++)
                for (int is_padded = 0; is_padded < 2; is_padded++) {
                    const double step = steps[i];
                    const int margin = is_padded ? -9 : 3;
                    sl_resize_job job = layouts[layout];
                    job.x = (sl_axis){margin, step, 0, WIDTH, (int)((WIDTH - 2 * margin) / step), filter};
                    job.y = (sl_axis){margin, step, 0, HEIGHT, (int)((HEIGHT - 2 * margin) / step), filter};
                    job.is_padded = is_padded;
                    job.pad_color[1] = 200;
                    job.nv12_flags = (sl_u8)i & (SL_BT709 | SL_FULL_RANGE);
                    printf("resize layout %zu filter %d step %g padded %d", layout, filter, step, is_padded);
                    print_checksum(sl_resize(&job, output), output, 3 * (size_t)job.x.size * job.y.size);
                }
}

static void run_compose(void) {
    enum { COALITION_COUNT = 4 };
    static int region_labels[PIXEL_COUNT];
    sl_u8 visible[COALITION_COUNT * CONCEPT_COUNT];
    for (int i = 0; i < PIXEL_COUNT; i++) region_labels[i] = i / 17 % CONCEPT_COUNT;
    for (size_t i = 0; i < sizeof visible; i++) visible[i] = generate_integer() & 1;
    const int status = sl_compose(image, image + PIXEL_COUNT, region_labels, visible, output, PIXEL_COUNT,
                                  CONCEPT_COUNT, COALITION_COUNT);
    printf("compose");
    print_checksum(status, output, 3 * PIXEL_COUNT * COALITION_COUNT);
}

static void run_permutations(void) {
    const sl_u64 seed = 0xfedcba9876543210ULL;
    printf("permutations");
    print_checksum(sl_sample_permutations(&seed, CONCEPT_COUNT, 5, PERMUTATION_COUNT, output), output,
                   PERMUTATION_COUNT * CONCEPT_COUNT);
    for (int activation = SL_NONE; activation <= SL_DECAY; activation++)
        for (int link = SL_IDENTITY_LINK; link <= SL_SOFTMAX_LINK; link++) {
            sl_surrogate model = {.seed = seed, .concept_count = CONCEPT_COUNT, .activation = activation, .link = link};
            model.width = 2 * SL_LANE_COUNT;
            model.output_count = link == SL_SOFTMAX_LINK ? SL_LANE_COUNT : 1;
            model.hidden_bias = generate_floats(model.width, 1);
            model.hidden_weights = generate_floats(CONCEPT_COUNT * model.width, 0.5f);
            model.output_weights = generate_floats(model.width * model.output_count, 0.2f);
            model.output_bias = generate_floats(model.output_count, 1);
            if (link == SL_IDENTITY_LINK) model.pairwise_weights = generate_floats(CONCEPT_COUNT * CONCEPT_COUNT, 1);
            float marginals[PERMUTATION_COUNT * CONCEPT_COUNT];
            printf("marginals activation %d link %d", activation, link);
            print_checksum(sl_compute_marginals(&model, 5, PERMUTATION_COUNT, marginals), marginals, sizeof marginals);
        }
}

int main(void) {
    for (size_t i = 0; i < sizeof image; i++) image[i] = (sl_u8)generate_integer();
    run_resize();
    run_compose();
    run_permutations();
    return 0;
}
