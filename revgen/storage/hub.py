"""Files from the Hugging Face hub, which is asked only for what its cache does not have."""

import logging

from revgen.errors import RevgenError

PATIENCE = 10
"""Seconds for the hub to answer."""


class UnavailableError(RevgenError):
    """A file is neither in the cache nor within reach."""


def fetch(repository: str, file: str, as_user: bool = False) -> str:
    """The file's path in the hub's cache. The user's token is sent only with `as_user`."""
    import huggingface_hub as hub

    token = None if as_user else False
    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
            return cached
        # A download retries for a long time, so one short request goes first.
        url = hub.hf_hub_url(repository, file)
        size = hub.get_hf_file_metadata(url, token=token, timeout=PATIENCE).size or 0
        if size > 10**6:
            logging.getLogger(__name__).warning(
                f"Downloading {repository} ({size / 1e6:.0f} MB) from the Hugging Face hub."
            )
        return hub.hf_hub_download(repository, file, token=token)
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
        raise UnavailableError(
            f"{repository} is not in the cache, and its {file} could not be fetched from the "
            f"Hugging Face hub ({type(error).__name__}). Run this once with a connection."
        ) from error
