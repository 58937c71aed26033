"""From what was recorded to findings. Pure functions that import no framework."""
