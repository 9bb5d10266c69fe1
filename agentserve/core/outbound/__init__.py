"""What the core knows of calls to other agents. The client carries them out."""
