"""Keeps what a peer sends out of the model's folder until it is verified."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from kvrelay_cli.hub.download import HubFile
from kvrelay_core.errors import StartupError
from kvrelay_core.model_files import INDEX_FILE


class DamagedError(Exception):
    """A peer's files are not the model's."""


@contextlib.contextmanager
def staging_folder(snapshot: Path) -> Iterator[Path]:
    """An empty folder on the cache's disk. Workers that share a cache have it in turns."""
    repository = snapshot.parents[1]
    folder, locks = repository / ".from-peers", repository.parent / ".locks" / repository.name
    locks.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(locks / "from-peers.lock"):
        shutil.rmtree(folder, ignore_errors=True)  # what a killed fetch left
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class StagedFile:
    def __init__(self, path: Path, size_bytes: int, sha256: str | None) -> None:
        self._path, self._lacking_bytes, self._sha256 = path, size_bytes, sha256
        self._hash = hashlib.sha256()
        path.unlink(missing_ok=True)
        self._file = path.open("xb")

    def write(self, data: bytes) -> None:
        self._lacking_bytes -= len(data)
        if self._lacking_bytes < 0:
            raise DamagedError(f"{self._path.name} is too long")
        self._file.write(data)
        if self._sha256:
            self._hash.update(data)

    def finish(self) -> None:
        if self._lacking_bytes:
            raise DamagedError(f"{self._path.name} is cut short")
        if self._sha256 and self._hash.hexdigest() != self._sha256:
            raise DamagedError(f"{self._path.name} does not have the Hub's SHA-256")
        self._file.flush()
        os.fsync(self._file.fileno())  # or a node that loses power could keep the name without the bytes

    def close(self) -> None:
        self._file.close()


class Staging:
    """The whole checkpoint: links to the files that the cache already has, and those that peers send."""

    def __init__(self, folder: Path, snapshot: Path, on_hub: Mapping[str, HubFile]) -> None:
        self._folder, self._snapshot, self._on_hub = folder, snapshot, on_hub
        self._proven: set[str] = set()  # by the Hub's own hash, so they outlast the peer that sent them

    def begin(self, names: Sequence[str]) -> list[str]:
        """Drops what an earlier peer left unproven. Returns the files that are still needed."""
        for path in self._folder.iterdir():
            if path.name not in self._proven:
                path.unlink()
        for name in {INDEX_FILE, *names} - self._proven:
            if cached := self._cached(name):
                (self._folder / name).symlink_to(cached.resolve())
        return [name for name in names if not (self._folder / name).exists()]

    def create(self, name: str, size_bytes: int) -> StagedFile:
        return StagedFile(self._folder / name, size_bytes, self._sha256(name))

    def complete(self, name: str) -> bool:
        """Notes a finished file. Returns whether it will be kept even if its peer fails."""
        if self._sha256(name):
            self._proven.add(name)
        return name in self._proven

    def verify(self, weights_digest: str) -> None:
        from kvrelay_engine.weights.streaming import digest_folder  # slow to import

        try:
            if digest_folder(self._folder) != weights_digest:
                raise DamagedError("its files do not match its fingerprint")
        except StartupError as error:
            raise DamagedError("its files are not whole safetensors") from error
        self._proven |= {path.name for path in self._folder.iterdir() if not path.is_symlink()}

    def publish(self) -> None:
        """As plain files, which huggingface_hub itself uses where there are no links."""
        for name in self._proven:
            (self._folder / name).replace(self._snapshot / name)

    def _sha256(self, name: str) -> str | None:
        return self._on_hub[name].sha256 if name in self._on_hub else None

    def _cached(self, name: str) -> Path | None:
        places = [self._snapshot / name]
        if sha256 := self._sha256(name):  # another commit may have the same file, which the Hub will link
            places.append(self._snapshot.parents[1] / "blobs" / sha256)
        return next((path for path in places if path.exists()), None)
