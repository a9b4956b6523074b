{% set compares = fault.symptom in ["bits", "divergence"] %}
{% set decoys = "decoy" in helpers %}
{% set places = "override-tensor" in knobs or "cpu-moe" in knobs or "n-cpu-moe" in knobs %}
/* Shows a `{{ fault.verdict }}` finding of pplfuzz's through llama.h alone. side_a() and side_b() are the two set-ups.
 *
{% for command in commands %}
 *   {{ command }}
{% endfor %}
 *
 * For a CMake build, use -I llama.cpp/include -I llama.cpp/ggml/include, and build/bin in place of lib.
 * Exits 1 when the fault shows, 0 when it doesn't, and 125 when it can't tell. VERBOSE=1 shows llama.cpp's log. */
{% if unknown_flag %}
#include <stdio.h>

int main(void) {
    printf("Cannot tell: only llama-perplexity knows the flag %s, so run repro.sh.\n", {{ unknown_flag }});
    return 125;
}
{% else %}
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
{% if frees %}
#ifdef __GLIBC__
#include <malloc.h>
#endif
{% endif %}

{% if decodes and "flash-attn" in knobs %}
#define flash_attn flash_attn_type /* its name in older builds */
{% endif %}
{% if "no-mmap" in knobs %}
#define use_mmap load_mode /* its name in older builds */
{% endif %}
#include "llama.h"

enum { NO_FAULT = 0, FAULT = 1, REFUSED = 3, CANNOT_TELL = 125, RESULT_FILE = 9 };
{% if decodes %}
enum { CHUNK = {{ chunk }}, SCORED = CHUNK - 1 - CHUNK / 2 }; /* as in llama-perplexity, a chunk's second half counts */
{% endif %}

{% for text in texts %}
static const char text_{{ loop.index }}[{{ text.length }} + 1];{{ " /* at the end of this file */" if loop.first else "" }}
{% endfor %}
static char **model_paths;
static struct llama_model *model;
static llama_token *tokens;

/* A side's result is this, the tokens, then the logits of each scored position. */
static struct header { int n_vocab, n_tokens, n_chunks; } header;

static void stop(int code, const char *why) {
    printf("%s: %s\n", code == FAULT ? "The fault shows" : code == REFUSED ? "Refused" : "Cannot tell", why);
    fflush(stdout);
    _exit(code);
}

static void save(const void *data, size_t size, off_t offset) {
    if (pwrite(RESULT_FILE, data, size, offset) != (ssize_t)size) stop(CANNOT_TELL, "the temporary folder is full");
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}
{% if "device" in knobs %}

static inline ggml_backend_dev_t device(const char *name) {
    if (!ggml_backend_dev_by_name(name)) stop(CANNOT_TELL, "this build lacks one of the devices");
    return ggml_backend_dev_by_name(name);
}
{% endif %}
{% if places %}

static ggml_backend_buffer_type_t buffer_type(const char *name) {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(ggml_backend_dev_get(i));
        if (type && strcmp(ggml_backend_buft_name(type), name) == 0) return type;
    }
    stop(CANNOT_TELL, "this build lacks one of the devices");
    return NULL;
}
{% endif %}

static void load(const char *path, struct llama_model_params params) {
    if (access(path, R_OK) != 0) stop(CANNOT_TELL, "the model can't be read");
    model = llama_model_load_from_file(path, params);
    if (!model) stop({{ "REFUSED" if fault.stage == "load" else "CANNOT_TELL" }}, "this build can't load the model");
    header.n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
}

static void tokenize(const char *text, int length) {
    int room = 4 * length + 16;
    tokens = realloc(tokens, room * sizeof *tokens);
    header.n_tokens = llama_tokenize(llama_model_get_vocab(model), text, length, tokens, room, true, false);
    if (header.n_tokens < 0) stop(CANNOT_TELL, "the text has too many tokens");
}
{% if decodes %}

