"""`toolwave mcp`: the dispatcher as an MCP server."""
