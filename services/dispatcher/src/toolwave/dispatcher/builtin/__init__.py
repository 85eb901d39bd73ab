"""The tools that the dispatcher brings itself, confined to a workspace."""
