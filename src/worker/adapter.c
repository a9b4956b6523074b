/* The only code that touches llama.cpp's structs. It is compiled against each build's own headers, the built-in
 * one's too, so no layout is ever guessed. adapter_source.rs defines HAS_word where the headers hold that word,
 * and writes a branch for each plain field of the knob table at the mark in `set`.
 * It puts embedding.c and lora.c in at theirs. The table at the end is mirrored in binding.rs and context.rs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "llama.h"

#include "gguf.h"

#define MAX_ITEMS 4096
#define IS(name) (strcmp(key, name) == 0)
#define VALUE_IS(word) (strcmp(value, word) == 0)

struct entry {
    int32_t token, position, sequence;
    bool wants_logits;
};

struct device {
    const char *name, *description, *backend;
    size_t free_bytes;
    bool is_gpu;
};

struct tensor {
    const char *name, *operation, *ggml_op, *type, *buffer;
    int64_t shape[4];
    size_t strides[4], bytes, offset;
    const struct ggml_tensor *viewed;
    const void *data;
    int32_t parameters[16];
    ggml_to_float_t to_float;
    uint32_t ggml_op_number;
    bool is_on_host, is_skipped;
};

/* A worker holds one model and one context at a time. llama.cpp keeps pointers into the settings. */
static struct llama_model *model;
static struct llama_context *context;
static struct llama_batch batch;
static struct llama_model_params model_params;
static struct llama_context_params context_params;
static ggml_backend_dev_t devices[MAX_ITEMS];
static float shares[MAX_ITEMS];
static struct llama_model_tensor_buft_override placements[MAX_ITEMS];
static struct llama_model_kv_override metadata[MAX_ITEMS];
static size_t n_devices, n_shares, n_placements, n_metadata;
static struct llama_adapter_lora *lora;
static uint32_t operations_until_abort; /* or 0 for no abort */
static char complaint[512];
static bool verbose, may_fail; /* what is logged of a failure that was asked for would pass for the cause of a later one */
static bool (*observer)(void *, const struct ggml_tensor *, bool is_computed);
static void *observer_state;
static void (*after_operation)(void);

static const char LACKING[] = "this build lacks the setting";
static const char EXPERTS[] = "\\.ffn_(up|down|gate|gate_up)_(ch|)exps";

static void log_line(enum ggml_log_level level, const char *text, void *unused) {
    static bool shown;
    (void)unused;
    if (level != GGML_LOG_LEVEL_CONT) shown = verbose || level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR;
    if (shown && (verbose || !may_fail)) fputs(text, stderr);
}

static bool no_progress_dots(float progress, void *unused) {
    (void)progress, (void)unused;
    return true;
}

/* The CPU backend asks this after each of its operations, and every pass begins with one: looking the tokens up. */
static bool should_abort(void *unused) {
    (void)unused;
    after_operation();
    if (operations_until_abort <= 1) return operations_until_abort == 1;
    operations_until_abort--;
    return false;
}

static void start(bool log_everything, void (*on_operation)(void)) {
    verbose = log_everything;
    after_operation = on_operation;
    llama_log_set(log_line, NULL);
}

/* Only a GGML_BACKEND_DL build starts without a CPU device. */
static void load_backends(const char *folder) {
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) ggml_backend_load_all_from_path(folder);
}

static bool device_at(size_t index, struct device *out) {
    if (index >= ggml_backend_dev_count()) return false;
    ggml_backend_dev_t device = ggml_backend_dev_get(index);
    int type = (int)ggml_backend_dev_type(device);
    size_t total = 0;
    out->name = ggml_backend_dev_name(device);
    out->description = ggml_backend_dev_description(device);
    out->backend = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    out->is_gpu = type != GGML_BACKEND_DEVICE_TYPE_CPU && type != GGML_BACKEND_DEVICE_TYPE_ACCEL;
    ggml_backend_dev_memory(device, &out->free_bytes, &total);
    return true;
}

static void free_context(void) {
    if (!context) return;
    llama_batch_free(batch);
    llama_free(context);
    context = NULL;
}

static void reset_context(void) {
    free_context();
    context_params = llama_context_default_params();
    context_params.abort_callback = should_abort;
    context_params.swa_full = false; /* llama-perplexity's default, not the library's */
}

static void reset_model(void) {
    reset_context();
    if (lora) llama_adapter_lora_free(lora);
    if (model) llama_model_free(model);
    model = NULL, lora = NULL;
    for (size_t i = 0; i < n_placements; i++) free((char *)placements[i].pattern);
    memset(devices, 0, n_devices * sizeof *devices);
    memset(shares, 0, n_shares * sizeof *shares);
    memset(placements, 0, n_placements * sizeof *placements);
    memset(metadata, 0, n_metadata * sizeof *metadata);
    n_devices = n_shares = n_placements = n_metadata = 0;
    model_params = llama_model_default_params();
    model_params.progress_callback = no_progress_dots;
}

