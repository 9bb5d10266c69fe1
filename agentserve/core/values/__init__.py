"""JSON text, Python types and the schemas between them."""
