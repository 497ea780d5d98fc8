"""A job's models, and Hugging Face's cache as the job will see it."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rdma_launch.job.load import LoadedJob
from rdma_launch.util.files import absolute, entries, read, read_object
from rdma_launch.util.values import Place

OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_DATASETS_OFFLINE")
_MODEL_KEY = re.compile(r"(.*[._])?model[._]path|(.*\.)?(tokenizer|hf_config)_path")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CACHE_VARIABLES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}


@dataclass(frozen=True)
class HubModel:
    """Is a model that one of the job's keys names by its id on the Hub."""

    key: str
    name: str
    place: Place

    @property
    def needs_weights(self) -> bool:
        return not self.key.endswith(("tokenizer_path", "hf_config_path"))


def hub_models(loaded: LoadedJob) -> Iterator[HubModel]:
    """Yield the Hub's models among VERL's keys, and among the overrides of a `command`."""
    given = [(key, it.text or "", it.value.place) for key, it in loaded.verl.items()]
    for index, word in enumerate(loaded.job.command or []):
        given.append((*word.lstrip("+").partition("=")[::2], loaded.place("command", index)))
    for key, text, place in given:
        if _MODEL_KEY.fullmatch(key) and _HUB_ID.fullmatch(text) and not os.path.exists(loaded.folder / text):
            yield HubModel(key, text, place)


def hub_cache(variables: Mapping[str, str], workdir: Path) -> Path:
    """Return the folder in which huggingface_hub looks, given these variables."""
    named = (os.path.join(variables[name], below) for name, below in _CACHE_VARIABLES.items() if variables.get(name))
    return Path(absolute(next(named, "~/.cache/huggingface/hub"), workdir))


def snapshot(model: HubModel, cache: Path) -> Path | None:
    """Return the model's folder in the cache, if it is whole."""
    home = cache / f"models--{model.name.replace('/', '--')}"
    folder = home / "snapshots" / (read(home / "refs/main") or "none")
    whole = os.path.exists(folder / "config.json") and weight_files(folder) if model.needs_weights else entries(folder)
    return folder if whole else None


def weight_files(folder: Path) -> list[Path]:
    """Return the files of a model's weights, or none of them if a shard is missing."""
    for stem, suffix in (("model", ".safetensors"), ("pytorch_model", ".bin")):
        shards = read_object(folder / f"{stem}{suffix}.index.json").get("weight_map")
        names = set(map(str, shards.values())) if isinstance(shards, dict) else {stem + suffix}
        if all(os.path.exists(folder / name) for name in names):
            return [folder / name for name in sorted(names)]
    return []
