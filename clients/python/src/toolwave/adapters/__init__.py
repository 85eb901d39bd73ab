"""Orders an agent framework's tool calls. Import the module that is named for your framework."""
