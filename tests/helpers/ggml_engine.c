/* A small ggml program: a few layers of a TTS model, run for argv[1] steps with a cache and a sampler.
 * argv[2] may be "scheduler", "all-ops", "callback" (adds a custom op) or "abort" (aborts inside a graph).
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml.h"

typedef struct ggml_tensor tensor;
enum { WIDTH = 256, HEAD = 64, ROWS = 6, CACHE = 32 };

static void fill_tensor(tensor *t) {
    int64_t count = ggml_nelements(t);
    float *values = malloc(count * sizeof *values);
    for (int64_t index = 0; index < count; index++) values[index] = (rand() % 2001 - 1000) / 3000.0f;
    ggml_quantize_chunk(t->type, values, t->data, 0, ggml_nrows(t), t->ne[0], NULL);
    free(values);
}

static void copy_or_abort(tensor *y, const tensor *x, int thread, int thread_count, void *is_abort) {
    if (is_abort) abort();
    memcpy(y->data, x->data, ggml_nbytes(x));
}

/* Add one node of each other op that has an oracle. */
static void add_other_ops(struct ggml_context *c, struct ggml_cgraph *graph, tensor *x, tensor *kernel) {
    tensor *positive = ggml_abs(c, x), *row = ggml_mean(c, x), *image = ggml_reshape_3d(c, x, 8, 4, 8);
    tensor *large = ggml_scale(c, x, 9);
    tensor *nodes[] = {
        ggml_sub(c, x, row), ggml_div(c, x, row), ggml_repeat(c, row, x), ggml_sum(c, x), ggml_neg(c, x),
        ggml_sqrt(c, positive), ggml_log(c, positive), ggml_dup(c, x), ggml_fill(c, x, 3),
        ggml_exp(c, large), ggml_expm1(c, large), ggml_cos(c, large), ggml_sigmoid(c, large),
        ggml_softplus(c, large), ggml_elu(c, large), ggml_relu(c, large), ggml_silu(c, large),
        ggml_gelu_erf(c, large), ggml_gelu_quick(c, large), ggml_reglu(c, large), ggml_geglu(c, large),
        ggml_swiglu_swapped(c, large), ggml_geglu_erf(c, large), ggml_geglu_quick(c, large),
        ggml_sgn(c, large), ggml_floor(c, large), ggml_ceil(c, large), ggml_round(c, large),
        ggml_trunc(c, large), ggml_argmax(c, x), ggml_top_k(c, x, 5), ggml_pad_reflect_1d(c, x, 3, 2),
        ggml_pad_circular(c, image, 2, 1, 0, 0), ggml_diag_mask_inf(c, image, 2),
        ggml_cast(c, x, GGML_TYPE_BF16), ggml_cast(c, x, GGML_TYPE_Q8_0),
        ggml_im2col(c, ggml_view_3d(c, kernel, 3, 2, 8, 6, 12, 0), image, 2, 1, 1, 2, 1, 2, true, GGML_TYPE_F32),
    };
    for (size_t index = 0; index < sizeof nodes / sizeof *nodes; index++)
        ggml_build_forward_expand(graph, nodes[index]);
}

int main(int argc, char **argv) {
    const char *mode = argc > 2 ? argv[2] : "";
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, 1);
    struct ggml_init_params params = {1 << 20, NULL, true};
    struct ggml_context *weights = ggml_init(params), *state = ggml_init(params), *c = ggml_init(params);
    tensor *table = ggml_set_name(ggml_new_tensor_2d(weights, GGML_TYPE_Q8_0, WIDTH, 50), "table");
    tensor *gain = ggml_set_name(ggml_new_tensor_1d(weights, GGML_TYPE_F32, WIDTH), "gain");
    tensor *matrix = ggml_set_name(ggml_new_tensor_2d(weights, GGML_TYPE_Q4_K, WIDTH, WIDTH), "matrix");
    tensor *kernel = ggml_set_name(ggml_new_tensor_3d(weights, GGML_TYPE_F16, 3, WIDTH, 16), "kernel");
    tensor *upsampler = ggml_set_name(ggml_new_tensor_3d(weights, GGML_TYPE_F32, 8, 24, 16), "upsampler");
    tensor *cache = ggml_new_tensor_2d(state, GGML_TYPE_F16, WIDTH, CACHE);
    tensor *mask = ggml_new_tensor_2d(state, GGML_TYPE_F16, CACHE / 2, ROWS);
    tensor *history = ggml_new_tensor_2d(state, GGML_TYPE_F32, 2, WIDTH);
    tensor *positions = ggml_new_tensor_1d(state, GGML_TYPE_I32, ROWS);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(weights, backend);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_buffer_clear(ggml_backend_alloc_ctx_tensors(state, backend), 0);
    for (tensor *t = ggml_get_first_tensor(weights); t; t = ggml_get_next_tensor(weights, t)) fill_tensor(t);
    fill_tensor(history);
    for (int row = 0; row < ROWS; row++) {
        ((int32_t *)positions->data)[row] = row;
        for (int key = row + 1; key < CACHE / 2; key++)
            ((ggml_fp16_t *)mask->data)[row * CACHE / 2 + key] = ggml_fp32_to_fp16(-INFINITY);
    }

    struct ggml_cgraph *graph = ggml_new_graph(c);
    tensor *x = ggml_mul(c, ggml_rms_norm(c, ggml_get_rows(c, table, positions), 1e-6f), gain);
    x = ggml_reshape_3d(c, ggml_mul_mat(c, matrix, x), HEAD, WIDTH / HEAD, ROWS);
    x = ggml_rope(c, ggml_rope(c, x, positions, HEAD, GGML_ROPE_TYPE_NEOX), positions, HEAD / 2, 0);
    ggml_build_forward_expand(graph, ggml_set_rows(c, cache, ggml_reshape_2d(c, x, WIDTH, ROWS), positions));
    tensor *keys = ggml_view_3d(c, cache, HEAD, CACHE / 2, WIDTH / HEAD, cache->nb[1], HEAD * 2, 0);
    tensor *queries = ggml_permute(c, x, 0, 2, 1, 3);
    tensor *scores = ggml_soft_max_ext(c, ggml_mul_mat(c, keys, queries), mask, 0.125f, 0);
    tensor *order = ggml_argsort(c, scores, GGML_SORT_ORDER_DESC);
    tensor *is_below = ggml_step(c, ggml_scale_bias(c, ggml_cumsum(c, scores), -1, 0.6f));
    tensor *token = ggml_cast(c, ggml_sum_rows(c, is_below), GGML_TYPE_I32);

    x = ggml_reshape_2d(c, ggml_flash_attn_ext(c, queries, keys, keys, mask, 0.125f, 0, 0), WIDTH, ROWS);
    x = ggml_swiglu_split(c, ggml_gelu(c, ggml_norm(c, x, 1e-5f)), x);
    x = ggml_concat(c, history, ggml_cont(c, ggml_transpose(c, x)), 0);
    tensor *tail = ggml_view_2d(c, x, 2, WIDTH, x->nb[1], ROWS * sizeof(float));
    ggml_build_forward_expand(graph, ggml_cpy(c, tail, history));
    x = ggml_conv_1d(c, kernel, ggml_pad_ext(c, x, 2, 1, 0, 0, 0, 0, 0, 0), 1, 1, 2);
    x = ggml_conv_transpose_1d(c, upsampler, ggml_leaky_relu(c, x, 0.1f, false), 4, 0, 1);
    x = ggml_add_inplace(c, ggml_sqr(c, ggml_sin(c, x)), ggml_tanh(c, x));
    x = ggml_clamp(c, ggml_l2_norm(c, x, 1e-6f), -0.2f, 0.2f);
    if (!strcmp(mode, "callback")) x = ggml_map_custom1(c, x, copy_or_abort, 1, NULL);
    if (!strcmp(mode, "abort")) x = ggml_map_custom1(c, x, copy_or_abort, 1, x);
    tensor *outputs[] = {order, token, x};
    for (int index = 0; index < 3; index++) {
        ggml_set_output(outputs[index]);
        ggml_build_forward_expand(graph, outputs[index]);
    }

    if (!strcmp(mode, "all-ops")) add_other_ops(c, graph, gain, kernel);

    ggml_backend_sched_t scheduler = NULL;
    if (!strcmp(mode, "scheduler")) scheduler = ggml_backend_sched_new(&backend, NULL, 1, 2048, false, false);
    else ggml_gallocr_alloc_graph(ggml_gallocr_new(ggml_backend_cpu_buffer_type()), graph);
    for (int step = 0; step < atoi(argv[1]); step++) {
        if (scheduler ? ggml_backend_sched_graph_compute(scheduler, graph)
                      : ggml_backend_graph_compute(backend, graph)) return 1;
        printf("%.9g\n", ((float *)x->data)[7]);
    }
    return 0;
}