static struct llama_context *context;
static struct llama_batch batch;
static int chunk_size;
static long rows[{{ largest_batch }}]; /* where each token of the batch has its logits saved, or -1 */
{% if has_prelude %}
static bool saving;
{% endif %}
{% if "repeated" in helpers %}
static bool repeated; /* these logits have been saved already */
{% endif %}
{% if "state" in helpers %}
static uint8_t *state;
static size_t state_size;
{% endif %}
{% if decoys %}
static bool decoy; /* feed other tokens, from the chunk's far end, and ask for no logits */
{% endif %}
{% if "late" in helpers %}
static int late; /* added to each position */
{% endif %}

static void open_context(struct llama_context_params params) {
    if (!(context = llama_init_from_model(model, params))) stop(REFUSED, "llama_init_from_model returned NULL");
    batch = llama_batch_init(params.n_batch, 0, 1);
}
{% if frees %}

/* Freed memory is overwritten, so that output which is never written can't inherit right values. */
static void release(bool model_too) {
#ifdef __GLIBC__
    mallopt(M_PERTURB, 0xc0);
#endif
    llama_batch_free(batch);
    llama_free(context);
    if (model_too) llama_model_free(model);
#ifdef __GLIBC__
    mallopt(M_PERTURB, 0);
#endif
}
{% endif %}

static void cut_into_chunks(int size, int at_most) {
    chunk_size = size;
    header.n_chunks = header.n_tokens / size < at_most ? header.n_tokens / size : at_most;
}

/* Adds a chunk's positions, from `from` up to `to`, to the batch. */
static void add(int chunk, long from, long to, llama_seq_id sequence) {
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    for (long position = from; position < to && position < chunk_size; position++) {
        int i = batch.n_tokens++, source = {{ "decoy ? chunk_size - 1 - position : position" if decoys else "position" }};
        bool bos = source == 0 && llama_vocab_get_add_bos(vocab);
        batch.token[i] = bos ? llama_vocab_bos(vocab) : tokens[chunk * chunk_size + source];
        batch.pos[i] = position{{ " + late" if "late" in helpers else "" }};
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = sequence;
        batch.logits[i] = {{ "!decoy && " if decoys else "" }}position >= chunk_size / 2;
        bool scored = {{ "saving && " if has_prelude else "" }}{{ "!repeated && " if "repeated" in helpers else "" }}batch.logits[i] && position < chunk_size - 1;
        rows[i] = scored ? (long)chunk * SCORED + position - CHUNK / 2 : -1;
    }
}

static void decode(void) {
    if (llama_decode(context, batch) != 0) stop(REFUSED, "llama_decode failed");
    size_t start = sizeof header + header.n_tokens * sizeof *tokens, size = header.n_vocab * sizeof(float);
    for (int i = 0; i < batch.n_tokens; i++) {
        if (rows[i] < 0) continue;
        const float *logits = llama_get_logits_ith(context, i);
        if (!logits) stop(REFUSED, "llama_get_logits_ith returned NULL");
        save(logits, size, start + rows[i] * size);
    }
    batch.n_tokens = 0;
}
{% if "feed" in helpers %}

/* Decodes those positions in calls of at most `size` tokens. */
static void feed(int chunk, int from, int to, llama_seq_id sequence, int size) {
    for (; from < to; from += size) {
        add(chunk, from, from + size < to ? from + size : to, sequence);
        decode();
    }
}
{% endif %}
{% if "remove_from" in helpers %}

/* llama.cpp may refuse, and a window cache may have recycled cells that are needed again. */
static bool remove_from(llama_seq_id sequence, int from) {
    if (!llama_memory_seq_rm(llama_get_memory(context), sequence, from, -1)) return false;
    int window = llama_model_n_swa(model), oldest = llama_memory_seq_pos_min(llama_get_memory(context), sequence);
    return window <= 0 || (oldest >= 0 && oldest <= (from > window ? from - window : 0));
}
{% endif %}
{% if "late" in helpers %}

