{% set compares = fault.symptom in ["bits", "divergence"] %}
{% set places = "override-tensor" in knobs or "cpu-moe" in knobs or "n-cpu-moe" in knobs %}
{% set fails = fault.symptom == "failure" %}
/* Shows a `{{ fault.verdict }}` finding of pplfuzz's through llama.h alone. VERBOSE=1 shows llama.cpp's log.
{% for command in commands %}
 *   {{ command }}
{% endfor %}
 * Exits 1 when the fault shows, 0 when it doesn't, and 125 when it can't tell. */
{% if unknown_flag %}
#include <stdio.h>

int main(void) {
    printf("Cannot tell: only llama-perplexity knows the flag %s, so run {{ stem }}.sh.\n", {{ unknown_flag }});
    return 125;
}
{% else %}
{% if "PPLFUZZ_CPU_VARIANT" in knobs %}
#define _GNU_SOURCE
{% endif %}
#include <dlfcn.h>
{% if fault.symptom == "non-finite" %}
#include <math.h>
{% endif %}
{% if fault.time_limit %}
#include <signal.h>
{% endif %}
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
{% if apart %}
#include <sys/resource.h>
{% endif %}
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
#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* older builds have only these calls */
enum { FAULT = 1, {{ "REFUSED = 3, " if fails }}CANNOT_TELL = 125, MAX_TOKENS = {{ max_tokens }}{{ ", CHUNK = " ~ chunk if decodes }}{{ ", SCORED = CHUNK - 1 - CHUNK / 2" if keeps_logits }}{{ ", TAKES = " ~ needs.takes if needs.takes > 1 }} };
{% for text in texts %}
{% if text.leads %}
static const char {{ text.name }}[] = {{ text.literal }};
{% else %}
static const char {{ text.name }}[{{ text.length }} + 1]; /* at the end of this file */
{% endif %}
{% endfor %}
static struct result { int n_vocab, n_tokens{{ ", n_chunks" if needs.chunks }}; llama_token *tokens; {{ "float *logits; " if keeps_logits }}} result;
{% if has_prelude %}
static struct llama_model *model;
static const struct llama_vocab *vocab;
static int chunk_size;
{% endif %}
{% if decodes %}
static struct llama_context *context;
{% endif %}

static void stop(int code, const char *why) {
    printf("%s: %s\n", code == FAULT ? "The fault shows" : {{ 'code == REFUSED ? "Refused" : ' if fails }}"Cannot tell", why);
    fflush(stdout), _exit(code);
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
{% if "PPLFUZZ_CPU_VARIANT" in knobs %}

/* Puts another variant of the CPU backend, from the same folder, in the place of the best. */
static void load_cpu_variant(const char *name) {
    ggml_backend_reg_t best = ggml_backend_reg_by_name("CPU");
    char path[4096];
    Dl_info file;
    const char *own = best && dladdr(best, &file) ? strstr(file.dli_fname, "ggml-cpu-") : NULL;
    if (!own) stop(CANNOT_TELL, "this build has no CPU variants");
    snprintf(path, sizeof path, "%.*sggml-cpu-%s.so", (int)(own - file.dli_fname), file.dli_fname, name);
    ggml_backend_unload(best);
    if (!ggml_backend_load(path)) stop(CANNOT_TELL, "one of the CPU variants doesn't load here");
}
{% endif %}
{% if observes %}

/* Asking for every node makes llama.cpp compute them one at a time. */
static inline bool each_node(struct ggml_tensor *node, bool ask, void *data) { return (void)node, (void)ask, (void)data, true; }
{% endif %}
{% if frees %}

/* Freed memory is overwritten, so that output which is never written can't inherit right values. */
static void release(bool model_too) {
#ifdef __GLIBC__
    mallopt(M_PERTURB, 0xc0);
#endif
    llama_free(context);
    if (model_too) llama_model_free(model);
#ifdef __GLIBC__
    mallopt(M_PERTURB, 0);
#endif
}
{% endif %}
{% if decodes %}

{% include "repro-decode.c" %}
{% endif %}

static {{ "void" if apart else "struct result" }} run_side(char side, char **argv) {
{% if sides_are_alike %}
    (void)side;
{% endif %}
{% for line in lines %}
    {{ line }}
{% endfor %}
{% if not apart %}
    return result;
{% endif %}
}

{% include "repro-verdict.c" %}
{% for text in texts if not text.leads %}

static const char {{ text.name }}[{{ text.length }} + 1] =
    {{ text.literal }};
{% endfor %}
{% endif %}