static const char *complain(const char *format, const char *value) {
    snprintf(complaint, sizeof complaint, format, value);
    return complaint;
}

static const char *unknown_device(const char *name) {
    struct device device;
    complain("there is no device %.100s; this build has CPU (spelled `none` in -dev)", name);
    for (size_t i = 0; device_at(i, &device); i++) {
        size_t used = strlen(complaint);
        if (strcmp(device.name, "CPU") != 0) snprintf(complaint + used, sizeof complaint - used, ", %s", device.name);
    }
    return complaint;
}

static const char *add_device(const char *name) {
    model_params.devices = devices;
    if (strcmp(name, "none") == 0) return NULL;
    ggml_backend_dev_t device = ggml_backend_dev_by_name(name);
    if (!device || ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU) return unknown_device(name);
    devices[n_devices++] = device;
    return NULL;
}

static const char *add_share(const char *value) {
    char *end;
    if (n_shares >= llama_max_devices()) return complain("-ts has more shares than llama.cpp has devices, at %s", value);
    shares[n_shares++] = strtof(value, &end);
    model_params.tensor_split = shares;
    return *end ? complain("-ts takes numbers, not %s", value) : NULL;
}

static const char *place(const char *pattern, size_t length, ggml_backend_buffer_type_t buffer) {
    if (n_placements + 1 >= MAX_ITEMS) return "there are too many tensor overrides";
    char *copy = calloc(length + 1, 1);
    placements[n_placements].pattern = memcpy(copy, pattern, length);
    placements[n_placements++].buft = buffer;
    model_params.tensor_buft_overrides = placements;
    return NULL;
}

static const char *add_placement(const char *value) {
    const char *equals = strchr(value, '=');
    if (!equals) return complain("-ot takes PATTERN=BUFFER, not %s", value);
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_buffer_type_t buffer = ggml_backend_dev_buffer_type(ggml_backend_dev_get(i));
        if (buffer && strcmp(ggml_backend_buft_name(buffer), equals + 1) == 0) return place(value, equals - value, buffer);
    }
    return unknown_device(equals + 1);
}

static const char *keep_experts_on_cpu(int layers) {
    const char *error = NULL;
    for (int layer = 0; layer < layers && !error; layer++) {
        char pattern[96];
        error = place(pattern, snprintf(pattern, sizeof pattern, "blk\\.%d%s", layer, EXPERTS), ggml_backend_cpu_buffer_type());
    }
    return error;
}

static const char *add_metadata(const char *value) {
    struct llama_model_kv_override *item = &metadata[n_metadata++];
    char type[8], text[128];
    model_params.kv_overrides = metadata;
    if (sscanf(value, "%127[^=]=%7[^:]:%127[^\n]", item->key, type, text) != 3) type[0] = 0;
    if (strcmp(type, "int") == 0) item->tag = LLAMA_KV_OVERRIDE_TYPE_INT, item->val_i64 = atoll(text);
    else if (strcmp(type, "float") == 0) item->tag = LLAMA_KV_OVERRIDE_TYPE_FLOAT, item->val_f64 = atof(text);
    else if (strcmp(type, "bool") == 0) item->tag = LLAMA_KV_OVERRIDE_TYPE_BOOL, item->val_bool = strcmp(text, "true") == 0;
    else if (strcmp(type, "str") == 0) item->tag = LLAMA_KV_OVERRIDE_TYPE_STR, strcpy(item->val_str, text);
    else return complain("--override-kv takes KEY=TYPE:VALUE with int, float, bool or str, not %s", value);
    return NULL;
}

/* Tracing. Without an observer no node is asked for, and the graph runs in one piece. */
static bool on_node(struct ggml_tensor *node, bool is_question, void *unused) {
    (void)unused;
    /* The scheduler asks while an input may still be on its way from another backend. */
    if (observer && is_question) llama_synchronize(context);
    bool is_wanted = observer && observer(observer_state, node, !is_question);
    return !is_question || is_wanted;
}

static void observe(bool (*callback)(void *, const struct ggml_tensor *, bool), void *state) {
    observer = callback;
    observer_state = state;
}

