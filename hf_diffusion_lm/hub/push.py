"""Upload of a saved model: the files that loading needs, and the model card."""

import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from transformers.utils import logging

from . import cards
from .shim import SHIM_FILE

logger = logging.get_logger(__name__)

WEIGHT_FILES = ("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")
_MODEL_FILES = ("config.json", "generation_config.json", "process.safetensors", SHIM_FILE, *WEIGHT_FILES)
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# Read by tokenizers that have no tokenizer.json.
_VOCABULARY_FILES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
)


def prepare_repository(
    repo_id: str,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    *,
    create_pr: bool = False,
) -> str:
    """Create the repository and the branch if they do not exist, and check the permission to push.

    Args:
        repo_id (`str`): `org/name`, or `name` in the user's namespace.
        private (`bool`, *optional*): Create a private repository. An existing public one is an error.
        token (`bool` or `str`, *optional*): The Hub token. Defaults to the stored one.
        revision (`str`, *optional*): The target branch.
        create_pr (`bool`): Check the permission to open a pull request, which needs no write access.

    Returns:
        `str`: The full repository id.
    """
    if token is False or not (isinstance(token, str) or get_token()):
        raise ValueError(f"Pushing to {repo_id} needs a Hub token: run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    try:
        if not (create_pr and api.repo_exists(repo_id)):
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if private and api.model_info(repo_id).private is False:
            raise ValueError(f"private=True was requested, but {repo_id} exists and is public.")
        is_branch = revision is not None and revision != "main" and not revision.startswith("refs/pr/")
        if is_branch and not (create_pr and api.revision_exists(repo_id, str(revision))):
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        # This request needs the same permission as the commit, and uploads nothing for a small file.
        probe = CommitOperationAdd("config.json", b"{}")
        api.preupload_lfs_files(repo_id, [probe], revision=revision, create_pr=create_pr)
    except ValueError:
        raise
    except Exception as error:
        raise OSError(f"The Hub refused {repo_id}, or could not be reached: {error}") from error
    return repo_id


def _find_model_files(directory: Path) -> dict[str, Path]:
    """Map the repository path of each file that loading needs to its local path."""
    patterns: tuple[str, ...] = _MODEL_FILES
    if (directory / "tokenizer_config.json").is_file():
        patterns += _TOKENIZER_FILES
        if not (directory / "tokenizer.json").is_file():
            patterns += _VOCABULARY_FILES
    paths = {path.relative_to(directory).as_posix(): path for pattern in patterns for path in directory.glob(pattern)}
    if "config.json" not in paths or not any(_matches_any(name, WEIGHT_FILES) for name in paths):
        raise ValueError(f"{directory} is not a saved model: it needs config.json and safetensors weights.")
    return paths


def _matches_any(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _find_stale_files(remote_files: Collection[str], local_files: Collection[str]) -> list[str]:
    """Return the remote files of an earlier model, which would be loaded with the new one."""
    patterns: tuple[str, ...] = _MODEL_FILES
    has_tokenizer = "tokenizer_config.json" in local_files
    # A tokenizer in a repository without a model was pushed for the model that follows it.
    if has_tokenizer or "config.json" in remote_files:
        patterns += _TOKENIZER_FILES + _VOCABULARY_FILES
    stale_files = [name for name in remote_files if name not in local_files and _matches_any(name, patterns)]
    if "tokenizer_config.json" in stale_files:
        logger.warning("The model has no tokenizer, so this push deletes the tokenizer of the previous model.")
    return stale_files


def _select_card(directory: Path, fallback_card: str | None, upload_readme: bool) -> str | None:
    path = directory / cards.CARD_FILE
    if upload_readme:
        if not path.is_file():
            raise FileNotFoundError(f"upload_readme=True was requested, but {path} does not exist.")
        return cards.read_readme(path)
    card = cards.read_card(directory)
    if card is not None and not cards.is_legacy_card(card):
        return card
    if path.exists():
        logger.warning("%r may hold private text and is not uploaded. Pass upload_readme to upload it.", str(path))
    return fallback_card


def push_directory(
    directory: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    create_pr: bool = False,
    card: str | None = None,
    upload_readme: bool = False,
) -> CommitInfo:
    """Upload a saved model in one commit, which also deletes the weights and tokenizer files that it supersedes.

    A generated card never replaces text that a user wrote on the Hub.

    Args:
        directory (`str` or `os.PathLike`): The output of `save_pretrained`. Other files in it are not uploaded.
        repo_id (`str`): The target repository. It, `private`, `token` and `revision` go to `prepare_repository`.
        commit_message (`str`, *optional*): The commit's title.
        commit_description (`str`, *optional*): The commit's body.
        create_pr (`bool`): Open a pull request, which needs no write access.
        card (`str`, *optional*): The model card to upload if `directory` holds no generated or edited card.
        upload_readme (`bool`): Upload the README.md in `directory` even if it is a user's own file.

    Returns:
        `huggingface_hub.CommitInfo`: The commit.
    """
    paths = _find_model_files(Path(directory))
    card = _select_card(Path(directory), card, upload_readme)
    repo_id = prepare_repository(repo_id, private, token, revision, create_pr=create_pr)
    api = HfApi(token=token)
    remote_files = api.list_repo_files(repo_id, revision=revision)

    if card is not None and cards.is_generated(card):
        card = cards.rename_card(card, repo_id)
        if cards.CARD_FILE in remote_files:
            remote_readme = cards.read_readme(str(api.hf_hub_download(repo_id, cards.CARD_FILE, revision=revision)))
            is_replaceable = cards.is_generated(remote_readme) or cards.has_only_metadata(remote_readme)
            card = cards.inherit_metadata(card, remote_readme) if is_replaceable else None

    operations: list[CommitOperationAdd | CommitOperationDelete] = []
    operations += [CommitOperationAdd(name, path) for name, path in paths.items()]
    operations += [CommitOperationDelete(name) for name in _find_stale_files(remote_files, paths)]
    if card is not None:
        try:
            operations.append(CommitOperationAdd(cards.CARD_FILE, card.encode()))
        except UnicodeEncodeError:
            raise ValueError(f"{cards.CARD_FILE} is not UTF-8, which the Hub requires. Convert the file.") from None
    return api.create_commit(
        repo_id,
        operations,
        commit_message=commit_message or "Upload the model",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )
