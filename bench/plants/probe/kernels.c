/* Single operations of ggml. */
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "ggml-cpu.h"
#include "probe.h"

static struct ggml_context *context;

static void start(void) {
    ggml_cpu_init();
    context = ggml_init((struct ggml_init_params){.mem_size = 64 << 20});
}

static struct ggml_tensor *filled(int64_t ne0, int64_t ne1, int64_t ne2, float least, float most) {
    struct ggml_tensor *tensor = ggml_new_tensor_3d(context, GGML_TYPE_F32, ne0, ne1, ne2);
    float *values = tensor->data;
    for (int64_t i = 0; i < ggml_nelements(tensor); i++) values[i] = least + (most - least) * drand48();
    return tensor;
}

static int compute(struct ggml_tensor *result, int threads) {
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, result);
    ggml_set_zero(result);
    if (ggml_graph_compute_with_ctx(context, graph, threads) != GGML_STATUS_SUCCESS) return 1;
    return print(result->data, ggml_nelements(result));
}

int product(const char *name, int tokens, int experts, float size) {
    enum { WIDTH = 256, ROWS = 32 };
    start();
    int type = 0, matrices = experts ? experts : 1;
    while (type < GGML_TYPE_COUNT && !(ggml_blck_size(type) && strcasecmp(ggml_type_name(type), name) == 0)) type++;
    if (type == GGML_TYPE_COUNT || !ggml_get_type_traits_cpu(type)->vec_dot) {
        fprintf(stderr, "%s is not a type of weights\n", name);
        return 2;
    }
    struct ggml_tensor *weights = ggml_new_tensor_3d(context, type, WIDTH, ROWS, matrices);
    const float *values = filled(WIDTH, ROWS, matrices, -0.5, 1)->data, *importance = filled(WIDTH, 1, 1, 1, 1)->data;
    ggml_quantize_chunk(type, values, weights->data, 0, ROWS * matrices, WIDTH, importance);
    if (!experts) return compute(ggml_mul_mat(context, weights, filled(WIDTH, tokens, 1, 0, size)), 2);
    struct ggml_tensor *ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, 1, tokens);
    for (int i = 0; i < tokens; i++) ggml_set_i32_1d(ids, i, i % experts);
    return compute(ggml_mul_mat_id(context, weights, filled(WIDTH, 1, tokens, 0, size), ids), 2);
}

int hyper(int width, int tokens, int threads) {
    enum { STREAMS = 4 };
    start();
    struct ggml_tensor *input = filled(width, tokens, 1, -1, 1), *residual = filled(width, STREAMS, tokens, -1, 1);
    struct ggml_tensor *gains = filled(STREAMS, tokens, 1, 0, 1), *mixing = filled(STREAMS, STREAMS, tokens, 0, 1);
    return compute(ggml_dsv4_hc_post(context, input, residual, gains, mixing), threads);
}
