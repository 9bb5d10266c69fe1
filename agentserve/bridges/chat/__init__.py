"""Chat front ends. Each protocol translates the one stream of `events`."""
