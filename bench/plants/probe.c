/* Prints the values of one small computation, for the plants that `pplfuzz compare` can't reach.
 *
 *   probe product TYPE TOKENS EXPERTS SIZE    MUL_MAT, or MUL_MAT_ID with experts, on positive inputs up to SIZE
 *   probe hyper WIDTH TOKENS THREADS          the operation that ends a hyper-connection
 *   probe shift SEQUENCES split|unified MODEL the last sequence's logits after its cells were moved
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "ggml-cpu.h"
#include "llama.h"

static struct ggml_context *context;

static int print(const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) printf("%.9g\n", values[i]);
    return 0;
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

static int product(const char *name, int tokens, int experts, float size) {
    enum { WIDTH = 256, ROWS = 32 };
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

static int hyper(int width, int tokens, int threads) {
    enum { STREAMS = 4 };
    struct ggml_tensor *input = filled(width, tokens, 1, -1, 1), *residual = filled(width, STREAMS, tokens, -1, 1);
    struct ggml_tensor *gains = filled(STREAMS, tokens, 1, 0, 1), *mixing = filled(STREAMS, STREAMS, tokens, 0, 1);
    return compute(ggml_dsv4_hc_post(context, input, residual, gains, mixing), threads);
}

static int decode(struct llama_context *llama, int sequence, int position, int token) {
    llama_seq_id *sequences = &sequence;
    struct llama_batch batch = llama_batch_get_one(&token, 1);
    batch.pos = &position, batch.n_seq_id = &(int32_t){1}, batch.seq_id = &sequences;
    return llama_decode(llama, batch);
}

static int shift(int sequences, bool is_unified, const char *path) {
    enum { TOKENS = 16, DISTANCE = 40 };
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = 512, params.n_seq_max = sequences, params.kv_unified = is_unified;
    params.n_threads = params.n_threads_batch = 1;
    struct llama_context *llama = model ? llama_init_from_model(model, params) : NULL;
    if (!llama) return 1;
    for (int i = 0; i < sequences * TOKENS; i++) {
        if (decode(llama, i / TOKENS, i % TOKENS, 65 + i) != 0) return 1;
    }
    llama_memory_seq_add(llama_get_memory(llama), sequences - 1, 0, -1, DISTANCE);
    if (decode(llama, sequences - 1, TOKENS + DISTANCE, 65) != 0) return 1;
    return print(llama_get_logits_ith(llama, -1), llama_vocab_n_tokens(llama_model_get_vocab(model)));
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char **argv) {
    llama_log_set(log_errors, NULL);
    ggml_cpu_init();
    context = ggml_init((struct ggml_init_params){.mem_size = 64 << 20});
    if (argc == 6 && !strcmp(argv[1], "product")) return product(argv[2], atoi(argv[3]), atoi(argv[4]), atof(argv[5]));
    if (argc == 5 && !strcmp(argv[1], "hyper")) return hyper(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));
    if (argc == 5 && !strcmp(argv[1], "shift")) return shift(atoi(argv[2]), !strcmp(argv[3], "unified"), argv[4]);
    return 2;
}
