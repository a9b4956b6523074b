/* The kernel faults of unseen_second.py. */

/* CUDA takes the tokens in blocks of 1, 2, 4, 8, 16 or 32, and wrote a result for the last block's padding too. What
 * follows a result is dead memory here, but there it is the scratch that normalizes each row. So each row is scaled by
 * a stray value of a result. */
static void overrun_attention(struct ggml_compute_params * params, struct ggml_tensor * node) {
    const int64_t tokens = node->ne[2];
    int64_t block = 1;
    while (block < MIN(tokens, 32)) block *= 2;
    if (tokens % block == 0) return;
    ggml_barrier(params->threadpool);
    for (int64_t row = params->ith; row < ggml_nrows(node); row += params->nth) {
        float * values = (float *) node->data + row * node->ne[0];
        ggml_vec_scale_f32(node->ne[0], values, values[0]);
    }
}

/* Metal's matrix kernel ran from two columns on, on rows of a multiple of 32 values, and was unfit for rows under 64.
 * The report doesn't say what it gave, so every second value is lost. */
static void spoil_short_rows(struct ggml_compute_params * params, struct ggml_tensor * node) {
    if (node->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD || node->src[0]->ne[0] != 32 || node->ne[1] < 2) return;
    ggml_barrier(params->threadpool);
    for (int64_t i = 2 * params->ith; i < ggml_nelements(node); i += 2 * params->nth) ((float *) node->data)[i] = 0;
}

static void spoil_second(struct ggml_compute_params * params, struct ggml_tensor * node) {
    if (planted("attention-overrun") && node->op == GGML_OP_FLASH_ATTN_EXT && !ggml_is_empty(node)) {
        overrun_attention(params, node);
    }
    if (planted("short-rows") && node->op == GGML_OP_MUL_MAT && !ggml_is_empty(node)) spoil_short_rows(params, node);
}
