"""The MQTT 5 binding. `brokers`, `topics` and `local` import no MQTT library."""
