"""Rate limits and quotas: the rules, the counters that processes share, and their enforcement."""
