"""Each transport turns bytes into calls and events into bytes. None of them decides anything."""
