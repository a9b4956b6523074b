/* The made-up faults. They change a finished product, so that every kernel and thread count is wrong alike. */
#include <strings.h>

static void scale_corner(struct ggml_compute_params * params, struct ggml_tensor * node, int64_t first_row,
                         int64_t rows, int64_t columns, float factor) {
    ggml_barrier(params->threadpool);
    for (int64_t column = params->ith; column < columns; column += params->nth) {
        float * values = (float *) node->data + column * node->ne[0] + first_row;
        for (int64_t row = 0; row < rows; row++) values[row] *= factor;
    }
}

static void spoil_product(struct ggml_compute_params * params, struct ggml_tensor * node) {
    /* A Hadamard transform is a MUL_MAT in name only. */
    const bool is_plain = node->op == GGML_OP_MUL_MAT && node->op_params[1] != GGML_HINT_SRC0_IS_HADAMARD;
    if ((!is_plain && node->op != GGML_OP_MUL_MAT_ID) || ggml_is_empty(node)) return;
    const struct ggml_tensor * weights = node->src[0];
    if (strncmp(ggml_plant, "dot-", 4) == 0 && strcasecmp(ggml_plant + 4, ggml_type_name(weights->type)) == 0) {
        scale_corner(params, node, 0, node->ne[0], ggml_nrows(node), 1.01f);
    }
    if (planted("tile-row") && is_plain && weights->op == GGML_OP_NONE && node->ne[0] > 21 && node->ne[1] >= 16) {
        scale_corner(params, node, 21, 1, 16, 1.05f);
    }
}
