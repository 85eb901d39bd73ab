version: v2
clean: true
inputs:
  - directory: ../../protos
plugins:
  - local: node_modules/.bin/protoc-gen-ts_proto
    out: src/generated
    opt:
      - outputServices=generic-definitions
      - outputJsonMethods=false
      - useExactTypes=false
      - unrecognizedEnum=false
      - importSuffix=.js
      - annotateFilesWithVersion=false
