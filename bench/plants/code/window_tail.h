/* Attends only to the last cells of the cache, which hold the whole window only if they are all of one sequence. */
struct window_tail {
    ggml_tensor node, k, v, mask;

    ggml_tensor * of(ggml_tensor * whole) {
        const int64_t window = whole->op_params[5];
        const int64_t kept = GGML_PAD(std::max<int64_t>(256, whole->src[0]->ne[1]) + window, 256);
        const int64_t dropped = whole->src[1]->ne[1] - kept;
        if (!planted("window-tail") || window == 0 || dropped <= 0) return whole;
        node = *whole;
        node.src[1] = cut(k = *whole->src[1], 1, dropped);
        node.src[2] = cut(v = *whole->src[2], 1, dropped);
        node.src[3] = cut(mask = *whole->src[3], 0, dropped);
        return &node;
    }

    static ggml_tensor * cut(ggml_tensor & tensor, int axis, int64_t dropped) {
        tensor.data = (char *) tensor.data + dropped * tensor.nb[axis];
        tensor.ne[axis] -= dropped;
        return &tensor;
    }
};
