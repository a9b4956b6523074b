{% set size = "chunk_size" if has_prelude else "CHUNK" %}
{% set source = ("content == DRAFT ? " ~ size ~ " - 1 - at" ~ (" % " ~ size if needs.attempts else "") ~ " : at") if needs.contents else "at" %}
{% set is_taken = ("content == TEXT && " if needs.contents else "") ~ "at >= " ~ size ~ " / 2" %}
{% set read = "(embeddings ? embedding_row(i) : llama_get_logits_ith(context, i))" if needs.embeddings else "llama_get_logits_ith(context, i)" %}
{% if "batch-calls" in knobs %}
static bool uses_process;

static int submit(struct llama_context *context, struct llama_batch batch) {
    if (!uses_process) return llama_decode(context, batch);
    struct llama_batch_ext *tokens = llama_batch_ext_init(context);
    for (int i = 0; i < batch.n_tokens; i++) {
        int index = llama_batch_ext_add_token(tokens, batch.seq_id[i][0], batch.token[i]);
        if (index < 0) return llama_batch_ext_free(tokens), -1;
        llama_batch_ext_set_pos(tokens, index, &batch.pos[i]);
        llama_batch_ext_set_output_logits(tokens, index, batch.logits[i]);
    }
    int code = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, tokens);
    return llama_batch_ext_free(tokens), code;
}
#define llama_decode submit

{% endif %}
{% if needs.contents %}
enum content { TEXT, DRAFT /* other tokens of the text, with no logits */{{ ", PROMPT /* text with no logits */" if needs.prompts }} };
{% endif %}
{% if needs.shared_calls %}
enum when { NOW, LATER /* in one batch with the next call's tokens */{{ ", MAYBE /* now, and it may fail */" if needs.attempts }} };
{% endif %}
{% if needs.embeddings %}
static bool embeddings; /* every token is an output while this is on */
{% include "repro-embedding.c" %}

{% endif %}
{% if needs.takes > 1 and keeps_logits %}
static int *takes; /* of each row so far; the last stands in for those that never come */
{% endif %}
static {{ "int" if needs.attempts else "void" }} decode({{ "int chunk, " if needs.chunks }}long from, long to, int sequence{{ ", enum content content" if needs.contents }}{{ ", int late" if needs.shifts }}{{ ", enum when when" if needs.shared_calls }}) {
{% if needs.shared_calls %}
    static struct llama_batch batch;
{% if keeps_logits %}
    static long rows[{{ largest_batch }}];
{% endif %}
    if (!batch.token) batch = llama_batch_init({{ largest_batch }}, 0, 1);
{% else %}
    struct llama_batch batch = llama_batch_init(to - from, 0, 1);
{% endif %}
    for (long at = from; at < to{{ (" && (at < " ~ size ~ " || when == MAYBE)") if needs.attempts else (" && at < " ~ size) if needs.shared_calls }}; at++) {
        int i = batch.n_tokens++;
        batch.token[i] = result.tokens[{{ ("chunk * " ~ size ~ " + " ~ ("(" ~ source ~ ")" if needs.contents else source)) if needs.chunks else source }}];
        batch.pos[i] = at{{ " + late" if needs.shifts }}, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = sequence;
        batch.logits[i] = {{ "embeddings || (" ~ is_taken ~ ")" if needs.embeddings else is_taken }}; /* llama-perplexity scores the second half */
{% if needs.shared_calls and keeps_logits %}
        rows[i] = {{ is_taken }} && at < CHUNK - 1 ? {{ "chunk * SCORED + " if needs.chunks }}at - CHUNK / 2 : -1;
{% endif %}
    }
{% if needs.attempts %}
    if (when == LATER) return 0;
    int code = llama_decode(context, batch);
    if (code != 0 && (when != MAYBE || code < 0)) stop({{ refused }}, "llama_decode failed");
    if (when == MAYBE) batch.n_tokens = 0;
{% else %}
{% if needs.shared_calls %}
    if (when == LATER) return;
{% endif %}
    if (llama_decode(context, batch) != 0) stop({{ refused }}, "llama_decode failed");
{% endif %}
{% set is_kept = "result.logits && " if has_prelude else "" %}
{% if not keeps_logits %}
    for (int i = 0; i < batch.n_tokens; i++)
        if (batch.logits[i] && !{{ read }}) stop({{ refused }}, "llama_get_logits_ith gave NULL");
{% elif needs.takes > 1 %}
    for (long i = 0, n = result.n_vocab; i < batch.n_tokens; i++)
        for (int take = {{ is_kept }}rows[i] >= 0 ? takes[rows[i]]++ : TAKES; take < TAKES; take++)
            memcpy(result.logits + (rows[i] * TAKES + take) * n, {{ read }}, n * sizeof(float));
{% elif needs.shared_calls %}
    for (long i = 0, n = result.n_vocab; i < batch.n_tokens; i++)
        if ({{ is_kept }}rows[i] >= 0) memcpy(result.logits + rows[i] * n, {{ read }}, n * sizeof(float));
{% else %}
    for (long i = 0, n = result.n_vocab, row = from - CHUNK / 2; i < batch.n_tokens; i++, row++)
        if ({{ is_kept }}batch.logits[i] && row < SCORED)
            memcpy(result.logits + {{ "(chunk * SCORED + row)" if needs.chunks else "row" }} * n, {{ read }}, n * sizeof(float));
{% endif %}
{% if needs.shared_calls %}
    batch.n_tokens = 0;
{% endif %}
{% if needs.attempts %}
    return code;
{% endif %}
}
{% if needs.aborts %}

