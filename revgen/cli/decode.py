"""Turn latent codes back into the images that were encoded.

Usage: revgen decode codes=PATH [key=value ...]

Without model=, it uses the copy of the model that lies beside the codes.

Examples:
  revgen decode codes=holiday
"""

import dataclasses

from revgen.cli import shared
from revgen.schema import REQUIRED, PathText, setting


@dataclasses.dataclass
class Settings(shared.BatchSettings):
    codes: PathText = setting(REQUIRED, "The folder or the file that `revgen encode` wrote.")


def run(settings: Settings) -> None:
    """Write `images/`, `grid.png` and `samples.json`, which lists the original file names."""
    folder = settings.folder()

    from revgen.images import codebook

    codes = codebook.read(path := codebook.find(settings.codes))
    source, copy = settings.model.path, path.with_name("model")
    # The run may have trained further since, but the copy still has the weights that encoded.
    if source is None or (copy.is_dir() and codes.run and codes.run == shared.run_id(source)):
        settings.model.path = str(copy)
    model = settings.load_model()
    images = codes.decode(model, settings.batch_size)
    shared.write_pictures(folder, model, images, {"files": codes.files})
