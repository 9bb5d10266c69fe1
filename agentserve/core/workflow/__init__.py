"""The values of a skill's steps, signals, approvals and usage, which hold in a task and outside one."""