/* Learned absolute positions are part of the cached values, so no shift can be exact there. */
static bool can_shift(void) {
    bool relative = llama_model_rope_type(model) != LLAMA_ROPE_TYPE_NONE || llama_model_is_recurrent(model);
    return relative && llama_memory_can_shift(llama_get_memory(context));
}
{% endif %}
{% endif %}
{% for side in sides %}

static void side_{{ side.name }}(void) {
{% for step in side.steps %}
{% if not loop.first %}

{% endif %}
{% if has_prelude %}
    {{ "saving = true;" if loop.last else "/* An earlier run, whose logits don't count. */" }}
{% endif %}
{% if step.model_settings is not none %}
{% if not loop.first %}
    release(true);
{% endif %}
    {{ "struct llama_model_params " if loop.first else "" }}m = llama_model_default_params();
{% for line in step.model_settings %}
    {{ line }}
{% endfor %}
    load(model_paths[{{ step.model }}], m);
{% endif %}
    tokenize(text_{{ step.text + 1 }}, sizeof text_{{ step.text + 1 }} - 1);
{% if decodes %}
    cut_into_chunks({{ step.batching.chunk }}, {{ [step.batching.chunks or 2147483647, 2147483647]|min }});
{% if step.context_settings is not none %}
{% if step.model_settings is none %}
    release(false);
{% endif %}
    {{ "struct llama_context_params " if loop.first else "" }}c = llama_context_default_params();
{% for line in step.context_settings %}
    {{ line }}
{% endfor %}
    open_context(c);
{% endif %}
    for (int chunk = 0; chunk < header.n_chunks; chunk += {{ step.together }}) { /* {{ step.about_route }} */
        llama_memory_t memory = llama_get_memory(context);
        llama_memory_clear(memory, true);
{% for line in step.statements %}
        {{ line }}
{% endfor %}
    }
{% endif %}
{% endfor %}
}
{% endfor %}

struct result {
    const char *trouble;
    struct header header;
    const llama_token *tokens;
    const float *logits;
};

/* Each side gets a new process: llama.cpp reads its switches once, and memory left by another run can hide a fault. */
static struct result run(const char *side, const char *program, char **argv) {
    struct result result = {0};
    FILE *file = tmpfile();
    fflush(stdout);
    pid_t child = file ? fork() : -1;
    if (child == 0) {
        dup2(fileno(file), RESULT_FILE);
        setenv("REPRO_SIDE", side, 1);
        setenv("OMP_WAIT_POLICY", "passive", 1);
        setenv("GGML_NO_BACKTRACE", "1", 1);
{% for switch in switches %}
        unsetenv("{{ switch }}");
{% endfor %}
{% for side in sides if side.variables %}
        if (*side == '{{ side.name }}') {
{% for line in side.variables %}
            {{ line }}
{% endfor %}
        }
{% endfor %}
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
{% if fault.stage == "tokenize" %}
        /* Just under the usual 8 MiB: the text was shrunk to the edge in another program, whose stack starts deeper. */
        setrlimit(RLIMIT_STACK, &(struct rlimit){8000 << 10, 8000 << 10});
{% endif %}
{% if fault.time_limit %}
        alarm(getenv("TIME_LIMIT") ? atoi(getenv("TIME_LIMIT")) : {{ fault.time_limit }});
{% endif %}
        execvp(program, argv);
        _exit(127);
    }
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) < 0) stop(CANNOT_TELL, "no process could be started");
    if (WIFSIGNALED(status)) result.trouble = WTERMSIG(status) == SIGALRM ? "hangs" : strsignal(WTERMSIG(status));
    else if (WEXITSTATUS(status) == CANNOT_TELL) exit(CANNOT_TELL);
    else if (WEXITSTATUS(status) == 127) stop(CANNOT_TELL, "a side's program could not be started");
    else if (WEXITSTATUS(status) != 0) result.trouble = "fails";
    if (result.trouble) {
        printf("side %s: %s\n", side, result.trouble);
    } else {
        struct header *saved = mmap(NULL, lseek(fileno(file), 0, SEEK_END), PROT_READ, MAP_PRIVATE, fileno(file), 0);
        if (saved == MAP_FAILED) stop(CANNOT_TELL, "a side left no result");
        result.header = *saved;
        result.tokens = (const llama_token *)(saved + 1);
        result.logits = (const float *)(result.tokens + saved->n_tokens);
{% if decodes and fault.stage not in ["load", "tokenize"] and fault.symptom != "tokens" %}
        if (saved->n_chunks == 0) stop(CANNOT_TELL, "the text is shorter than a chunk");
{% endif %}
    }
    fclose(file);
    return result;
}
{% if compares or fault.symptom == "non-finite" %}

