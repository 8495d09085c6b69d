defaults:
  - command
  - data: demo
