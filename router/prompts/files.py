"""A model's small files, from a folder or the model hub. Everything here blocks."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from router.engines.text import Json


class ModelFiles:
    """Finds one model's files, and tells a file that is absent from one that is out of reach."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.unreachable: list[str] = []
        """Files that the hub could not be asked about, and that are not in its local cache."""
        path = Path(name).expanduser()
        self.folder = (path if path.is_dir() else path.parent) if path.exists() else None
        self._tokenizer_file = path if path.is_file() else None
        if self.folder is None and name.startswith(("/", ".", "~")):
            raise FileNotFoundError("there is no such folder")
        disable_progress_bars()

    def tokenizer(self) -> Path:
        file = self._tokenizer_file or self.find("tokenizer.json")
        if file is None and self.unreachable:
            raise ConnectionError("the model hub cannot be reached, and has no copy cached here")
        if file is None:
            raise FileNotFoundError("it has no tokenizer.json")
        return file

    def find(self, file: str) -> Path | None:
        if self.folder:
            return self.folder / file if (self.folder / file).is_file() else None
        try:
            return Path(hf_hub_download(self._name, file))
        except RemoteEntryNotFoundError:
            return None
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            _explain_refusal(error)
        # The cache also remembers which files the hub said do not exist.
        if try_to_load_from_cache(self._name, file) is None:
            self.unreachable.append(file)
        return None

    def json(self, file: str) -> Json:
        found = self.find(file)
        return dict(json.loads(found.read_bytes())) if found else {}


def _explain_refusal(error: BaseException) -> None:
    """Raise in plain words if the hub answered, and will not give this model out."""
    answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if not isinstance(answer, HfHubHTTPError):
        return
    if isinstance(answer, RepositoryNotFoundError) and not isinstance(answer, GatedRepoError):
        raise PermissionError("the hub has no such model; if it is private, set HF_TOKEN")
    if answer.response.status_code in (401, 403):
        raise PermissionError("it is gated; set HF_TOKEN to a token that has access to it")
