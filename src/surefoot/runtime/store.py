"""Compiled kernels on disk. The on-demand cache and a bundle are both one such folder.

    manifest.json            {"format": "surefoot-kernels", "version": 1, "kernels": {key: entry}}
    attend-<checksum>.cubin  one file per entry

A key is ``<arch>/<declaration digest>/<source hash>``, so a kernel built from other source is never found. Files are
renamed into place, the manifest last: a reader needs no lock, and a killed writer leaves the folder as it was.
"""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from surefoot.errors import BundleError
from surefoot.runtime.variant import Variant

FORMAT = "surefoot-kernels"
VERSION = 1  # covers the manifest's fields and the way arguments are passed at launch
MANIFEST = "manifest.json"


class Binary(NamedTuple):
    image: bytes
    symbol: str
    warps: int
    shared_bytes: int
    toolchain: dict[str, str]


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entries(self) -> dict[str, Any]:
        path = self.folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise BundleError(f"{self.folder} holds no readable {MANIFEST}: {error}.") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise BundleError(f"{path} is not a Surefoot manifest.")
        if manifest.get("version") != VERSION:
            raise BundleError(f"{path} has version {manifest.get('version')!r}; this release reads version {VERSION}.")
        entries = manifest.get("kernels")
        if not isinstance(entries, dict):
            raise BundleError(f"{path} is damaged: it lists no kernels.")
        return entries

    def get(self, variant: Variant, arch: str) -> Binary:
        """The stored kernel, or a BundleError that says why this folder cannot supply it."""
        entries, key = self.entries(), _key(variant, arch)
        if key not in entries:
            raise BundleError(f"{self.folder} {_why_absent(variant, arch, list(entries))}.")
        entry = entries[key]
        try:
            if Path(entry["file"]).name != entry["file"]:
                raise ValueError("its file lies outside the folder")
            image = (self.folder / entry["file"]).read_bytes()
            if hashlib.sha256(image).hexdigest() != entry["sha256"]:
                raise ValueError(f"{entry['file']} does not match its checksum")
            sizes = int(entry["warps"]), int(entry["shared_bytes"])
            return Binary(image, str(entry["symbol"]), *sizes, dict(entry["toolchain"]))
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise BundleError(f"{self.folder} holds a damaged copy: {error}.") from None

    def put(self, variant: Variant, arch: str, binary: Binary) -> None:
        checksum = hashlib.sha256(binary.image).hexdigest()
        file = f"{variant.function}-{checksum[:16]}.cubin"
        self.folder.mkdir(parents=True, exist_ok=True)
        _write_atomically(self.folder / file, binary.image)
        with FileLock(self.folder / "manifest.lock"):
            try:
                entries = self.entries()
            except BundleError:
                entries = {}
            entries[_key(variant, arch)] = {
                "variant": variant.describe(),
                "file": file,
                "sha256": checksum,
                "symbol": binary.symbol,
                "warps": binary.warps,
                "shared_bytes": binary.shared_bytes,
                "toolchain": binary.toolchain,
            }
            manifest = {"format": FORMAT, "version": VERSION, "kernels": entries}
            _write_atomically(self.folder / MANIFEST, json.dumps(manifest, indent=1, sort_keys=True).encode())


def _key(variant: Variant, arch: str) -> str:
    return f"{arch}/{variant.digest()}/{variant.source_hash()}"


def _why_absent(variant: Variant, arch: str, keys: list[str]) -> str:
    built_for = {key.split("/")[0] for key in keys if f"/{variant.digest()}/" in key}
    if arch in built_for:
        return "holds a stale copy, built from other source"
    return f"holds it for {', '.join(sorted(built_for))} only" if built_for else "does not hold it"


def _write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
