{% set repeats = 'getenv("REPEATS") ? atoi(getenv("REPEATS")) : ' ~ fault.repeats %}
{% set rows = "a.n_chunks * SCORED" if needs.chunks else "SCORED" %}
{% set takes = " * TAKES" if needs.takes > 1 else "" %}
{% set counts = not same_text %}
{% set compared = "compared" if counts else rows %}
{% macro on_twin(own, twin) %}{{ own if own == twin else 'strcmp(argv[1], "' ~ stand_in.file ~ '") ? ' ~ own ~ " : " ~ twin }}{% endmacro %}
{% macro is_enough(threshold) %}{{ "differing * 2 >= " ~ compared if threshold and threshold.at_median else "differing > 0" }}{% endmacro %}
{% macro start_llama() %}
    void (*load_backends)(void) = dlsym(dlopen(NULL, RTLD_NOW), "ggml_backend_load_all"); /* some builds need it */
    if (load_backends) load_backends();
{% if "PPLFUZZ_CPU_VARIANT" in knobs %}
    if (getenv("PPLFUZZ_CPU_VARIANT")) load_cpu_variant(getenv("PPLFUZZ_CPU_VARIANT"));
{% endif %}
    llama_backend_init();
{%- endmacro %}
{% macro check_arguments() %}
    if (argc {{ "!= " ~ (models + 2) if two_builds else "< " ~ (models + 1) }}) stop(CANNOT_TELL, "the usage is {{ commands|last }}");
{% if stand_in %}
    if (access(argv[1], R_OK) != 0) argv[1] = "{{ stand_in.file }}", puts("No such model: using its twin."), fflush(stdout);
{% elif has_twin_files %}
    if (access(argv[1], R_OK) != 0) stop(CANNOT_TELL, "no such model; twin-repro.c shows a smaller case on its twin");
{% endif %}
{% if fault.stage == "load" %}
    for (int i = 1; i <= {{ models }}; i++) if (access(argv[i], R_OK) != 0) stop(CANNOT_TELL, "a model can't be read");
{% endif %}
{% endmacro %}
{% macro compare() %}
{% if same_text and (two_tokenizers or fault.symptom == "tokens") %}
    if (a.n_tokens != b.n_tokens || memcmp(a.tokens, b.tokens, a.n_tokens * sizeof *a.tokens))
        stop({{ "FAULT" if fault.symptom == "tokens" else "CANNOT_TELL" }}, "the sides tokenize the text differently");
{% endif %}
{% if fault.symptom == "non-finite" %}
    bool finite_a = is_finite(a), finite_b = is_finite(b);
{% if not fault.both_may_fail %}
    if (!finite_a && !finite_b) stop(CANNOT_TELL, "both sides give NaN or infinity");
{% endif %}
    if (!finite_a || !finite_b) stop(FAULT, finite_a ? "side b gives NaN or infinity" : "side a gives NaN or infinity");
{% elif compares %}
{% set own = fault.threshold %}
{% set twin = stand_in.threshold if own and stand_in and stand_in.threshold else own %}
{% set measure = "worst_take" if takes else "kl_divergence" if own else "largest_gap" %}
{% if two_tokenizers %}
    if (a.n_vocab != b.n_vocab) stop(CANNOT_TELL, "the vocabularies differ");
{% endif %}
{% if needs.chunks and two_chunk_counts %}
    if (b.n_chunks < a.n_chunks) a.n_chunks = b.n_chunks;
{% endif %}
    int differing = 0{{ ", compared = 0" if counts }};
{% if own %}
    double worst = 0, limit = {{ on_twin(own.kl, twin.kl) }}; /* {{ "rounding explains " ~ own.noise ~ ", and the finding had " ~ own.found if own.kl == twin.kl else "far above rounding" }} */
{% else %}
    double worst = 0;
{% endif %}
    for (long row = 0, n = a.n_vocab{{ takes }}; row < {{ rows }}; row++) {
{% if counts %}
        long start = row / SCORED * CHUNK, seen = CHUNK / 2 + row % SCORED + 1; /* only equal tokens must agree */
        if (memcmp(a.tokens + start, b.tokens + start, seen * sizeof *a.tokens)) continue;
{% endif %}
{% if not fault.both_may_fail %}
        const float *x = a.logits + row * n, *y = b.logits + row * n;
        if ({{ measure }}(x, x, n) && {{ measure }}(y, y, n)) stop(CANNOT_TELL, "both sides give NaN or infinity");
{% endif %}
{% set pair = "a.logits + row * n, b.logits + row * n" if fault.both_may_fail else "x, y" %}
        double size = {{ measure }}({{ pair }}, n);
        if (!(size > -1)) stop(FAULT, "a side gives NaN, infinity or logits out of range");
        differing += {{ "size > limit" if own else "memcmp(" ~ pair ~ ", n * sizeof(float)) != 0" }}{{ ", " if own or not fault.both_may_fail else ";\n        " }}{{ "compared++, " if counts }}worst = size > worst ? size : worst;
    }
{% if counts %}
    if (compared == 0) stop(CANNOT_TELL, "the sides share no scored position");
{% endif %}
{% if own %}
    printf("KL is above %.2e at %d of %d positions; the worst is %.2e\n", limit, differing, {{ compared }}, worst);
    if ({{ on_twin(is_enough(own), is_enough(twin)) }}) stop(FAULT, "{{ "the sides differ by more than rounding explains" if own.at_median == twin.at_median else "it is not rounding" }}");
{% else %}
    printf("logits differ at %d of %d positions, by up to %.2e\n", differing, {{ compared }}, worst);
    if (differing > 0) stop(FAULT, "the sides should agree in every bit");
{% endif %}
{% endif %}
{% endmacro %}
{% if fault.threshold %}
static double kl_divergence(const float *a, const float *b, long n) {
    double (*exp)(double) = dlsym(dlopen(NULL, RTLD_NOW), "exp"), (*log)(double) = dlsym(dlopen(NULL, RTLD_NOW), "log");
    double top = a[0], sum_a = 0, sum_b = 0, gap = 0; /* exp and log come with libllama, so -lm isn't needed */
    for (long i = 0; i < n; i++) top = a[i] > top ? a[i] : top;
    for (long i = 0; i < n; i++) sum_a += exp(a[i] - top), sum_b += exp(b[i] - top);
    for (long i = 0; i < n; i++) gap += exp(a[i] - top) > 0 ? exp(a[i] - top) * ((double)a[i] - b[i]) : 0;
    return gap / sum_a + log(sum_b / sum_a);
}

