version: v2
lint:
  use: [STANDARD, COMMENT_ENUM, COMMENT_MESSAGE, COMMENT_RPC, COMMENT_SERVICE]
  # The services are named for what they are: `Dispatcher`, not `DispatcherService`.
  except: [SERVICE_SUFFIX]
