"""Bugs put into the built-in llama.cpp's source, each behind a switch. `recall.SETS` has their tables."""
