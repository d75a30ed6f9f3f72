"""The small detector that `demo` checks: its code, cfg, names and trained checkpoint."""