/* A logit of minus infinity only bans a token. */
static bool is_finite(struct result side) {
    bool any = false;
    for (long i = 0; i < (long)side.header.n_chunks * SCORED * side.header.n_vocab; i++) {
        if (!(side.logits[i] < INFINITY)) return false;
        any = side.logits[i] > -INFINITY || (any && i % side.header.n_vocab > 0);
        if (!any && (i + 1) % side.header.n_vocab == 0) return false;
    }
    return true;
}
{% endif %}
{% if fault.threshold %}

/* exp and log, so that no other library must be linked. */
static double exponential(double x) {
    if (x < -700) return 0;
    if (x * x < 1e-6) return 1 + x * (1 + x * (0.5 + x * (1 + x / 4) / 6));
    double root = exponential(x / 2);
    return root * root;
}

static double logarithm(double y) { /* of at least 1 */
    double x = 0;
    while (exponential(-x - 0.5) * y > 1) x += 0.5;
    for (int i = 0; i < 6; i++) x += y * exponential(-x) - 1;
    return x;
}

static double log_of_sum(const float *logits, int n) {
    double top = -INFINITY, sum = 0;
    for (int i = 0; i < n; i++) top = logits[i] > top ? logits[i] : top;
    for (int i = 0; i < n; i++) sum += exponential(logits[i] - top);
    return top + logarithm(sum);
}

static double kl_divergence(const float *a, const float *b, int n) {
    double total_a = log_of_sum(a, n), total_b = log_of_sum(b, n), kl = 0;
    for (int i = 0; i < n; i++) {
        double p = exponential(a[i] - total_a);
        if (p > 0) kl += p * ((a[i] - total_a) - (b[i] - total_b));
    }
    return kl;
}
{% endif %}
{% if compares %}

{% if fault.threshold %}
/* Rounding explains a KL of up to {{ fault.threshold.noise }} at the {{ "median" if fault.threshold.at_median else "worst" }} position, and the finding had {{ fault.threshold.found }}. */
static const double THRESHOLD = {{ fault.threshold.kl }};

