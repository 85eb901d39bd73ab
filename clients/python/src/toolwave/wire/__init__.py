"""What clients and servers agree on beyond the protos: errors, limits and the token file."""
