"""Finding an agent by what it does, and calling it through a gateway."""
