{% set size = "chunk_size" if has_prelude else "CHUNK" %}
{% set source = ("content == DRAFT ? " ~ size ~ " - 1 - at : at") if needs.contents else "at" %}
{% if needs.contents %}
enum content { TEXT, DRAFT /* other tokens of the text, with no logits */{{ ", AGAIN /* text whose logits are known */" if repeats_text }} };
{% endif %}
{% if needs.shared_calls %}
enum when { NOW, LATER /* in one batch with the next call's tokens */ };
{% endif %}
static void decode({{ "int chunk, " if needs.chunks }}long from, long to, int sequence{{ ", enum content content" if needs.contents }}{{ ", int late" if needs.shifts }}{{ ", enum when when" if needs.shared_calls }}) {
{% if needs.shared_calls %}
    static struct llama_batch batch;
    if (!batch.token) batch = llama_batch_init({{ largest_batch }}, 0, 1);
{% else %}
    struct llama_batch batch = llama_batch_init(to - from, 0, 1);
{% endif %}
    for (long at = from; at < to{{ " && at < " ~ size if needs.shared_calls }}; at++) {
        int i = batch.n_tokens++;
        batch.token[i] = result.tokens[{{ ("chunk * " ~ size ~ " + " ~ ("(" ~ source ~ ")" if needs.contents else source)) if needs.chunks else source }}];
        batch.pos[i] = at{{ " + late" if needs.shifts }}, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = sequence;
        batch.logits[i] = {{ "content != DRAFT && " if needs.contents }}at >= {{ size }} / 2; /* llama-perplexity scores the second half */
    }
{% if needs.shared_calls %}
    if (when == LATER) return;
{% endif %}
    if (llama_decode(context, batch) != 0) stop({{ refused }}, "llama_decode failed");
{% set is_new = ("result.logits && " if has_prelude else "") ~ ("content == TEXT && " if repeats_text else "") ~ "batch.logits[i]" %}
{% if not keeps_logits %}
    for (int i = 0; i < batch.n_tokens; i++)
        if (batch.logits[i] && !llama_get_logits_ith(context, i)) stop({{ refused }}, "llama_get_logits_ith gave NULL");
{% elif needs.chunks %}
    for (long i = 0, n = result.n_vocab; i < batch.n_tokens; i++) {
        long row = batch.pos[i]{{ " - late" if needs.shifts }} - CHUNK / 2, first = {{ "(chunk + batch.seq_id[i][0] - sequence)" if needs.shared_calls else "chunk" }} * SCORED;
        if ({{ is_new }} && row < SCORED)
            memcpy(result.logits + (first + row) * n, llama_get_logits_ith(context, i), n * sizeof(float));
    }
{% else %}
    for (long i = 0, n = result.n_vocab, row = {{ "to - batch.n_tokens" if needs.shared_calls else "from" }} - CHUNK / 2; i < batch.n_tokens; i++, row++)
        if ({{ is_new }} && row < SCORED)
            memcpy(result.logits + row * n, llama_get_logits_ith(context, i), n * sizeof(float));
{% endif %}
{% if needs.shared_calls %}
    batch.n_tokens = 0;
{% endif %}
}