static void describe_tensor(const struct ggml_tensor *t, struct tensor *out) {
    ggml_backend_buffer_t buffer = t->view_src ? t->view_src->buffer : t->buffer;
    out->name = ggml_get_name(t);
    out->operation = ggml_op_desc(t);
    out->type = ggml_type_name(t->type);
    out->buffer = buffer ? ggml_backend_buffer_name(buffer) : NULL;
    for (int i = 0; i < 4; i++) out->shape[i] = t->ne[i], out->strides[i] = t->nb[i];
    out->bytes = buffer && t->data ? ggml_nbytes(t) : 0;
    out->offset = t->view_offs;
    out->viewed = t->view_src;
    memcpy(out->parameters, t->op_params, sizeof out->parameters);
    out->to_float = ggml_get_type_traits(t->type)->to_float;
    out->ggml_op = ggml_op_name(t->op), out->ggml_op_number = t->op;
    out->data = t->data, out->is_on_host = buffer && ggml_backend_buffer_is_host(buffer);
#ifdef HAS_GGML_TENSOR_FLAG_COMPUTE
    out->is_skipped = t->op != GGML_OP_NONE && !(t->flags & GGML_TENSOR_FLAG_COMPUTE);
#endif
}

/* Optional arguments leave gaps, which don't count. */
static const struct ggml_tensor *argument(const struct ggml_tensor *t, size_t index) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (t->src[i] && index-- == 0) return t->src[i];
    }
    return NULL;
}

/* A CPU backend of the audit's own: one thread, and the plainest kernels where the build can be asked for those. */
static ggml_backend_t reference_backend(void) {
    static ggml_backend_t backend;
    if (backend || !(backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL))) return backend;
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
    void (*set_threads)(ggml_backend_t, int) = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
    void (*use_ref)(ggml_backend_t, bool) = ggml_backend_reg_get_proc_address(registry, "ggml_backend_cpu_set_use_ref");
    if (set_threads) set_threads(backend, 1);
    if (use_ref) use_ref(backend, true);
    return backend;
}

static struct ggml_tensor detached(const struct ggml_tensor *t, const void *data) {
    struct ggml_tensor copy = *t;
    copy.data = (void *)data, copy.buffer = NULL, copy.extra = NULL, copy.view_src = NULL, copy.view_offs = 0;
    memset(copy.src, 0, sizeof copy.src);
    return copy;
}

/* Computes one node again, from the bytes of each of its arguments. */
static bool compute_on_cpu(const struct ggml_tensor *t, const void *const *inputs, void *output) {
    struct ggml_tensor node = detached(t, output), sources[GGML_MAX_SRC];
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (t->src[i]) sources[i] = detached(t->src[i], *inputs++), sources[i].op = GGML_OP_NONE, node.src[i] = &sources[i];
    }
    ggml_backend_t backend = reference_backend();
    if (!backend || !ggml_backend_supports_op(backend, &node)) return false;
    struct ggml_context *scratch = ggml_init((struct ggml_init_params){.mem_size = ggml_graph_overhead_custom(4, false), .no_alloc = true});
    struct ggml_cgraph *graph = ggml_new_graph_custom(scratch, 4, false);
    ggml_graph_add_node(graph, &node);
    bool is_done = ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS;
    ggml_free(scratch);
    return is_done;
}

/* Applies one knob, or one item of a list, by its name in the knob table. Returns NULL, or what is wrong. */
static const char *set(const char *key, const char *value) {
    struct llama_model_params *m = &model_params;
    struct llama_context_params *c = &context_params;
    bool on = VALUE_IS("on");
    if (n_devices + 1 >= MAX_ITEMS || n_metadata + 1 >= MAX_ITEMS) return "a list is too long";

    if (IS("sequences")) c->n_seq_max = atoi(value);
    else if (IS("parse-special")) return NULL; /* tokenize takes it */
    else if (IS("trace")) c->cb_eval = on_node;
    /* FIELDS */
#ifdef HAS_flash_attn_type
    else if (IS("flash-attn"))
        c->flash_attn_type = on ? LLAMA_FLASH_ATTN_TYPE_ENABLED
                           : VALUE_IS("off") ? LLAMA_FLASH_ATTN_TYPE_DISABLED : LLAMA_FLASH_ATTN_TYPE_AUTO;
#else
    else if (IS("flash-attn")) c->flash_attn = on;
#endif
#ifdef HAS_load_mode
    else if (IS("no-mmap")) m->load_mode = on ? LLAMA_LOAD_MODE_NONE : m->load_mode;
#else
    else if (IS("no-mmap")) m->use_mmap = !on;
#endif
    else if (IS("device")) return add_device(value);
    else if (IS("tensor-split")) return add_share(value);
    else if (IS("override-tensor")) return add_placement(value);
    else if (IS("cpu-moe")) return on ? place(EXPERTS, strlen(EXPERTS), ggml_backend_cpu_buffer_type()) : NULL;
    else if (IS("n-cpu-moe")) return keep_experts_on_cpu(atoi(value));
    else if (IS("override-kv")) return add_metadata(value);
    else return LACKING;
    return NULL;
}

