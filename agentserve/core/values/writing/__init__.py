"""The rules by which the encoder converts, checks, mends or refuses a value."""
