/* Prints the values of one small computation, for the plants that `pplfuzz compare` can't reach.
 *
 *   probe product TYPE TOKENS EXPERTS SIZE    MUL_MAT, or MUL_MAT_ID with experts, on positive inputs up to SIZE
 *   probe hyper WIDTH TOKENS THREADS          the operation that ends a hyper-connection
 *   probe shift SEQUENCES split|unified MODEL the last sequence's logits after its cells were moved
 *   probe tokens TEXT MODEL                   the text's tokens
 *   probe calls STEP... MODEL                 the last logits after these steps, on a context of two streams:
 *     decode:SEQUENCE:COUNT  remove:SEQUENCE:FIRST_POSITION  move:SEQUENCE:DISTANCE  restore:SEQUENCE
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "probe.h"

int print(const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) printf("%.9g\n", values[i]);
    return 0;
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char **argv) {
    llama_log_set(log_errors, NULL);
    if (argc == 6 && !strcmp(argv[1], "product")) return product(argv[2], atoi(argv[3]), atoi(argv[4]), atof(argv[5]));
    if (argc == 5 && !strcmp(argv[1], "hyper")) return hyper(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));
    if (argc == 5 && !strcmp(argv[1], "shift")) return shift(atoi(argv[2]), !strcmp(argv[3], "unified"), argv[4]);
    if (argc == 4 && !strcmp(argv[1], "tokens")) return tokens(argv[2], argv[3]);
    if (argc >= 4 && !strcmp(argv[1], "calls")) return calls(argc - 3, argv + 2, argv[argc - 1]);
    return 2;
}
