"""Signed documents: the keys, the signer and the verifier. Import the module that you need, late."""
