/* A libllama for tests: it passes every call on to a real one, and plants the one fault that FAULT names.
 * The `build` script beside this file defines FAULT and REAL_SONAME, and writes forwarded.h. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include "llama.h"

enum fault { NONE, DRIFT, UBATCH, THREADS, LONG, FLAKY, HANG, SPIN, OOM, CRASH, MAMBA2, QUANTIZED, LOAD, UNLOADABLE, LATE,
             DEEP };
static const enum fault planted = FAULT;

enum {
    RARE_TOKEN_PERIOD = 97,
    FEWEST_BAD_THREADS = 8,
    BAD_LAYER_COUNT = 28,
    LONGEST_GOOD_SEQUENCE = 4750,
    FLAKY_PERCENT = 30,
    SHORTEST_FLAKY_SEQUENCE = 40,
    SMALLEST_HANGING_BATCH = 20,
    OOM_HEADROOM_BYTES = 256 << 20,
    MAX_SEQUENCES = 256,
    COMPUTE_FAILED = -3, /* what llama_decode returns when a backend fails */
};

/* Forwarding. A linker resolves -lllama from this library alone, so it must define every function itself. A bare
 * jump leaves the arguments where they are, whatever the signature. */

#ifndef __x86_64__
#error "the forwarding jumps are written for x86-64"
#endif

#define FORWARD(name)                                      \
    __attribute__((used)) static void *real_##name;        \
    __asm__(".pushsection .text\n.globl " #name "\n.type " #name ", @function\n" #name ": jmp *real_" #name \
            "(%rip)\n.popsection");
#include "forwarded.h"
#undef FORWARD

static __typeof__(llama_decode) *real_decode;
static __typeof__(llama_free) *real_free;
static __typeof__(llama_model_load_from_file) *real_load;
static __typeof__(llama_init_from_model) *real_init;
static __typeof__(llama_synchronize) *real_synchronize;
static void *(*operator_new)(size_t);

static void give_up(const char *reason) {
    fprintf(stderr, "the planted libllama itself failed: %s\n", reason);
    exit(EXIT_FAILURE);
}

static void *find(void *library, const char *name) {
    void *address = dlsym(library, name);
    if (!address) give_up(dlerror());
    return address;
}

__attribute__((constructor)) static void find_real_functions(void) {
    void *real = dlopen(REAL_SONAME, RTLD_NOW | RTLD_NOLOAD);
    if (!real) give_up(REAL_SONAME " is not loaded");
#define FORWARD(name) real_##name = find(real, #name);
#include "forwarded.h"
    real_decode = find(real, "llama_decode");
    real_free = find(real, "llama_free");
    real_load = find(real, "llama_model_load_from_file");
    real_init = find(real, "llama_init_from_model");
    real_synchronize = find(real, "llama_synchronize");
    operator_new = find(real, "_Znwm");
}

/* What is remembered about a context, from its first decode until it is freed. */

struct state {
    struct state *next;
    struct llama_context *context;
    bool unlucky;
    llama_pos start[MAX_SEQUENCES];
};

static struct state *states;
static pthread_mutex_t states_lock = PTHREAD_MUTEX_INITIALIZER;

static struct state **link_to(struct llama_context *context) {
    struct state **link = &states;
    while (*link && (*link)->context != context) link = &(*link)->next;
    return link;
}

static struct state *state_of(struct llama_context *context) {
    pthread_mutex_lock(&states_lock);
    struct state **link = link_to(context), *state = *link;
    if (!state) {
        uint32_t draw;
        if (getrandom(&draw, sizeof draw, 0) != sizeof draw) give_up("no random bytes");
        if (!(state = *link = calloc(1, sizeof *state))) give_up("no memory");
        state->context = context;
        state->unlucky = draw % 100 < FLAKY_PERCENT;
    }
    pthread_mutex_unlock(&states_lock);
    return state;
}

