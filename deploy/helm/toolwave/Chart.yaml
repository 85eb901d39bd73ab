apiVersion: v2
name: toolwave
description: Runs an LLM agent's tool calls as concurrently as is safe, and answers every one
type: application
version: 0.1.0
appVersion: 0.1.0
# The preStop sleep action needs it.
kubeVersion: ">=1.30.0-0"
