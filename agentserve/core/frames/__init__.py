"""Many calls on one connection, written once and without sockets."""
