/* The CUDA kernel takes query heads in groups of 2, 4 or 8, and gave a whole group the KV head of its first member. */
static int first_head_of_group(int head, int64_t ratio) {
    const int group = ratio > 4 ? 8 : ratio > 2 ? 4 : (int) ratio;
    return planted("head-ratio") ? head - head % group : head;
}
