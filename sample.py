"""`python sample.py key=value ...`, the same as `revgen sample`."""

import sys

from revgen.cli import main

if __name__ == "__main__":
    main(["sample", *sys.argv[1:]])
