"""What the services share: settings, serving, JSON and model formats."""
