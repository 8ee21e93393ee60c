version: v2
modules:
  - path: contracts
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
