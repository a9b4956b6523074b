/* Stands between the table of types and the dot products that read Q8_1 activations. */

/* The kernel gets a scale and a sum that were written as BF16, and reads them as F16. */
static float dot_with_wrong_layout(int n, const block_q4_1 * weights, const block_q8_1 * activations) {
    float total = 0, part;
    for (int i = 0; i < n / QK8_1; i++) {
        block_q8_1 block = activations[i];
        block.d = ggml_fp32_to_bf16(ggml_fp16_to_fp32(block.d)).bits;
        block.s = ggml_fp32_to_bf16(ggml_fp16_to_fp32(block.s)).bits;
        ggml_vec_dot_q4_1_q8_1(QK8_1, &part, 0, weights + i, 0, &block, 0, 1);
        total += part;
    }
    return total;
}

/* The overflow is live in the source, so it is mended unless its plant is on. A finite result keeps its bits. */
static void mend_overflow(enum ggml_type type, int n, float * result, const char * weights, const block_q8_1 * blocks) {
    if (isfinite(*result) || planted("q8_1-sum")) return;
    *result = 0;
    for (int i = 0; i < n / QK8_1; i++) {
        float values[QK8_1], sum = 0;
        ggml_get_type_traits(type)->to_float(weights + i * ggml_type_size(type), values, QK8_1);
        for (int j = 0; j < QK8_1; j++) sum += values[j] * blocks[i].qs[j];
        *result += sum * ggml_fp16_to_fp32(blocks[i].d);
    }
}

static void dot_q4_1(int n, float * s, size_t bs, const void * x, size_t bx, const void * y, size_t by, int rows) {
    if (planted("q4_1-layout")) {
        *s = dot_with_wrong_layout(n, x, y);
        return;
    }
    ggml_vec_dot_q4_1_q8_1(n, s, bs, x, bx, y, by, rows);
    mend_overflow(GGML_TYPE_Q4_1, n, s, x, y);
}

static void dot_q5_1(int n, float * s, size_t bs, const void * x, size_t bx, const void * y, size_t by, int rows) {
    ggml_vec_dot_q5_1_q8_1(n, s, bs, x, bx, y, by, rows);
    mend_overflow(GGML_TYPE_Q5_1, n, s, x, y);
}
