"""Finds and composes the config of a job's Hydra program, as Hydra would, but without running the program."""

from __future__ import annotations

import contextlib
import importlib.resources
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rdma_launch.errors import InputError, suggest
from rdma_launch.plan import PPO_MODULE, Program
from rdma_launch.verl.rules import bad_config
from rdma_launch.verl.source import Source, text_of
from rdma_launch.verl.versions import SFT_CONFIG

_SEARCH_PATH = "hydra.searchpath"
_SEARCHED_PLACE = re.compile(r"^[^#\n]*?\b((?:file|pkg)://[^\s,'\"\]]+)", re.MULTILINE)
_VERLS_CONFIGS = "verl.trainer.config"


def _refusal(job_key: str, message: str, fix: str) -> InputError:
    """Return the error for a program that would not start."""
    return InputError(bad_config(message, fix, job_key))


def source_for(program: Program) -> Source:
    """Return where the program finds modules: a file beside itself, and `python -m` in the job's folder first.

    That folder may be a checkout of VERL.
    """
    return Source([os.path.dirname(os.path.realpath(program.file)) if program.file else os.getcwd()])


class ProgramConfig:
    """Finds a program's config. It raises InputError if either is missing, and LookupError if only a run can tell."""

    def __init__(self, program: Program, source: Source, overrides: Mapping[str, str]) -> None:
        self._source = source
        self._given_search = overrides.get(_SEARCH_PATH)
        # The override that lets Hydra find VERL's configs, where the program's builds on them and would not.
        self.added: dict[str, str] = {}
        file = Path(program.file) if program.file else source.file(str(program.module), "__main__.py")
        if not file or not file.is_file():
            fix = "Give a module that `python -m` finds from the job's folder, or a file's path from there."
            raise _refusal("entry", f"there is no program {program.file or program.module}", fix)
        package = program.module if file.name == "__main__.py" else (program.module or "").rpartition(".")[0]
        main = source.hydra_main(file, package or "")
        folder = Path(program.config_folder) if program.config_folder else main and main.config_folder
        name = program.config_name or (main and main.config_name)
        if not folder or not name:
            raise LookupError(f"{file.name} does not name its config in one plain `hydra.main`")
        self._folder, self._name = folder, name.removesuffix(".yaml")
        self.text = text_of(file) + (text_of(main.file) if main and main.file != file else "")
        self.is_verls_ppo = main is not None and main.file == source.file(PPO_MODULE)
        self._verls_folder = source.find(_VERLS_CONFIGS)
        # Hydra would import a package to read the configs in it.
        importlib.resources.files = self._package_folder  # type: ignore[assignment]
        written = self._given_search or text_of(folder / f"{self._name}.yaml")
        self._searched = _SEARCHED_PLACE.findall(written.replace(",", "\n"))
        self._folders = list(filter(None, [folder, *map(self._folder_of, self._searched), self._verls_folder]))

    def has_config(self, name: str) -> bool:
        """Say whether a config of this name lies beside the program's own."""
        return (self._folder / f"{name}.yaml").is_file()

    def is_group(self, key: str) -> bool:
        """Say whether the key chooses one of a group's configs, in place of setting a value."""
        return any((folder / key.partition("@")[0]).is_dir() for folder in self._folders)

    def choices(self, group: str) -> list[str]:
        """Return the names of a group's configs, from every folder that Hydra searches."""
        return sorted({it.stem for folder in self._folders for it in (folder / group.partition("@")[0]).glob("*.yaml")})

    def compose(self, groups: Mapping[str, str]) -> Any:
        """Compose the config with these choices of groups, adding VERL's configs to the search if it needs them."""
        import yaml
        from hydra.errors import MissingConfigException

        search = self._given_search or self.added.get(_SEARCH_PATH)
        try:
            return _compose(self._folder, self._name, [*filter(None, [search]), *groups.values()])
        except yaml.YAMLError as error:
            said = " ".join(str(error).split())
            raise _refusal("config", f"the config is not valid YAML: {said}", "Mend it.") from None
        except MissingConfigException as error:
            name = (error.missing_cfg_file or self._name).removesuffix(".yaml")  # None where the folder is missing.
            if "ConfigStore" in self.text:  # The program may register that config as it starts.
                raise
            if not search and name != self._name and self._verl_has(name):
                # VERL's recipes say `file://verl/trainer/config`, which is there only in a checkout.
                places = ",".join(f"'{it}'" for it in (*self._searched, f"pkg://{_VERLS_CONFIGS}"))
                self.added[_SEARCH_PATH] = f"{_SEARCH_PATH}=[{places}]"
                return self.compose(groups)
            if groups:
                raise
            raise self._missing(name) from None

    def keys_written(self) -> set[str]:
        """Return the dotted keys in the user's own files: the config, and those that it builds on outside VERL."""
        package = self._source.find("verl")
        keys: set[str] = set()
        unread, seen = [(self._name, "")], set()
        while unread:
            name, section = unread.pop()
            files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in self._folders)
            file = next((it.resolve() for it in files if it.is_file()), None)
            if file and file not in seen and not (package and package.resolve() in file.parents):
                seen.add(file)
                content = _read_yaml(file)
                if re.search(r"^#\s*@package\s+_global_", text_of(file), re.MULTILINE):
                    section = ""
                keys.update(key for key, _ in flatten(content, section))
                unread += _defaults_of(content)
        return keys

    def compose_verls_own(self, sft: bool, groups: Mapping[str, str]) -> Any:
        """Return the config of VERL's own trainer, or None where it is the program's too."""
        folder, name = self._verls_folder, SFT_CONFIG if sft and self._verl_has(SFT_CONFIG) else "ppo_trainer"
        if not folder or (os.path.realpath(folder), name) == (os.path.realpath(self._folder), self._name):
            return None
        with contextlib.suppress(Exception):
            return _compose(folder, name, [text for key, text in groups.items() if (folder / key).is_dir()])
        return {}

    def _missing(self, name: str) -> InputError:
        if name == self._name:
            names = sorted(it.stem for it in self._folder.glob("[!_]*.yaml"))
            fix = suggest(name, names) if names else "Paths start at the job file."
            return _refusal("config", f"there is no config {name}.yaml in {os.path.normpath(self._folder)}", fix)
        fix = f"Check its `defaults` and its `{_SEARCH_PATH}`. A `file://` path there starts at the job's folder."
        if self._verl_has(name):
            fix = f"Add pkg://{_VERLS_CONFIGS} to `{_SEARCH_PATH}`."
        return _refusal("config", f"the config {self._name} builds on `{name}`, which Hydra cannot find", fix)

    def _verl_has(self, name: str) -> bool:
        return self._verls_folder is not None and (self._verls_folder / f"{name}.yaml").is_file()

    def _folder_of(self, searched: str) -> Path | None:
        scheme, _, place = searched.partition("://")
        return Path(place) if scheme == "file" else self._source.find(place.replace("/", ".").strip("."))

    def _package_folder(self, package: str) -> Path:
        folder = self._source.find(package)
        if not folder or not folder.is_dir():
            raise ModuleNotFoundError(package)
        return folder


def flatten(section: Any, above: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a config, its sections too, with its value."""
    for name, value in section.items():
        yield f"{above}{name}", value
        if isinstance(value, dict):
            yield from flatten(value, f"{above}{name}.")


def _read_yaml(file: Path) -> dict[str, Any]:
    import yaml

    with contextlib.suppress(yaml.YAMLError):
        if isinstance(content := yaml.safe_load(text_of(file)), dict):
            return content
    return {}


def _defaults_of(content: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the name of each config in a `defaults` list, and the section that it fills."""
    for entry in content.get("defaults") or ():
        for group, name in entry.items() if isinstance(entry, dict) else [("", entry)]:
            folder, _, section = group.rpartition(" ")[2].strip("/").partition("@")
            section = section or folder.replace("/", ".")
            if isinstance(name, str):
                yield f"{folder}/{name}".strip("/"), f"{section}." if section else ""


def _compose(folder: Path, name: str, overrides: list[str]) -> Any:
    from hydra import compose, initialize_config_dir

    with warnings.catch_warnings(), initialize_config_dir(os.path.abspath(folder), version_base=None):
        warnings.simplefilter("ignore")
        return compose(name, overrides)
