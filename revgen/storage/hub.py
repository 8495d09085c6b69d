"""Downloads, mostly from the Hugging Face hub."""

import hashlib
import logging
import re
import shutil
from pathlib import Path

from revgen.errors import RevgenError, is_disk_full
from revgen.storage.output import PathLike, locked, whole_file

PREFIX = "hf://"
PATIENCE = 10
"""The seconds that a server has to answer."""

log = logging.getLogger(__name__)


class UnavailableError(RevgenError):
    """A file is not in the cache, and could not be downloaded."""


def fetch(repository: str, file: str, as_user: bool = False, revision: str | None = None) -> str:
    """Return the file's path in the hub's cache. The hub is asked only if it is not there.

    The user's token is sent only with `as_user`.
    """
    return _cached(repository, file, revision) or _fetch_latest(repository, file, as_user, revision)


def fetch_folder(address: str, first: str, *others: str) -> Path:
    """Return a folder in the hub's cache with these files of hf://OWNER/NAME[@REVISION][/FOLDER].

    All are from one commit: the revision's latest, or without a connection the one in the cache.
    The user's token is sent, so that private repositories can be read.
    """
    part = r"\w[\w.-]*"
    found = re.fullmatch(rf"{PREFIX}({part}/{part})(?:@({part}))?((?:/{part})*)/?", address)
    if found is None:
        raise RevgenError(f"{address} is not an address on the hub. Write {PREFIX}OWNER/NAME.")
    repository, revision, folder = found.groups()
    name, *names = (f"{folder}/{file}".lstrip("/") for file in (first, *others))
    try:
        path = Path(_fetch_latest(repository, name, True, revision))
    except UnavailableError:
        if (cached := _cached(repository, name, revision)) is None:
            raise
        path = Path(cached)
    for name in names:  # The cache keeps a commit's files in a folder that is named after it.
        fetch(repository, name, True, path.parents[folder.count("/")].name)
    return path.parent


def _cached(repository: str, file: str, revision: str | None) -> str | None:
    import huggingface_hub as hub

    try:
        path = hub.try_to_load_from_cache(repository, file, revision=revision)
    except (OSError, ValueError):  # The download will say what is wrong.
        return None
    return path if isinstance(path, str) else None


def _fetch_latest(repository: str, file: str, as_user: bool, revision: str | None) -> str:
    import huggingface_hub as hub

    token = None if as_user else False
    try:
        # A download retries for a long time, so one short request goes first.
        url = hub.hf_hub_url(repository, file, revision=revision)
        size = hub.get_hf_file_metadata(url, token=token, timeout=PATIENCE).size or 0
        if size > 10**6:
            log.warning(
                f"Downloading {repository} ({size / 1e6:.0f} MB) from the Hugging Face hub."
            )
        return hub.hf_hub_download(repository, file, revision=revision, token=token)
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
        if is_disk_full(error):
            raise
        cure = "Run this once with a connection."
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            cure = "Check the name." + " If it is private, log in with `hf auth login`." * as_user
        raise UnavailableError(
            f"{repository} is not in the cache, and its {file} could not be fetched from the "
            f"Hugging Face hub ({type(error).__name__}). {cure}"
        ) from error


def download(url: str, path: Path, sha256: str) -> None:
    """Download a file from outside the hub. It appears at `path` only if it has this hash."""
    import http.client
    import urllib.request

    log.warning(f"Downloading {url}.")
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
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
