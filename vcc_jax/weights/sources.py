"""Turns the name of a weights file (a path, a URL or a timm name) into a local file."""

import hashlib
import http.client
import logging
import re
import shutil
import urllib.request
from pathlib import Path

from tqdm import tqdm

from vcc_jax.errors import UserError
from vcc_jax.files import cache_folder, local_path
from vcc_jax.runs.locks import locked
from vcc_jax.weights.tensors import read_tensors

log = logging.getLogger(__name__)

TIMEOUT_S = 30
_HUB_NAME = re.compile(r"([\w-]+/)?[\w-]+\.[\w-]+")
_FILE_ENDINGS = (".pth", ".pt", ".tar", ".bin", ".ckpt", ".safetensors")
ADVICE = (
    "Download the file on a machine that can and pass pretrained=PATH, "
    "or pass pretrained=none to train from random weights."
)


def _download(url: str) -> Path:
    path = cache_folder("weights") / hashlib.sha256(url.encode()).hexdigest()[:32]
    partial = path.with_suffix(".partial")
    with locked(path.with_suffix(".lock"), "Waiting for another process to download the weights.", wait=True):
        if path.exists():
            return path
        log.info("Downloading %s", url)
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_S) as response, partial.open("wb") as file:
                with tqdm.wrapattr(response, "read", total=response.length, disable=None) as counted:
                    shutil.copyfileobj(counted, file)
                if response.length:
                    raise OSError("the download was cut short")
            read_tensors(partial)  # A proxy's error page must not stay in the cache.
            return partial.replace(path)
        except (OSError, http.client.HTTPException, UserError) as error:
            raise UserError(f"Could not get the pretrained weights {url} ({error}). {ADVICE}") from error
        finally:
            partial.unlink(missing_ok=True)


def _from_hub(name: str) -> Path:
    import huggingface_hub

    repository = name if "/" in name else f"timm/{name}"
    try:
        huggingface_hub.hf_hub_download(repository, "config.json")  # States the weights' preprocessing.
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise UserError(
            f"Could not get the pretrained weights huggingface.co/{repository} ({type(error).__name__}). {ADVICE}"
        ) from error


def local_file(source: str) -> Path:
    if source.startswith(("https://", "http://")):
        return _download(source)
    path = local_path(source).expanduser()
    if path.is_file():
        return path
    if _HUB_NAME.fullmatch(source) and not source.endswith(_FILE_ENDINGS):
        return _from_hub(source)
    raise UserError(
        f"pretrained={source}: no such file or run. Give a file, a URL, a timm name, a run folder, "
        "imagenet, or none for random weights."
    )
