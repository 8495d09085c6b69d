"""revgen: few-step image generation by exact reverse diffusion.

Usage: revgen COMMAND [key=value ...]

  train        Train a model on the demo, a named data set or your own folder
  sample       Draw images from a trained model
  data         Show images as the model gets them, with classes and skipped files
  evaluate     Score a model on held-out images
  encode       Turn images into exact codes
  decode       Turn codes back into those images
  inpaint      Fill in holes in pictures, or extend them
  upscale      Enlarge pictures 2, 4 or 8 times
  vary         Redraw the fine steps of images
  interpolate  Draw a strip from one image to another
  paper        Reproduce the paper's examples as figures and a table

Examples:
  revgen train
  revgen train data.path=~/photos minutes=10 out=runs/photos
  revgen sample model=runs/photos n=100

`revgen COMMAND --help` lists a command's keys. With -m, key=a,b runs a job for each value.
"""

import atexit
import gc
import importlib
import io
import sys

import revgen
from revgen.errors import RevgenError, check_choice

COMMANDS = (
    "train",
    "sample",
    "data",
    "evaluate",
    "encode",
    "decode",
    "inpaint",
    "upscale",
    "vary",
    "interpolate",
    "paper",
)


def main(argv: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with a message and status 1, without a traceback."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    # Full collections walk all that torch and Lightning define, during imports and at the exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may hold any byte.
    try:
        if name in ("-h", "--help", "--version"):
            print(revgen.__version__ if name == "--version" else __doc__.strip())
            return
        check_choice("COMMAND", name, COMMANDS)
        command = importlib.import_module(f"revgen.cli.{name}")
        if {"-h", "--help"} & set(arguments):
            print(str(command.__doc__).strip())
            return
        from revgen.cli.config import launch

        launch(name, command.run, arguments)
    except (RevgenError, OSError) as error:
        sys.exit(f"revgen: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
