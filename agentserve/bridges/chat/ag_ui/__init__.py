"""AG-UI, which CopilotKit and others speak."""
