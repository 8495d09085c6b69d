"""revgen: few-step image generation by exact reverse diffusion.

Usage: revgen COMMAND [key=value ...]

  train        Train a model on the demo, a named data set or your own folder
  sample       Draw images from a trained model
  data         Show images as the model gets them, with classes and skipped files
  evaluate     Score a model on held-out images
  encode       Turn images into latent codes, without loss
  decode       Turn codes back into those images
  inpaint      Fill in holes in pictures, or extend them
  upscale      Enlarge pictures 2, 4 or 8 times
  vary         Draw variations of images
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
import inspect
import io
import sys
from types import ModuleType

import revgen
from revgen import schema
from revgen.errors import RevgenError, check_choice

COMMANDS = (
    *("train", "sample", "data", "evaluate", "encode", "decode"),
    *("inpaint", "upscale", "vary", "interpolate", "paper"),
)
"""Each is a module here, with a dataclass `Settings` and a function `run` that takes one."""
SHOWN_AS = {
    "data.name": "data",
    "model.path": "model",
    "model.network": "model.network._target_",
    "logger.kind": "logger",
    "trainer": "trainer.KEY",
}
"""The keys that are usually typed in another way."""


def main(argv: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with a message and status 1, without a traceback."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    # Full garbage collections during imports and at exit are slow once torch is loaded.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may hold any byte.
    try:
        if name in ("-h", "--help", "--version"):
            print(revgen.__version__ if name == "--version" else __doc__.strip())
            return
        check_choice("COMMAND", name, COMMANDS)
        command = importlib.import_module(f"revgen.cli.{name}")
        if {"-h", "--help"} & set(arguments):
            print(_help(command))
            return
        from revgen.cli.config import launch

        launch(name, command, arguments)
    except (RevgenError, OSError) as error:
        sys.exit(f"revgen: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # Its bindings would report their objects as leaked.
        gc.freeze()


def _help(command: ModuleType) -> str:
    """The command's docstring, with its settings inserted before the examples."""
    fields = schema.fields_of(command.Settings)
    # The model and the required keys come first, and then the command's own before shared ones.
    order = ["model.path", *(key for key, field in fields.items() if field.kw_only)]
    order += [key for cls in command.Settings.__mro__ for key in inspect.get_annotations(cls)]
    keys = [key for name in order for key in fields if name in (key, key.partition(".")[0])]
    listed = schema.describe(command.Settings, {key: SHOWN_AS.get(key, key) for key in keys})
    return str(command.__doc__).strip().replace("Examples:", f"{listed}\n\nExamples:")
