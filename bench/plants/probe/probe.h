/* Each command returns the exit code. main.c says what they do. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

int print(const float *values, int64_t count);

int product(const char *name, int tokens, int experts, float size);
int hyper(int width, int tokens, int threads);

int shift(int sequences, bool is_unified, const char *path);
int calls(int count, char **steps, const char *path);
int tokens(const char *text, const char *path);
