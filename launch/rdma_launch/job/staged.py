"""Where `fetch` puts what a job would download, and the job with those files in place of their addresses."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from rdma_launch.container import APPTAINER, PYXIS, is_path, reference
from rdma_launch.job.defaults import read_defaults
from rdma_launch.job.model import Job
from rdma_launch.util.values import Value
from rdma_launch.verl.job import DATA_KEYS
from rdma_launch.verl.overrides import Overrides, literal

_IMAGE_SUFFIXES = {APPTAINER: ".sif", PYXIS: ".sqsh"}


def data_file(url: str) -> Path:
    """Return where the data at this address is kept. It keeps its name, by whose ending VERL tells the format."""
    name = _safe(unquote(re.split(r"[?#]", url)[0]).rpartition("/")[2])
    return read_defaults().cache / "data" / f"{_digest(url)}-{name}"


def image_file(image: str, runtime: str) -> Path:
    """Return where a registry's image is kept, in that runtime's format."""
    address = reference(image, APPTAINER)
    name = _safe(address.rpartition("/")[2])
    return read_defaults().cache / "images" / f"{name}-{_digest(address)}{_IMAGE_SUFFIXES[runtime]}"


def data_urls(overrides: Overrides) -> Iterator[tuple[str, Value]]:
    """Yield each address among the job's data that `fetch` can download, with its value."""
    for value in (overrides[key].value for key in DATA_KEYS if key in overrides):
        for item in value.as_list:
            if isinstance(item.content, str) and re.match(r"(https?|hf)://(?!.*\$\{)", item.content):
                yield item.content, item


def with_staged_data(overrides: Overrides) -> Overrides:
    """Return VERL's keys with its file in place of each address that has been fetched."""
    staged = {url: data_file(url) for url, _ in data_urls(overrides) if os.path.exists(data_file(url))}

    def swapped(value: Value) -> Value:
        if isinstance(value.content, list):
            return replace(value, content=list(map(swapped, value.content)))
        path = staged.get(value.content) if isinstance(value.content, str) else None
        return replace(literal(str(path)), place=value.place) if path else value

    return {key: replace(it, value=swapped(it.value)) if key in DATA_KEYS else it for key, it in overrides.items()}


def with_staged_image(job: Job, folder: Path) -> Job:
    """Return the job with its file in place of a registry's image, if that has been fetched."""
    if (container := job.container) and not is_path(container.image, folder):
        files = [image_file(container.image, it) for it in _IMAGE_SUFFIXES if container.runtime in (None, it)]
        if image := next(filter(os.path.exists, files), None):
            job = job.model_copy(update={"container": container.model_copy(update={"image": str(image)})})
    return job


def _digest(address: str) -> str:
    return hashlib.sha256(address.encode()).hexdigest()[:12]


def _safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name)[-80:]
