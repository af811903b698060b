"""Uploads an exported folder to the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...protocol.errors import UserError
from ...protocol.origin import REPOSITORY
from ..requirements import require


@contextmanager
def _hub(repository: str, remedy: str) -> Iterator[Any]:
    require("huggingface_hub", "--push")
    from huggingface_hub import HfApi

    try:
        yield HfApi()
    except Exception as error:  # the client passes on those of every library below it
        raise UserError(
            f"Cannot upload to {repository}: {' '.join(str(error).split()):.300}", remedy
        ) from None


def check_can_push(repository: str) -> None:
    """Before the minutes that an export takes."""
    if not re.match(REPOSITORY, repository):
        raise UserError(f"{repository!r:.100} is not a repository's name.", "Write it like ann/my-model.")
    with _hub(repository, "Log in with `hf auth login`.") as api:
        api.whoami()


def push(folder: Path, repository: str, round_: int, *, is_public: bool) -> str:
    with _hub(repository, f"The export is whole in {folder}. Send it with `hf upload`.") as api:
        url = api.create_repo(repository, private=not is_public, exist_ok=True)
        api.upload_folder(
            repo_id=url.repo_id, folder_path=folder, commit_message=f"Weights of round {round_}"
        )
        return str(url)
