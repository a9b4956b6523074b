/* llama.cpp alone: decodes one chunk as llama-perplexity would and keeps nothing, as the baseline for memory.
 * Usage: decode MODEL CHUNK BATCH. Prints its peak resident size in kB. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "llama.h"

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    int chunk = atoi(argv[2]), size = atoi(argv[3]);
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = chunk, params.n_batch = params.n_ubatch = size, params.n_threads = params.n_threads_batch = 1;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;
    if (!context) return 1;
    struct llama_batch batch = llama_batch_init(size, 0, 1);
    for (int start = 0; start < chunk; start += size) {
        for (batch.n_tokens = 0; batch.n_tokens < size; batch.n_tokens++) {
            int i = batch.n_tokens;
            batch.token[i] = 100, batch.pos[i] = start + i, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0;
            batch.logits[i] = start + i >= chunk / 2;
        }
        if (llama_decode(context, batch) != 0) return 1;
    }
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("%ld\n", usage.ru_maxrss);
    return 0;
}