{% elif compares %}
static double largest_gap(const float *a, const float *b, long n) {
    double largest = 0;
    for (long i = 0; i < n; i++) {
        double gap = a[i] == b[i] ? 0 : a[i] > b[i] ? a[i] - b[i] : b[i] - a[i];
        if (gap > largest || gap != gap) largest = gap; /* a NaN stays */
    }
    return largest;
}

{% elif fault.symptom == "non-finite" %}
/* A logit of minus infinity only bans a token. */
static bool is_finite(struct result side) {
    for (long row = 0, n = side.n_vocab; row < {{ "side.n_chunks * " if needs.chunks }}SCORED{{ takes }}; row++) {
        long banned = 0;
        for (const float *logit = side.logits + row * n; logit < side.logits + (row + 1) * n; logit++)
            if (!(*logit < INFINITY) || (*logit == -INFINITY && ++banned == n)) return false;
    }
    return true;
}

{% endif %}
{% if takes and compares %}
/* The route takes some rows several times. */
static double worst_take(const float *a, const float *b, long n) {
    double worst = 0;
    for (long take = 0, at = 0; take < TAKES; take++, at += n / TAKES) {
        double size = {{ "kl_divergence" if fault.threshold else "largest_gap" }}(a + at, b + at, n / TAKES);
        if (size > worst || size != size) worst = size;
    }
    return worst;
}

{% endif %}
{% if not apart %}
int main(int argc, char **argv) {
{{ check_arguments() }}    for (int repeats = {{ repeats }}, status; fork() > 0; repeats--) {
        if (wait(&status) < 0 || !WIFEXITED(status)) stop(CANNOT_TELL, "llama.cpp crashed, which is another fault");
        if (status != 0 || repeats <= 1) return WEXITSTATUS(status); /* each round is a new process */
    }
    if (!getenv("VERBOSE")) dup2(fileno(fopen("/dev/null", "w")), STDERR_FILENO);
{{ start_llama() }}
    struct result a = run_side('a', argv), b = run_side('b', argv); /* a isn't freed, so b can't inherit its values */
{{ compare() }}    puts("The fault does not show.");
}
{% else %}
static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

{% if not fails %}
enum { RESULT_FILE = 9 };

/* Writes or reads a part of a side's result. */
static void *pass(FILE *file, bool writes, void *data, size_t size) {
    if (!data) data = malloc(size);
    if ((writes ? fwrite(data, 1, size, file) : fread(data, 1, size, file)) != size || (writes && fflush(file)))
        stop(CANNOT_TELL, "a side's result could not be passed on");
    return data;
}

