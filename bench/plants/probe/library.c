/* Calls of libllama on a model. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "probe.h"

enum { MOST_TOKENS = 64 };

static struct llama_context *opened(const char *path, int sequences, bool is_unified) {
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = 512, params.n_seq_max = sequences, params.kv_unified = is_unified;
    params.n_threads = params.n_threads_batch = 1;
    return model ? llama_init_from_model(model, params) : NULL;
}

/* One batch that goes on from the sequence's end. No two tokens of a run are alike, so that stale logits show. */
static bool decode(struct llama_context *llama, int sequence, int count) {
    static llama_token token = 65;
    const llama_pos first = llama_memory_seq_pos_max(llama_get_memory(llama), sequence) + 1;
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    for (int i = 0; i < count; i++) {
        batch.token[i] = token++, batch.pos[i] = first + i, batch.logits[i] = i == count - 1;
        batch.n_seq_id[i] = 1, batch.seq_id[i][0] = sequence;
    }
    batch.n_tokens = count;
    const bool is_decoded = llama_decode(llama, batch) == 0;
    llama_batch_free(batch);
    return is_decoded;
}

static bool save_and_restore(struct llama_context *llama, int sequence) {
    const size_t size = llama_state_seq_get_size(llama, sequence);
    uint8_t *state = malloc(size);
    const bool is_restored = llama_state_seq_get_data(llama, state, size, sequence) == size &&
                             llama_state_seq_set_data(llama, state, size, sequence) == size;
    free(state);
    return is_restored;
}

static bool take(struct llama_context *llama, const char *step) {
    llama_memory_t memory = llama_get_memory(llama);
    int sequence, number;
    if (sscanf(step, "decode:%d:%d", &sequence, &number) == 2) return decode(llama, sequence, number);
    if (sscanf(step, "remove:%d:%d", &sequence, &number) == 2) return llama_memory_seq_rm(memory, sequence, number, -1);
    if (sscanf(step, "restore:%d", &sequence) == 1) return save_and_restore(llama, sequence);
    if (sscanf(step, "move:%d:%d", &sequence, &number) != 2) return false;
    llama_memory_seq_add(memory, sequence, 0, -1, number);
    return true;
}

static int print_logits(struct llama_context *llama) {
    return print(llama_get_logits_ith(llama, -1), llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(llama))));
}

int shift(int sequences, bool is_unified, const char *path) {
    enum { TOKENS = 16, DISTANCE = 40 };
    struct llama_context *llama = opened(path, sequences, is_unified);
    if (!llama) return 1;
    for (int i = 0; i < sequences * TOKENS; i++) {
        if (!decode(llama, i / TOKENS, 1)) return 1;
    }
    llama_memory_seq_add(llama_get_memory(llama), sequences - 1, 0, -1, DISTANCE);
    return decode(llama, sequences - 1, 1) ? print_logits(llama) : 1;
}

int calls(int count, char **steps, const char *path) {
    struct llama_context *llama = opened(path, 2, false);
    if (!llama) return 1;
    for (int i = 0; i < count; i++) {
        if (!take(llama, steps[i])) return 1;
    }
    return print_logits(llama);
}

int tokens(const char *text, const char *path) {
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    struct llama_model *model = llama_model_load_from_file(path, params);
    if (!model) return 1;
    llama_token found[MOST_TOKENS];
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
    const int count = llama_tokenize(vocabulary, text, strlen(text), found, MOST_TOKENS, false, false);
    for (int i = 0; i < count; i++) printf("%d\n", found[i]);
    return count < 0;
}
