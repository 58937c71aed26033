"""One run's life: starting the probes, collecting what they see, and keeping the reports."""
