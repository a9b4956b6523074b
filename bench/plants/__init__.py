"""Bugs put into the built-in llama.cpp's source, each behind a switch. To add one, declare it in `real.py`."""