/* Leaves the settings in a mess: reset them afterwards. */
static bool has_setting(const char *key) { return set(key, "0") != LACKING; }

static const char *version(void) {
    static char text[256];
#ifdef HAS_llama_version
    snprintf(text, sizeof text, "llama.cpp %s, ", llama_version());
#endif
#ifdef HAS_ggml_commit
    snprintf(text + strlen(text), sizeof text - strlen(text), "ggml %s, commit %s", ggml_version(), ggml_commit());
#endif
    return text;
}

static bool load_model(const char *path) { return (model = llama_model_load_from_file(path, model_params)) != NULL; }

/* llama.h has no list of architectures. This is `llm_arch_name`, which C++ exports under this spelling. */
const char *_Z13llm_arch_name8llm_arch(int) __attribute__((weak));

static const char *architecture_name(int32_t index) { return _Z13llm_arch_name8llm_arch ? _Z13llm_arch_name8llm_arch(index) : NULL; }

static const char *type_name(int32_t type) { return type < GGML_TYPE_COUNT ? ggml_type_name(type) : NULL; }

enum lesson { CANNOT_TEACH, REFUSED, NOT_CAUSAL, TAUGHT };

/* Shows each tensor that the loader wants for the metadata in a file. Without a file, it says whether it could. */
static int32_t list_tensors(const char *path, void (*show)(struct ggml_tensor *, void *), void *state) {
#ifdef HAS_llama_model_init_from_user
    struct gguf_context *keys = path ? gguf_init_from_file(path, (struct gguf_init_params){.no_alloc = true}) : NULL;
    if (!keys) return REFUSED;
    struct llama_model *virtual = llama_model_init_from_user(keys, show, state, model_params);
    enum lesson lesson = !virtual ? REFUSED : llama_model_has_encoder(virtual) || llama_model_is_diffusion(virtual) ? NOT_CAUSAL : TAUGHT;
    if (virtual) llama_model_free(virtual);
    gguf_free(keys);
    return lesson;
#else
    (void)path, (void)show, (void)state;
    return CANNOT_TEACH;
#endif
}

static const struct llama_vocab *vocab(void) { return llama_model_get_vocab(model); }
static int32_t vocabulary_size(void) { return llama_vocab_n_tokens(vocab()); }
static int32_t added_bos(void) { return llama_vocab_get_add_bos(vocab()) ? llama_vocab_bos(vocab()) : -1; }
static bool adds_eos(void) { return llama_vocab_get_add_eos(vocab()); }

static int32_t tokenize(const char *text, int32_t length, int32_t *tokens, int32_t room, bool parses_special) {
    return llama_tokenize(vocab(), text, length, tokens, room, true, parses_special);
}

static int32_t piece(int32_t token, char *text, int32_t room) {
    return llama_token_to_piece(vocab(), token, text, room, 0, false);
}

static bool open_context(void) {
    if (!(context = llama_init_from_model(model, context_params))) return false;
    batch = llama_batch_init(context_params.n_batch, 0, 1);
    return true;
}

/* Encoders and diffusion models keep nothing from one token to the next. */
static bool has_memory(void) { return llama_get_memory(context) != NULL; }

static void clear(void) { llama_memory_clear(llama_get_memory(context), true); }

static int32_t decode(const struct entry *entries, int32_t count, bool is_attempt, uint32_t abort_after) {
    may_fail = is_attempt, operations_until_abort = abort_after;
    batch.n_tokens = count;
    for (int32_t i = 0; i < count; i++) {
        batch.token[i] = entries[i].token;
        batch.pos[i] = entries[i].position;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = entries[i].sequence;
        batch.logits[i] = entries[i].wants_logits;
    }
    int32_t code = llama_decode(context, batch);
    may_fail = false;
    return code == -1 && is_attempt ? llama_decode(context, batch) : code; /* again, to log what is invalid */
}

static const float *logits(int32_t entry) { return llama_get_logits_ith(context, entry); }

/* EMBEDDING */

static bool remove_range(int32_t sequence, int32_t from, int32_t to) {
    return llama_memory_seq_rm(llama_get_memory(context), sequence, from, to);
}

