int32_t llama_model_n_embd_out(const struct llama_model *) __attribute__((weak)); /* older builds lack it */

/* An embedding in the shape of a row of logits, so that the two are compared alike. NULL where it has been pooled. */
static const float *embedding_row(int32_t entry) {
    static float *row;
    const struct llama_model *owner = llama_get_model(context);
    const float *embedding = llama_pooling_type(context) == LLAMA_POOLING_TYPE_NONE ? llama_get_embeddings_ith(context, entry) : NULL;
    long n = llama_vocab_n_tokens(llama_model_get_vocab(owner));
    long width = llama_model_n_embd_out ? llama_model_n_embd_out(owner) : llama_model_n_embd(owner);
    if (!embedding || !(row = realloc(row, n * sizeof *row))) return NULL;
    float largest = 1;
    for (long i = 0; i < width; i++) largest = embedding[i] > largest ? embedding[i] : -embedding[i] > largest ? -embedding[i] : largest;
    memset(row, 0, n * sizeof *row);
    for (long i = 0; i < n || i < width; i++) row[i % n] += 4 * embedding[i % width] / largest / (1 + width / n);
    return row;
}
