"""Native code that every kernel shares: the launcher that Python calls, and the thread pool."""
