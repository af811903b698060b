"""The training thread, where the core's jobs are done."""
