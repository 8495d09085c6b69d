defaults:
  - command
  - data: null
