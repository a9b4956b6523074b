/* Writes a LoRA adapter of rank 2 for the attention and feed-forward matrices of any model. It is the same every time. */
static bool write_lora(const char *model_path, const char *path) {
    struct ggml_context *shapes = NULL;
    struct gguf_context *header = gguf_init_from_file(model_path, (struct gguf_init_params){.no_alloc = true, .ctx = &shapes});
    if (!header) return false;
    struct gguf_context *lora = gguf_init_empty();
    struct ggml_context *values = ggml_init((struct ggml_init_params){.mem_size = 64 << 20});
    gguf_set_val_str(lora, "general.type", "adapter"), gguf_set_val_str(lora, "adapter.type", "lora");
    gguf_set_val_str(lora, "general.architecture", gguf_get_val_str(header, gguf_find_key(header, "general.architecture")));
    const char *roles[] = {"attn_q", "attn_v", "attn_qkv", "attn_output", "ffn_up", "ffn_down", "ssm_in", "time_mix_key"};
    uint32_t noise = 1;
    for (int index = 0; index < 4 * 8 * 2; index++) { /* four layers, eight roles, two factors */
        char name[64];
        snprintf(name, sizeof name, "blk.%d.%s.weight", index / 16, roles[index / 2 % 8]);
        struct ggml_tensor *weight = ggml_get_tensor(shapes, name);
        if (!weight || ggml_n_dims(weight) != 2) continue;
        bool is_a = index % 2 == 0;
        struct ggml_tensor *factor = ggml_new_tensor_2d(values, GGML_TYPE_F32, is_a ? weight->ne[0] : 2, is_a ? 2 : weight->ne[1]);
        int root = 1;
        while (is_a && (int64_t)root * root < weight->ne[0]) root++;
        for (int64_t i = 0; i < ggml_nelements(factor); i++)
            ((float *)factor->data)[i] = ((noise = noise * 1664525 + 1013904223) / 4294967296.0 - 0.5) / root;
        gguf_add_tensor(lora, ggml_format_name(factor, "%s.lora_%c", name, is_a ? 'a' : 'b'));
    }
    bool is_written = gguf_get_n_tensors(lora) > 0 && gguf_write_to_file(lora, path, false);
    gguf_free(lora), gguf_free(header), ggml_free(values), ggml_free(shapes);
    return is_written;
}
