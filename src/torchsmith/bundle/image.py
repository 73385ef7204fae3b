"""Writes a bundle as a container image: an OCI image layout in a tar file, with Docker's manifest.json beside it."""

import hashlib
import posixpath
import re
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

import msgspec

from torchsmith.binary.loader.by_name import opened_by
from torchsmith.bundle.archives import IMAGE_SUFFIX, TIME, Member, gzipped, write_tar
from torchsmith.bundle.contents import Item
from torchsmith.bundle.copies import Copy
from torchsmith.bundle.image_system import FOLDER
from torchsmith.bundle.manifest import Manifest, Requirements
from torchsmith.diagnose.files import BUNDLE_MANIFEST
from torchsmith.diagnose.sdks import TORCH_LIBRARY
from torchsmith.system.cache import hold
from torchsmith.system.errors import UsageError
from torchsmith.system.files import digest, sha256_of, sha256_of_bytes
from torchsmith.system.home import cache_folder, load_record, locked, save_record, stamp
from torchsmith.system.report import Reporter
from torchsmith.system.target import Target

APP = "app"
USER = 65532
"""The number that distroless images use too, so a volume that suits those suits these."""

_PLATFORMS = {
    "x86_64": {"architecture": "amd64"},
    "aarch64": {"architecture": "arm64"},
    "armv7": {"architecture": "arm", "variant": "v7"},
    "x86": {"architecture": "386"},
}
_LAYERS = ("system", "libtorch", "libraries", "included files", "program")
_LAYER_OF_ROLE = {"system": "system", "included": "included files", "program": "program"}
# Any user may add a file to these, and none may replace one of the image's.
_OPEN_FOLDERS = (APP, "tmp")
_FOLDERS = ("dev", "etc/ld.so.conf.d", "proc", "sys", "tmp", FOLDER)
# Each distribution's loader searches other folders.
_FOLDER_LINKS = {"lib": FOLDER, "lib64": FOLDER, "usr/lib64": "lib"}
_SETTINGS = {
    "etc/passwd": f"root:x:0:0::/:/sbin/nologin\nnonroot:x:{USER}:{USER}::/tmp:/sbin/nologin\n",
    "etc/group": f"root:x:0:\nnonroot:x:{USER}:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    # NVIDIA's container toolkit adds the driver's folder there.
    "etc/ld.so.conf": "include /etc/ld.so.conf.d/*.conf\n",
}
_MEDIA_TYPE = "application/vnd.oci.image.{}"

Layers = Mapping[str, Sequence[Member]]
"""By name, from the bottom up. Their paths start at the image's root."""


def check_target(target: Target | None) -> None:
    if target and (target.system != "linux" or target.arch not in _PLATFORMS):
        raise UsageError(
            f"an image holds a Linux program for x86 or ARM, and this one is for {target}",
            "Give -o a folder, a .zip or a .tar.gz, or bundle a program for Linux.",
        )


def name_of(output: Path) -> str:
    """The file's name, as far as an image's name can spell it."""
    return "-".join(re.findall(r"[a-z0-9]+(?:[._][a-z0-9]+)*", output.name.lower().removesuffix(IMAGE_SUFFIX))) or APP


