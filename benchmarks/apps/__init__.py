"""The servers that are measured. All do the same work, each as its own documentation would have it."""
