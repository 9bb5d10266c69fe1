"""The caller's side: URIs, the resolver and one connector per binding."""
