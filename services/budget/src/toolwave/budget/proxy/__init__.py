"""An HTTP proxy that gives the budget service to any agent whose base URL can be changed."""
