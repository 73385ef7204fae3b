"""The SDKs that torchsmith has installed. Each is a folder that appears whole, with a receipt, and never changes."""

from contextlib import suppress
from pathlib import Path

import msgspec

from torchsmith.sdk.describe import describe
from torchsmith.sdk.layout import find_layout
from torchsmith.sdk.model import Sdk, cuda_version_of
from torchsmith.sdk.spec import CHANNELS, SdkSpec, version_key
from torchsmith.system.errors import DamagedFileError, NotAnSdkError
from torchsmith.system.files import draft_of, is_draft, read_if_present, remove_tree, write_if_changed
from torchsmith.system.home import home, load_record, save_record, try_lock
from torchsmith.system.target import Target

STORE_FORMAT = 1
_RECEIPT = "receipt.json"


class Archive(msgspec.Struct, frozen=True):
    name: str
    sha256: str


class Receipt(msgspec.Struct, frozen=True):
    format: int
    archive: Archive
    companions: tuple[Archive, ...]
    """NVIDIA's wheels that were unpacked beside it."""
    from_index: bool = False
    """Whether it was got by its version, so that another machine can get it too."""
    from_source: bool = False


class Expected(msgspec.Struct, frozen=True):
    """What a lock file or the user says that the archives must be."""

    sha256: str | None = None
    name: str | None = None
    companions: tuple[Archive, ...] = ()
    from_index: bool = False
    """For a lock file that is about to be written: a private build of the same version will not do."""


class StoredSdk(msgspec.Struct, frozen=True):
    folder: Path
    receipt: Receipt
    sdk: Sdk


def store_folder() -> Path:
    return home() / "sdks"


def has_receipt(folder: Path) -> bool:
    """Whether torchsmith installed it. The SDK or the receipt may be damaged all the same."""
    return (folder / _RECEIPT).is_file()


def open_stored(folder: Path) -> StoredSdk | None:
    """None for a folder that is damaged, or that a later release wrote in a later format."""
    receipt = load_record(folder / _RECEIPT, Receipt)
    layout = find_layout(folder) if receipt and receipt.format == STORE_FORMAT else None
    try:
        return StoredSdk(folder, receipt, describe(layout)) if receipt and layout else None
    except (NotAnSdkError, DamagedFileError):
        return None


def stored_sdks() -> list[StoredSdk]:
    """Newest first."""
    found = filter(None, map(open_stored, sorted(store_folder().glob("[!.]*"))))
    return sorted(found, key=lambda one: (version_key(one.sdk.version), cuda_version_of(one.sdk.device) or ()))[::-1]


def find_by_spec(spec: SdkSpec, target: Target, *, from_index: bool = False) -> StoredSdk | None:
    """`latest` and `nightly` mean the build that they meant when they were last installed."""
    matches = [one for one in stored_sdks() if one.sdk.target == target and spec.accepts(one.sdk)]
    matches = [one for one in matches if one.receipt.from_index or not from_index]
    if spec.version in CHANNELS:
        name = read_if_present(_channel_file(spec, target))
        matches = [one for one in matches if one.folder.name == name]
    # A build of the user's own may be unoptimised, so it does not displace a published one.
    return min(matches, key=lambda one: one.receipt.from_source, default=None)


def find_by_hash(sha256: str) -> StoredSdk | None:
    found = filter(None, map(open_stored, store_folder().glob(f"[!.]*-{sha256[:8]}")))
    return next((one for one in found if one.receipt.archive.sha256 == sha256), None)


def point_channel(spec: SdkSpec, stored: StoredSdk) -> None:
    write_if_changed(_channel_file(spec, stored.sdk.target), stored.folder.name)


def _channel_file(spec: SdkSpec, target: Target) -> Path:
    return store_folder() / ".channels" / f"{spec}-{target}"


def add(draft: Path, sdk: Sdk, receipt: Receipt) -> StoredSdk:
    """Moves an unpacked and checked SDK into place."""
    folder = store_folder() / f"{sdk.label}-{sdk.target}-{receipt.archive.sha256[:8]}"
    save_record(draft / _RECEIPT, receipt)
    if folder.exists():
        remove(folder)
    draft.rename(folder)
    stored = open_stored(folder)
    assert stored is not None
    return stored


def remove(folder: Path) -> None:
    # Renamed first, so that a kill leaves no half of an SDK under its name.
    remove_tree(folder.rename(draft_of(folder)))


def remove_leftovers() -> None:
    """What killed installs and removals left, which can be gigabytes."""
    for removed in filter(is_draft, store_folder().glob(".*")):
        remove_tree(removed)
    for workspace in store_folder().glob(".work/[!.]*"):
        with suppress(OSError), try_lock(workspace, blocking=False) as is_abandoned:
            if is_abandoned:
                remove_tree(workspace)
