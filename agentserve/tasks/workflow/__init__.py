"""What `ctx` does in a task: the journal that makes a rerun do what the first run did."""
