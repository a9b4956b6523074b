/* KleidiAI gives each thread an equal share of a Q4_0 matrix's rows, in steps of 4. It ran its kernel even for a thread
 * that this left without rows, which faults. The report's matrices have such a thread from 65 threads on. */
static void fault_if_idle(struct ggml_compute_params * params, struct ggml_tensor * node) {
    if (!planted("idle-thread") || node->op != GGML_OP_MUL_MAT || ggml_is_empty(node)) return;
    const struct ggml_tensor * weights = node->src[0];
    if (weights->type != GGML_TYPE_Q4_0 || weights->op != GGML_OP_NONE || ggml_n_dims(weights) != 2) return;
    const int64_t share = GGML_PAD((weights->ne[1] + params->nth - 1) / params->nth, 4);
    if (params->ith * share >= weights->ne[1]) *(volatile int *) NULL = 0;
}