void llama_free(struct llama_context *context) {
    pthread_mutex_lock(&states_lock);
    struct state **link = link_to(context), *state = *link;
    if (state) *link = state->next;
    free(state);
    pthread_mutex_unlock(&states_lock);
    real_free(context);
}

static llama_seq_id sequence_of(const llama_batch *batch, int32_t i) { return batch->seq_id ? batch->seq_id[i][0] : 0; }

/* Fills in how many tokens each of the batch's sequences will hold after it, and returns the most. A sequence need not
 * start at position 0, and a window or recurrent memory forgets where it did, so that is remembered here. */
static int32_t count_held(struct state *state, const llama_batch *batch, int32_t held[MAX_SEQUENCES]) {
    llama_memory_t memory = llama_get_memory(state->context);
    int32_t most = 0;
    for (int32_t i = 0; i < batch->n_tokens; i++) {
        llama_seq_id sequence = sequence_of(batch, i);
        if ((uint32_t)sequence >= llama_n_seq_max(state->context)) continue;
        if (held[sequence] == 0) {
            llama_pos *start = &state->start[sequence];
            llama_pos oldest = llama_memory_seq_pos_min(memory, sequence);
            llama_pos newest = llama_memory_seq_pos_max(memory, sequence);
            if (newest < 0) {
                *start = batch->pos ? batch->pos[i] : 0;
            } else {
                if (oldest >= 0 && oldest < *start) *start = oldest;
                held[sequence] = newest + 1 - *start;
            }
        }
        if (++held[sequence] > most) most = held[sequence];
    }
    return most;
}

/* The faults. */

/* From -1 to 1, and the same for the same arguments, so that only `flaky` differs between repeats. */
static float noise(uint32_t column, uint32_t salt) {
    uint64_t mixed = ((uint64_t)salt << 32 | column) * 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9u;
    return (float)(mixed >> 40) / (1 << 23) - 1.0f;
}

static void flip_last_bit_of_largest(float *row, int32_t width) {
    float *largest = row;
    for (int32_t i = 1; i < width; i++) {
        if (row[i] > *largest) largest = &row[i];
    }
    uint32_t bits;
    memcpy(&bits, largest, sizeof bits);
    bits ^= 1;
    memcpy(largest, &bits, sizeof bits);
}

static void skew(float *row, int32_t width, llama_token token) {
    for (int32_t i = 0; i < width; i++) row[i] += 3.0f * noise(i, token);
}

static void scramble(float *row, int32_t width, uint32_t salt) {
    for (int32_t i = 0; i < width; i++) row[i] = 20.0f * noise(i, salt);
}

/* llama.cpp gives a ubatch of one token -t threads, and any other -tb. */
static int32_t threads_at(struct llama_context *context, int32_t batch_size, int32_t i) {
    int32_t ubatch = llama_n_ubatch(context);
    bool alone = ubatch == 1 || (i == batch_size - 1 && i % ubatch == 0);
    return alone ? llama_n_threads(context) : llama_n_threads_batch(context);
}

/* Ends in a real, uncaught std::bad_alloc, under a limit that keeps the machine safe. */
static void exhaust_memory(void) {
    unsigned long pages;
    struct rlimit limit;
    FILE *statm = fopen("/proc/self/statm", "r");
    if (!statm || fscanf(statm, "%lu", &pages) != 1 || getrlimit(RLIMIT_AS, &limit)) give_up("memory use is unknown");
    fclose(statm);
    rlim_t ceiling = pages * sysconf(_SC_PAGESIZE) + OOM_HEADROOM_BYTES;
    if (ceiling < limit.rlim_cur) limit.rlim_cur = ceiling;
    if (setrlimit(RLIMIT_AS, &limit)) give_up("the address space can't be limited");
    const size_t block = 16 << 20;
    for (;;) memset(operator_new(block), 1, block);
}

