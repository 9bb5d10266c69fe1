"""Chat skills behind OpenAI's API: models, Chat Completions and Responses."""
