"""The one way from a request to a verdict: reference, files, engine, verdict, and then keeping."""