/* A window cache may have recycled cells that decoding from here needs. It is the caller's job to check. */
static bool holds_window(int32_t sequence, int32_t end) {
    int32_t window = llama_model_n_swa(model), oldest = llama_memory_seq_pos_min(llama_get_memory(context), sequence);
    return window <= 0 || (oldest >= 0 && oldest <= (end > window ? end - window : 0));
}

static void keep(int32_t sequence) { llama_memory_seq_keep(llama_get_memory(context), sequence); }

static void copy(int32_t from, int32_t to) { llama_memory_seq_cp(llama_get_memory(context), from, to, -1, -1); }

/* A build without partial states saves all of the sequence instead. */
enum extent { WHOLE, SEQUENCE, PARTIAL, PARTIAL_ON_DEVICE };
#ifndef LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
#define LLAMA_STATE_SEQ_FLAGS_ON_DEVICE 0
#endif
#ifdef HAS_llama_state_seq_get_size_ext
#define STATE_FLAGS (1 | (extent == PARTIAL_ON_DEVICE ? LLAMA_STATE_SEQ_FLAGS_ON_DEVICE : 0))
#define OF_SEQUENCE(function, ...) (extent == SEQUENCE ? function(__VA_ARGS__) : function##_ext(__VA_ARGS__, STATE_FLAGS))
#else
#define OF_SEQUENCE(function, ...) function(__VA_ARGS__)
#endif

static size_t state_size(int32_t sequence, enum extent extent) {
    return extent == WHOLE ? llama_state_get_size(context) : OF_SEQUENCE(llama_state_seq_get_size, context, sequence);
}

static size_t save(int32_t sequence, enum extent extent, uint8_t *bytes, size_t size) {
    if (extent == WHOLE) return llama_state_get_data(context, bytes, size);
    return OF_SEQUENCE(llama_state_seq_get_data, context, bytes, size, sequence);
}

static size_t restore(int32_t sequence, enum extent extent, const uint8_t *bytes, size_t size) {
    if (extent == WHOLE) return llama_state_set_data(context, bytes, size);
    return OF_SEQUENCE(llama_state_seq_set_data, context, bytes, size, sequence);
}

/* A table of learned positions ends where training did. */
static uint32_t overfilling_length(void) {
    uint32_t beyond = llama_n_ctx(context) + llama_n_batch(context), trained = llama_model_n_ctx_train(model);
    return beyond < trained ? beyond : trained;
}

static void set_embeddings(bool on) { llama_set_embeddings(context, on); }

/* LORA */

static bool load_lora(const char *model_path, const char *scratch_path) {
    return write_lora(model_path, scratch_path) && (lora = llama_adapter_lora_init(model, scratch_path));
}

static bool set_lora(bool on) {
#ifdef HAS_llama_set_adapters_lora
    return llama_set_adapters_lora(context, &lora, on, (float[]){1}) == 0;
#else
    llama_clear_adapter_lora(context);
    return !on || llama_set_adapter_lora(context, lora, 1) == 0;
#endif
}

/* Learned absolute positions are part of the cached values, so no shift can be exact there. */
static bool can_shift(void) {
    return llama_memory_can_shift(llama_get_memory(context)) &&
           (llama_model_rope_type(model) != LLAMA_ROPE_TYPE_NONE || llama_model_is_recurrent(model));
}

static void shift(int32_t sequence, int32_t from, int32_t by) {
    llama_memory_seq_add(llama_get_memory(context), sequence, from, -1, by);
}

#define CONTEXT_FUNCTIONS(X)                                                                                          \
    X(clear) X(decode) X(logits) X(remove_range) X(holds_window) X(keep) X(copy) X(can_shift) X(shift) X(state_size)  \
    X(save) X(restore) X(overfilling_length) X(set_embeddings) X(embedding_row) X(load_lora) X(set_lora)
#define FUNCTIONS(X)                                                                                                  \
    X(start) X(load_backends) X(llama_backend_init) X(device_at) X(llama_print_system_info)                           \
    X(llama_max_parallel_sequences) X(reset_model) X(reset_context) X(set) X(has_setting) X(load_model)               \
    X(vocabulary_size) X(added_bos) X(adds_eos) X(tokenize) X(piece) X(open_context) X(observe) X(describe_tensor)    \
    X(argument) X(ggml_backend_tensor_get) X(ggml_backend_tensor_set) X(compute_on_cpu) X(has_memory) X(version)      \
    X(architecture_name) X(type_name) X(list_tensors) CONTEXT_FUNCTIONS(X)
#define FIELD(name) __typeof__(name) *name##_;
#define ADDRESS(name) name,

const struct adapter { FUNCTIONS(FIELD) } pplfuzz_adapter = { FUNCTIONS(ADDRESS) };
