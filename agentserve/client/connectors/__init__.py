"""One connector per binding. Each translates; none retries or decides."""
