{% if not operation %}
/* The operation that this finding of pplfuzz's is about couldn't be saved alone. docs/audit.md says when that is. */
#include <stdio.h>

int main(void) {
    puts("Cannot tell: only an audit shows this fault, so run `pplfuzz replay` on the finding.");
    return 125;
}
{% else %}
/* Runs one operation on ggml alone, with the inputs that it had in a finding of pplfuzz's.
{% for command in commands %}
 *   {{ command }}
{% endfor %}
 * The file holds the bytes of each input, and then what exact arithmetic gives, with room for any rounding.
 * Exits 1 when the fault shows, 0 when it doesn't, and 125 when it can't tell. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"

static const struct layout { enum ggml_type type; int64_t ne[4]; size_t nb[4]; const char *buffer; bool is_saved; } inputs[] = {
{% for input in operation.inputs %}
    {{ input }},
{% endfor %}
}, output = {{ operation.output }};
static const int32_t parameters[] = { {{- operation.parameters -}} }, threads[] = { {{- operation.threads -}} };
#define COUNT(array) (sizeof array / sizeof *array)

static void give_up(const char *why) { printf("Cannot tell: %s\n", why), exit(125); }

/* Repacked weights lie in one of the CPU's extra buffers. A build without that buffer gets the plain one. */
static ggml_backend_buffer_type_t buffer_type(const char *name) {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        ggml_backend_dev_get_extra_bufts_t extras = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
        if (strcmp(ggml_backend_buft_name(ggml_backend_dev_buffer_type(device)), name) == 0) return ggml_backend_dev_buffer_type(device);
        for (ggml_backend_buffer_type_t *extra = extras ? extras(device) : NULL; extra && *extra; extra++)
            if (strcmp(ggml_backend_buft_name(*extra), name) == 0) return *extra;
    }
    if (strncmp(name, "CPU", 3) != 0) give_up("this build lacks the device");
    return ggml_backend_cpu_buffer_type();
}

static struct ggml_tensor *tensor(struct ggml_context *context, const struct layout *layout, struct ggml_tensor *memory) {
    struct ggml_tensor *t = memory ? ggml_view_tensor(context, memory) : ggml_new_tensor(context, layout->type, 4, layout->ne);
    memcpy(t->ne, layout->ne, sizeof t->ne), memcpy(t->nb, layout->nb, sizeof t->nb);
    if (memory) return ggml_backend_view_init(t), t;
    ggml_backend_buffer_type_t type = buffer_type(layout->buffer);
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, t) + 4096);
    if (!buffer) give_up("there is no room for a tensor");
    ggml_backend_buffer_clear(buffer, 0x7f); /* so that a value which is never written stands out */
    ggml_backend_tensor_alloc(buffer, t, ggml_backend_buffer_get_base(buffer));
    return t;
}

static float value_at(const struct ggml_tensor *t, const char *bytes, int64_t row, int64_t column) {
    int64_t block = ggml_blck_size(t->type);
    float values[256];
    bytes += row % t->ne[1] * t->nb[1] + row / t->ne[1] % t->ne[2] * t->nb[2] + row / t->ne[1] / t->ne[2] * t->nb[3];
    bytes += column / block * t->nb[0];
    if (t->type == GGML_TYPE_F32) return *(const float *)bytes;
    if (t->type == GGML_TYPE_I32) return *(const int32_t *)bytes;
    return ggml_get_type_traits(t->type)->to_float(bytes, values, block), values[column % block];
}

static long wrong_values(FILE *file, int n_threads) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
    struct ggml_tensor *sources[GGML_MAX_SRC] = {0};
    for (size_t i = 0; i < COUNT(inputs); i++) {
        size_t size = ggml_nbytes(sources[i] = tensor(context, &inputs[i], NULL));
        char *bytes = calloc(size, 1);
        if (inputs[i].is_saved && fread(bytes, 1, size, file) != size) give_up("the file is cut off");
        ggml_backend_tensor_set(sources[i], bytes, 0, size), free(bytes);
    }
    struct ggml_tensor *node = tensor(context, &output, {{ "NULL" if operation.overwrites is none else "sources[" ~ operation.overwrites ~ "]" }});
    node->op = GGML_OP_{{ operation.op }};
    memcpy(node->src, sources, sizeof sources), memcpy(node->op_params, parameters, sizeof parameters);
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, node);

    ggml_backend_t backend = NULL;
    for (size_t i = 0; i < ggml_backend_dev_count() && !backend; i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        bool takes_it = ggml_backend_dev_supports_buft(device, ggml_backend_buffer_get_type(node->buffer));
        for (size_t j = 0; j < COUNT(inputs); j++) takes_it &= ggml_backend_dev_supports_buft(device, ggml_backend_buffer_get_type(sources[j]->buffer));
        if (takes_it && ggml_backend_dev_supports_op(device, node)) backend = ggml_backend_dev_init(device, NULL);
    }
    if (!backend) give_up("no backend takes the operation");
    ggml_backend_set_n_threads_t set_threads = (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(ggml_backend_get_device(backend)), "ggml_backend_set_n_threads");
    if (set_threads) set_threads(backend, n_threads);
    if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) give_up("the backend failed");

    char *bytes = malloc(ggml_nbytes(node));
    ggml_backend_tensor_get(node, bytes, 0, ggml_nbytes(node));
    long checked = 0, wrong = 0;
    for (struct { unsigned row, column; float least, most; } exact; fread(&exact, sizeof exact, 1, file) == 1; checked++) {
        float value = value_at(node, bytes, exact.row, exact.column);
        if (!(value >= exact.least && value <= exact.most) && wrong++ < 5)
            printf("row %u, column %u: %.9g, and should be from %.9g to %.9g\n", exact.row, exact.column, value, exact.least, exact.most);
    }
    if (!checked) give_up("the file is cut off");
    printf("%s on %s: %ld of %ld values are wrong\n", ggml_op_desc(node), ggml_backend_name(backend), wrong, checked);
    return wrong;
}

int main(int argc, char **argv) {
{% for line in operation.variables %}
    {{ line }}
{% endfor %}
    FILE *file = fopen(argc > 1 ? argv[1] : "operation.bin", "rb");
    if (!file) give_up("operation.bin can't be read");
    Dl_info library; /* A build whose backends are plug-ins has them beside its libraries, or beside its programs. */
    if (!ggml_backend_dev_count() && dladdr((void *)ggml_backend_dev_count, &library)) {
        char *folder = dirname(strdup(library.dli_fname)), programs[4096];
        ggml_backend_load_all_from_path(folder), snprintf(programs, sizeof programs, "%s/../bin", folder);
        if (!ggml_backend_dev_count()) ggml_backend_load_all_from_path(programs);
    }
    if (!ggml_backend_dev_count()) ggml_backend_load_all();
    for (size_t i = 0; i < COUNT(threads); i++, rewind(file))
        if (wrong_values(file, threads[i])) return puts("The fault shows."), 1;
    return puts("The fault doesn't show."), 0;
}
{% endif %}
