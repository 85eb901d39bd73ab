"""The budget service: measures a backend's prefill, predicts it, and warns before it gets slow."""
