"""Generated from protos/toolwave/v1 by `make protos`."""
