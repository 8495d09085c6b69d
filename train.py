"""`python train.py key=value ...`, the same as `revgen train`."""

import sys

from revgen.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
