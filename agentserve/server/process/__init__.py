"""The server as one process, or as a supervisor and its workers."""
