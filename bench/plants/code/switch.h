/* The name of the one plant that is on. prefix.py writes it into a copy of the library. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif
extern __attribute__((visibility("default"))) char ggml_plant[];
#ifdef __cplusplus
}
#endif

/* This comes before a file's own feature macros, so it includes nothing. The first test keeps inner loops fast. */
#define planted(name) (ggml_plant[0] == (name)[0] && __builtin_strcmp(ggml_plant, name) == 0)
