"""Chips, platforms, counters and traces. Nothing here imports a framework into the kernel."""