def variables_of(requires: Requirements) -> dict[str, str]:
    variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp"}
    if requires.nvidia_driver:
        # The first two tell NVIDIA's toolkit what to mount. Kubernetes may mount the driver in that folder instead.
        variables |= {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
        variables["LD_LIBRARY_PATH"] = "/usr/local/nvidia/lib64"
    return variables


def layers_of(items: Sequence[Item], members: Iterable[Member]) -> Layers:
    """`items` start with the program. Its layer also takes the manifest and the licences."""
    torchs = _libtorch_among(items)
    homes = {one.path: _LAYER_OF_ROLE.get(one.role, "libtorch" if one in torchs else "libraries") for one in items}
    layers: dict[str, list[Member]] = {name: [] for name in _LAYERS}
    layers["system"] += _skeleton(items[0].binary.interpreter if items[0].binary else "")
    for member in members:
        if any(name.startswith(".wh.") for name in member.path.split("/")):
            raise UsageError(f"a name such as {member.path} marks a deleted file in an image", "Rename it.")
        path = posixpath.normpath(f"{APP}/{member.path}")
        layers[homes.get(member.path, "program")].append(member._replace(path=path))
    return {name: _with_folders(layer) for name, layer in layers.items() if layer}


def _libtorch_among(items: Sequence[Item]) -> list[Item]:
    """torch's libraries and all that they load, whatever the program links besides."""
    libraries = [item for item in items if item.role in ("library", "opened-by-name")]
    folders = sorted({item.source.parent for item in libraries})
    taken = [item for item in libraries if TORCH_LIBRARY.fullmatch(PurePosixPath(item.path).name)]
    for item in taken:
        names = [*(item.binary.needed if item.binary else ()), item.link]
        paths, opened = {f"lib/{PurePosixPath(name).name}" for name in names}, opened_by(item.source, folders)
        taken += [one for one in libraries if (one.path in paths or one.source in opened) and one not in taken]
    return taken


def _skeleton(interpreter: str) -> list[Member]:
    members = [Member(f"{folder}/") for folder in _FOLDERS]
    members += [Member(path, link=target) for path, target in _FOLDER_LINKS.items()]
    members += [Member(path, text.encode()) for path, text in _SETTINGS.items()]
    asked = re.sub(r"^(usr/)?lib(64)?/", f"{FOLDER}/", posixpath.normpath(f"/{interpreter}").lstrip("/"))
    folder, name = posixpath.split(asked)
    if interpreter and folder != FOLDER:
        members.append(Member(asked, link=posixpath.relpath(f"/{FOLDER}/{name}", f"/{folder}")))
    return members


def _with_folders(members: Sequence[Member]) -> list[Member]:
    """A folder that a layer does not list gets whatever mode the engine likes."""
    folders = {str(folder) for one in members for folder in PurePosixPath(one.path).parents[:-1]}
    folders.update(one.path[:-1] for one in members if one.is_folder)
    listed = (Member(f"{folder}/", mode=0o1777 if folder in _OPEN_FOLDERS else 0o755) for folder in folders)
    return sorted([*listed, *(one for one in members if not one.is_folder)], key=lambda one: one.path)


class _Packed(msgspec.Struct, frozen=True):
    file: Path
    sha256: str
    tar_sha256: str
    stamp: str


class _Hashing:
    """Passes on what is written to it."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.hash = stream, hashlib.sha256()

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        return self.stream.write(data)


def _pack(members: Iterable[Member], file: Path) -> _Packed:
    with file.open("wb") as stream, gzipped(stream) as packed:
        write_tar(members, cast(BinaryIO, hashing := _Hashing(packed)), tarfile.PAX_FORMAT)
    return _Packed(file, sha256_of(file), hashing.hash.hexdigest(), stamp([file]))


def _pack_once(members: Sequence[Member], copies: Iterable[Copy], reporter: Reporter) -> _Packed:
    """Compressing libtorch takes most of an image's time, so the result is kept."""
    hashes = {copy.file: copy.sha256 for copy in copies if copy.sha256}
    key = digest([(one.path, one.mode, one.link, hashes.get(cast(Path, one.content))) for one in members])
    hold(folder := cache_folder("layers") / key)
    file, record = folder / "layer.tar.gz", folder / "layer.json"
    with locked(folder, "another torchsmith that packs this libtorch", reporter):
        packed = load_record(record, _Packed)
        if packed is None or (packed.file, packed.stamp) != (file, stamp([file])):
            save_record(record, packed := _pack(members, file))
    return packed


def archive_members(
    layers: Layers, manifest: Manifest, copies: Sequence[Copy], name: str, scratch: Path, reporter: Reporter
) -> list[Member]:
    """The bundle's manifest comes first, as in every archive, which is how an earlier image is told from another's."""
    packed = [
        _pack_once(layer, copies, reporter) if title == "libtorch" else _pack(layer, scratch / f"{title}.tar.gz")
        for title, layer in layers.items()
    ]
    blobs: list[Member] = []

    def described(kind: str, content: _Packed | Mapping[str, object]) -> dict[str, object]:
        if isinstance(content, _Packed):
            sha256, size = content.sha256, content.file.stat().st_size
            blobs.append(Member(f"blobs/sha256/{sha256}", content.file))
        else:
            sha256, size = sha256_of_bytes(data := msgspec.json.encode(content)), len(data)
            blobs.append(Member(f"blobs/sha256/{sha256}", data))
        return {"mediaType": _MEDIA_TYPE.format(kind), "digest": f"sha256:{sha256}", "size": size}

    assert copies[0].item.binary
    platform = {"os": "linux", **_PLATFORMS[copies[0].item.binary.target.arch]}
    config = {
        "created": (created := f"{TIME.isoformat()[:19]}Z"),
        **platform,
        "config": {
            "User": f"{USER}:{USER}",
            "Env": [f"{key}={value}" for key, value in variables_of(manifest.requires).items()],
            "Entrypoint": [f"/{APP}/{manifest.program}"],
            "WorkingDir": f"/{APP}",
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{one.tar_sha256}" for one in packed]},
        "history": [{"created": created, "created_by": f"torchsmith bundle: {title}"} for title in layers],
    }
    image = {
        "schemaVersion": 2,
        "mediaType": _MEDIA_TYPE.format("manifest.v1+json"),
        "config": described("config.v1+json", config),
        "layers": [described("layer.v1.tar+gzip", one) for one in packed],
    }
    dockers = {"Config": blobs[0].path, "RepoTags": [f"{name}:latest"], "Layers": [one.path for one in blobs[1:]]}
    # As `docker save` names an image. Podman and containerd read the first, skopeo and umoci the second.
    names = {
        "io.containerd.image.name": f"docker.io/library/{name}:latest",
        "org.opencontainers.image.ref.name": "latest",
    }
    entry = {**described("manifest.v1+json", image), "platform": platform, "annotations": names}
    documents = {
        "oci-layout": {"imageLayoutVersion": "1.0.0"},
        "index.json": {"schemaVersion": 2, "mediaType": _MEDIA_TYPE.format("index.v1+json"), "manifests": [entry]},
        "manifest.json": [dockers],
    }
    encoded = (Member(path, msgspec.json.encode(document)) for path, document in documents.items())
    return [Member(BUNDLE_MANIFEST, manifest.encoded()), *encoded, *_with_folders(blobs)]
