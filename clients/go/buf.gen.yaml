version: v2
inputs:
  - directory: ../../protos
managed:
  enabled: true
  override:
    - file_option: go_package
      value: toolwave/toolwavepb
plugins:
  - local: [go, tool, protoc-gen-go]
    out: .
    opt: module=toolwave
  - local: [go, tool, protoc-gen-go-grpc]
    out: .
    opt: module=toolwave
