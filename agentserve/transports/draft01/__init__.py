"""What callers of draft-narvaneni-agent-uri-01, and of its reference client, expect."""