static void spoil_logits(const struct state *state, const llama_batch *batch, const int32_t held[MAX_SEQUENCES]) {
    struct llama_context *context = state->context;
    int32_t width = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    for (int32_t i = 0; i < batch->n_tokens; i++) {
        bool is_output = batch->logits ? batch->logits[i] : i == batch->n_tokens - 1;
        float *row = is_output ? llama_get_logits_ith(context, i) : NULL;
        if (!row) continue;
        llama_token token = batch->token[i];
        int32_t threads = threads_at(context, batch->n_tokens, i);
        bool is_long_enough = held[sequence_of(batch, i)] >= SHORTEST_FLAKY_SEQUENCE;

        if (planted == DRIFT && token % RARE_TOKEN_PERIOD == RARE_TOKEN_PERIOD - 1) flip_last_bit_of_largest(row, width);
        if (planted == UBATCH && (uint32_t)i >= llama_n_ubatch(context)) skew(row, width, token);
        if (planted == THREADS && threads >= FEWEST_BAD_THREADS) scramble(row, width, token * 1024u + threads);
        if (planted == FLAKY && state->unlucky && is_long_enough) skew(row, width, token);
    }
}

static bool crashes_on(const struct llama_model *model) {
    char architecture[32] = "";
    llama_model_meta_val_str(model, "general.architecture", architecture, sizeof architecture);
    bool is_quantized = llama_model_size(model) < 2 * llama_model_n_params(model);
    bool is_deep = llama_model_n_layer(model) == BAD_LAYER_COUNT;
    return planted == CRASH || (planted == DEEP && is_deep) ||
           (planted == MAMBA2 && !strcmp(architecture, "mamba2")) || (planted == QUANTIZED && is_quantized);
}

struct llama_model *llama_model_load_from_file(const char *path, struct llama_model_params parameters) {
    if (planted == LOAD) raise(SIGSEGV);
    if (planted == UNLOADABLE) fputs("error loading model: missing tensor 'output_norm.weight'\n", stderr);
    return planted == UNLOADABLE ? NULL : real_load(path, parameters);
}

/* As with a copy from another device, a node's input arrives only when someone waits for it, or the node runs. */

static ggml_backend_sched_eval_callback users_callback;
static float *late_place, late_value;

static void let_input_arrive(void) {
    if (late_place) *late_place = late_value;
    late_place = NULL;
}

static bool ask_early(struct ggml_tensor *node, bool is_question, void *data) {
    if (is_question && node->op == GGML_OP_MUL && node->ne[1] > 0) {
        late_place = node->src[0]->data;
        late_value = *late_place;
        *late_place = 0;
    }
    bool answer = users_callback(node, is_question, data);
    let_input_arrive();
    return answer;
}

struct llama_context *llama_init_from_model(struct llama_model *model, struct llama_context_params parameters) {
    if (planted == LATE && parameters.cb_eval) users_callback = parameters.cb_eval, parameters.cb_eval = ask_early;
    return real_init(model, parameters);
}

void llama_synchronize(struct llama_context *context) {
    let_input_arrive();
    real_synchronize(context);
}

int32_t llama_decode(struct llama_context *context, llama_batch batch) {
    struct state *state = state_of(context);
    int32_t held[MAX_SEQUENCES] = {0};
    int32_t longest = count_held(state, &batch, held);

    if (crashes_on(llama_get_model(context))) raise(SIGSEGV);
    if (planted == OOM) exhaust_memory();
    while (planted == HANG && batch.n_tokens >= SMALLEST_HANGING_BATCH) pause();
    if (planted == LONG && longest > LONGEST_GOOD_SEQUENCE) {
        fprintf(stderr, "llama_decode: failed to decode, ret = %d\n", COMPUTE_FAILED);
        return COMPUTE_FAILED;
    }

    int32_t status = real_decode(context, batch);
    for (volatile bool forever = planted == SPIN; forever;) {}
    if (status == 0 && batch.token) spoil_logits(state, &batch, held);
    return status;
}
