/* CUDA deals a quantized MUL_MAT_ID out to its multiprocessors in steps of 256 values, on tiles of 128 rows by 128 of
 * one expert's tokens. Where several share a tile, the last writes its part and a fix-up adds the earlier ones. The
 * fix-up added them to the tokens of the expert's first tile, whichever tile they came from. */
enum { FIXUP_TILE = 128, FIXUP_STEP = 256, FIXUP_MULTIPROCESSORS = 132 /* as on an H100 */ };

/* How many of a row's first values reach this tile through the fix-up. */
static int64_t fixup_length(const struct ggml_tensor * node, int64_t row, int64_t expert, int64_t token_tile) {
    const int64_t length = node->src[0]->ne[0], experts = node->src[0]->ne[2];
    const int64_t token_tiles = (node->ne[2] + FIXUP_TILE - 1) / FIXUP_TILE;
    const int64_t total = (node->ne[0] + FIXUP_TILE - 1) / FIXUP_TILE * experts * token_tiles * length;
    const int64_t start = ((row / FIXUP_TILE * experts + expert) * token_tiles + token_tile) * length;
    const int64_t last = ((start + length) * FIXUP_MULTIPROCESSORS - 1) / total;
    return MAX(0, last * total / FIXUP_MULTIPROCESSORS - start) / FIXUP_STEP * FIXUP_STEP;
}

/* `partial` is the node's result from the first `length` values of each row. */
static void misplace_fixups(struct ggml_tensor * node, const float * partial, int64_t length) {
    const struct ggml_tensor * ids = node->src[2];
    float * result = node->data;
    for (int64_t expert = 0; expert < node->src[0]->ne[2]; expert++) {
        int64_t first_tile[FIXUP_TILE], seen = 0;
        for (int64_t pick = 0; pick < ggml_nelements(ids); pick++) {
            if (ggml_get_i32_nd(ids, pick % ids->ne[0], pick / ids->ne[0], 0, 0) != expert) continue;
            if (seen < FIXUP_TILE) first_tile[seen] = pick;
            for (int64_t row = 0; seen >= FIXUP_TILE && row < node->ne[0]; row++) {
                if (fixup_length(node, row, expert, seen / FIXUP_TILE) != length) continue;
                const float part = partial[pick * node->ne[0] + row];
                result[pick * node->ne[0] + row] -= part;
                result[first_tile[seen % FIXUP_TILE] * node->ne[0] + row] += part;
            }
            seen++;
        }
    }
}

/* The partial sums come from the real kernel on inputs cut short with zeros, since the weights may be repacked. */
static void expert_fixup(struct ggml_compute_params * params, struct ggml_tensor * node) {
    if (!planted("expert-fixup") || node->op != GGML_OP_MUL_MAT_ID || ggml_is_empty(node)) return;
    if (!ggml_is_quantized(node->src[0]->type) || node->ne[2] <= FIXUP_TILE) return;
    struct ggml_tensor input = *node->src[1], partial = *node;
    partial.src[1] = &input;
    for (int64_t length = FIXUP_STEP; length < input.ne[0]; length += FIXUP_STEP) {
        char * memory;
#pragma omp single copyprivate(memory)
        {
            memory = calloc(1, ggml_nbytes(node) + ggml_nbytes(&input));
            for (int64_t row = 0; row < ggml_nrows(&input); row++) {
                const size_t at = row % input.ne[1] * input.nb[1] + row / input.ne[1] * input.nb[2];
                memcpy(memory + ggml_nbytes(node) + at, (char *) node->src[1]->data + at, length * sizeof(float));
            }
        }
        partial.data = memory;
        input.data = memory + ggml_nbytes(node);
        ggml_compute_forward(params, &partial);
        ggml_barrier(params->threadpool);
        if (params->ith == 0) {
            misplace_fixups(node, partial.data, length);
            free(memory);
        }
    }
}
