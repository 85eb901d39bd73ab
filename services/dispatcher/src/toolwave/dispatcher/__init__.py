"""The dispatcher service: runs batches of tool calls on the Rust scheduler."""