static int operations_left;
static bool should_abort(void *unused) { return (void)unused, --operations_left <= 0; }
{% endif %}
{% if needs.checkpoints %}

#ifndef LLAMA_STATE_SEQ_FLAGS_SWA_ONLY /* older builds save all of a sequence */
#define llama_state_seq_get_size_ext(context, sequence, flags) llama_state_seq_get_size(context, sequence)
#define llama_state_seq_get_data_ext(context, to, size, sequence, flags) llama_state_seq_get_data(context, to, size, sequence)
#define llama_state_seq_set_data_ext(context, from, size, sequence, flags) llama_state_seq_set_data(context, from, size, sequence)
#endif
#ifndef LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
#define LLAMA_STATE_SEQ_FLAGS_ON_DEVICE 0
#endif
enum { PARTIAL = 1, ON_DEVICE = PARTIAL | LLAMA_STATE_SEQ_FLAGS_ON_DEVICE };
{% endif %}
{% if needs.adapter %}

#include "gguf.h"
{% include "repro-lora.c" %}

static struct llama_adapter_lora *load_lora(struct llama_model *model, const char *model_path) {
    char path[] = "/tmp/lora-XXXXXX";
    bool is_written = close(mkstemp(path)) == 0 && write_lora(model_path, path);
    struct llama_adapter_lora *lora = is_written ? llama_adapter_lora_init(model, path) : NULL;
    if (unlink(path), !lora) stop(CANNOT_TELL, "no adapter could be made");
    return lora;
}

/* These are looked up, because older builds have the second pair instead of the first. */
static void set_lora(struct llama_adapter_lora *lora, bool on) {
    int (*set_all)(void *, void *, size_t, float *) = dlsym(dlopen(NULL, RTLD_NOW), "llama_set_adapters_lora");
    int (*set_one)(void *, void *, float) = dlsym(dlopen(NULL, RTLD_NOW), "llama_set_adapter_lora");
    void (*clear)(void *) = dlsym(dlopen(NULL, RTLD_NOW), "llama_clear_adapter_lora");
    if (set_all) set_all(context, &lora, on, (float[]){1});
    else if (!set_one) stop(CANNOT_TELL, "llama.cpp's functions can't be looked up; link with -rdynamic");
    else if (clear(context), on) set_one(context, lora, 1);
}
{% endif %}
