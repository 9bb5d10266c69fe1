"""The built-in authenticators."""
