"""Downloads, mostly from the Hugging Face hub. A file that is cached is not fetched again."""

import hashlib
import logging
import shutil
from pathlib import Path

from revgen.errors import RevgenError, is_disk_full
from revgen.storage.output import PathLike, locked, whole_file

PATIENCE = 10
"""The seconds that a server has to answer."""


class UnavailableError(RevgenError):
    """A file is neither in the cache nor within reach."""


def fetch(repository: str, file: str, as_user: bool = False, revision: str | None = None) -> str:
    """The file's path in the hub's cache. The user's token is sent only with `as_user`."""
    import huggingface_hub as hub

    token = None if as_user else False
    try:
        if isinstance(
            cached := hub.try_to_load_from_cache(repository, file, revision=revision), str
        ):
            return cached
        # A download retries for a long time, so one short request goes first.
        url = hub.hf_hub_url(repository, file, revision=revision)
        size = hub.get_hf_file_metadata(url, token=token, timeout=PATIENCE).size or 0
        if size > 10**6:
            logging.getLogger(__name__).warning(
                f"Downloading {repository} ({size / 1e6:.0f} MB) from the Hugging Face hub."
            )
        return hub.hf_hub_download(repository, file, revision=revision, token=token)
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
        raise UnavailableError(
            f"{repository} is not in the cache, and its {file} could not be fetched from the "
            f"Hugging Face hub ({type(error).__name__}). Run this once with a connection."
        ) from error


def download(url: str, path: Path, sha256: str) -> None:
    """Download a file from outside the hub. It appears at `path` only if it has this hash."""
    import http.client
    import urllib.request

    logging.getLogger(__name__).warning(f"Downloading {url}.")
    try:
        with locked(path.parent, 600, "downloading"), whole_file(path) as scratch:
            with urllib.request.urlopen(url, timeout=PATIENCE) as reply, scratch.open("wb") as file:
                shutil.copyfileobj(reply, file)
            if sha256_of(scratch) != sha256:
                raise OSError("what arrived has the wrong SHA-256")
    except (OSError, http.client.HTTPException) as error:
        if is_disk_full(error):
            raise
        raise UnavailableError(
            f"{url} could not be downloaded ({error}). Run this once with a connection."
        ) from error


def sha256_of(path: PathLike) -> str:
    """The hash of a file of any size."""
    content = hashlib.sha256()
    with Path(path).open("rb") as file:
        while block := file.read(2**20):
            content.update(block)
    return content.hexdigest()
