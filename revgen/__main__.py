"""`python -m revgen`, the same as the `revgen` command."""

from revgen.cli import main

main()