static void pass_result(FILE *file, bool writes, struct result *it) {
    pass(file, writes, it, sizeof *it);
    it->tokens = pass(file, writes, writes ? it->tokens : NULL, it->n_tokens * sizeof *it->tokens);
{% if keeps_logits %}
    size_t row = it->n_vocab{{ takes }} * sizeof *it->logits;
    it->logits = pass(file, writes, writes ? it->logits : NULL, row * SCORED{{ " * it->n_chunks" if needs.chunks }});
{% endif %}
}

static void compare(struct result a, struct result b, char **argv) {
    (void)argv;
{{ compare() }}    free(a.tokens), free(b.tokens){{ ", free(a.logits), free(b.logits)" if keeps_logits }};
}

{% endif %}
{% macro be_side() %}
    if (!getenv("VERBOSE")) llama_log_set(log_errors, NULL);
{{ start_llama() }}
    run_side(side, argv);
{% if not fails %}
    if (result.n_tokens < 0) stop(CANNOT_TELL, "the text has too many tokens");
    pass_result(fdopen(RESULT_FILE, "w"), true, &result);
{% endif %}
    _exit(0);
{%- endmacro %}
{% if execs %}
static void be_side(char side, char **argv) {
{{ be_side() }}
}

{% endif %}
static bool succeeds(char side, char **argv{{ ", struct result *out" if not fails }}) {
{% if not fails %}
    FILE *file = tmpfile();
    if (!file) stop(CANNOT_TELL, "no temporary file could be made");
{% endif %}
    if (fflush(stdout), fork() == 0) { /* a new process, since memory left by another run can hide a fault */
{% if not fails %}
        dup2(fileno(file), RESULT_FILE);
{% endif %}
        setenv("GGML_NO_BACKTRACE", "1", 1), setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
{% if fault.stage == "tokenize" %}
        /* Just under the usual 8 MiB: the text was shrunk to the edge in a program whose stack starts deeper. */
        setrlimit(RLIMIT_STACK, &(struct rlimit){8000 << 10, 8000 << 10});
{% endif %}
{% if fault.time_limit %}
        alarm(getenv("TIME_LIMIT") ? atoi(getenv("TIME_LIMIT")) : {{ fault.time_limit }});
{% endif %}
{% if execs %}
        setenv("REPRO_SIDE", side == 'a' ? "a" : "b", 1), setenv("OMP_WAIT_POLICY", "passive", 1);
{% for switch in switches %}
        unsetenv("{{ switch }}");
{% endfor %}
{% for lines in variables %}
{% if lines %}
        if (side == '{{ "a" if loop.first else "b" }}') {
{% for line in lines %}
            {{ line }}
{% endfor %}
        }
{% endif %}
{% endfor %}
        execvp({{ "argv[side == 'a' ? 0 : " ~ (models + 1) ~ "]" if two_builds else "argv[0]" }}, argv);
        _exit(127);
{% else %}
    {{ be_side()|indent(4) }}
{% endif %}
    }
    int status;
    if (wait(&status) < 0) stop(CANNOT_TELL, "no process could be started");
    if (WEXITSTATUS(status) == CANNOT_TELL) exit(CANNOT_TELL);
{% if execs %}
    if (WEXITSTATUS(status) == 127) stop(CANNOT_TELL, "a side's program could not be started");
{% endif %}
    if (status != 0) printf("side %c: %s\n", side, {{ 'WTERMSIG(status) == SIGALRM ? "hangs"' if fault.time_limit else "WTERMSIG(status) ? strsignal(WTERMSIG(status))" }} : "fails");
{% if not fails %}
    else rewind(file), pass_result(file, false, out);
    fclose(file);
{% endif %}
    return status == 0;
}

int main(int argc, char **argv) {
{{ check_arguments() }}{% if execs %}
    if (getenv("REPRO_SIDE")) be_side(*getenv("REPRO_SIDE"), argv);
{% endif %}
    for (int repeats = {{ repeats }}; repeats > 0; repeats--) {
{% if fails %}
        bool a = succeeds('a', argv), b = succeeds('b', argv);
{% if not fault.both_may_fail %}
        if (!a && !b) stop(CANNOT_TELL, "both sides fail");
{% endif %}
        if (!a || !b) stop(FAULT, "llama.cpp fails on a valid run");
{% else %}
        struct result a, b;
        if (!succeeds('a', argv, &a) || !succeeds('b', argv, &b))
            stop(CANNOT_TELL, "a side fails, which is another fault");
        compare(a, b, argv);
{% endif %}
    }
    puts("The fault does not show.");
}
{% endif %}