{% endif %}
static bool differ(struct result a, struct result b) {
    int n = a.header.n_vocab, compared = 0, differing = 0;
    double worst = 0;
    if (n != b.header.n_vocab) stop(CANNOT_TELL, "the vocabularies differ");
    for (int chunk = 0; chunk < a.header.n_chunks && chunk < b.header.n_chunks; chunk++) {
        for (int position = {{ "CHUNK / 2" if same_text else "0" }}; position < CHUNK - 1; position++) {
{% if not same_text %}
            /* Positions are compared for as long as both chunks hold the same tokens. */
            if (a.tokens[chunk * CHUNK + position] != b.tokens[chunk * CHUNK + position]) break;
            if (position < CHUNK / 2) continue;
{% endif %}
            long start = ((long)chunk * SCORED + position - CHUNK / 2) * n;
            const float *x = a.logits + start, *y = b.logits + start;
            compared++;
            if (memcmp(x, y, n * sizeof *x) == 0) continue;
{% if fault.threshold %}
            double kl = kl_divergence(x, y, n);
            worst = kl > worst ? kl : worst;
            if (kl <= THRESHOLD) continue;
{% else %}
            for (int i = 0; i < n; i++) {
                double gap = x[i] > y[i] ? x[i] - y[i] : y[i] - x[i];
                worst = gap > worst ? gap : worst;
            }
{% endif %}
            if (differing++ == 0) printf("first at chunk %d, position %d\n", chunk + 1, position);
        }
    }
    if (compared == 0) stop(CANNOT_TELL, "the sides share no scored position");
{% if fault.threshold %}
    printf("KL is above %.2e at %d of %d positions; the worst is %.2e\n", THRESHOLD, differing, compared, worst);
    return {{ "differing * 2 >= compared" if fault.threshold.at_median else "differing > 0" }};
{% else %}
    printf("logits differ at %d of %d positions, by up to %.2e\n", differing, compared, worst);
    return differing > 0;
{% endif %}
}
{% endif %}

int main(int argc, char **argv) {
    const char *side = getenv("REPRO_SIDE");
    if (argc {{ "!= " ~ (models + 2) if two_builds else "< " ~ (models + 1) }}) stop(CANNOT_TELL, "the usage is {{ commands|last }}");
    if (side) {
        model_paths = argv + 1;
        if (!getenv("VERBOSE")) llama_log_set(log_errors, NULL);
        void (*load_backends)(void) = dlsym(RTLD_DEFAULT, "ggml_backend_load_all"); /* only some builds need it */
        if (load_backends) load_backends();
        llama_backend_init();
        *side == 'a' ? side_a() : side_b();
        save(&header, sizeof header, 0);
        save(tokens, header.n_tokens * sizeof *tokens, sizeof header);
        _exit(0);
    }
{% if fault.repeats > 1 %}
    /* The fault showed in {{ fault.hits }} of {{ fault.runs }} runs. */
{% endif %}
    for (int repeats = getenv("REPEATS") ? atoi(getenv("REPEATS")) : {{ fault.repeats }}; repeats > 0; repeats--) {
        struct result a = run("a", argv[0], argv);
        struct result b = run("b", argv[{{ models + 1 if two_builds else 0 }}], argv);
{% if fault.symptom == "failure" %}
{% if not fault.both_may_fail %}
        if (a.trouble && b.trouble) stop(CANNOT_TELL, "both sides fail");
{% endif %}
        if (a.trouble || b.trouble) stop(FAULT, "llama.cpp fails on a valid run");
{% else %}
        if (a.trouble || b.trouble) stop(CANNOT_TELL, "a side fails, which is another fault");
{% if same_text %}
        if (a.header.n_tokens != b.header.n_tokens || memcmp(a.tokens, b.tokens, a.header.n_tokens * sizeof *tokens))
            stop({{ "FAULT" if fault.symptom == "tokens" else "CANNOT_TELL" }}, "the sides tokenize the text differently");
{% endif %}
{% if fault.symptom != "tokens" %}
        bool finite_a = is_finite(a), finite_b = is_finite(b);
{% if not fault.both_may_fail %}
        if (!finite_a && !finite_b) stop(CANNOT_TELL, "both sides give NaN or infinity");
{% endif %}
        if (!finite_a || !finite_b) stop(FAULT, finite_a ? "side b gives NaN or infinity" : "side a gives NaN or infinity");
{% endif %}
{% if compares %}
        if (differ(a, b)) stop(FAULT, "{{ "the sides differ by more than rounding explains" if fault.threshold else "the sides should agree in every bit" }}");
{% endif %}
{% endif %}
    }
    puts("The fault does not show.");
    return NO_FAULT;
}
{% for text in texts %}

static const char text_{{ loop.index }}[{{ text.length }} + 1] =
    {{ text.literal }};
{% endfor %}
{% endif %}
