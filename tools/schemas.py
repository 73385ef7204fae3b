"""docs/schema.json, from the classes that each command prints as JSON."""

import json

import msgspec

from torchsmith.bundle.manifest import Manifest
from torchsmith.ops.bundle import Bundle
from torchsmith.ops.cache import CacheInfo, CachePrune, CacheStop
from torchsmith.ops.contributing import SourceCi, SourceTry, SourceWhere
from torchsmith.ops.diagnose import Check, Doctor, Explain
from torchsmith.ops.documents import Build, Changed, Removed, WouldInstall, WouldRun
from torchsmith.ops.exec import BuildVariables
from torchsmith.ops.flags import Flags
from torchsmith.ops.model import ModelRun, ModelShow
from torchsmith.ops.sdks import SdkInstall, SdkList, SdkListAvailable, SdkShow
from torchsmith.ops.source import SourceBuild, SourceInstall, SourceOptions, SourceSetup

DOCUMENTS: dict[str, type] = {
    "build": Build,
    "bundle": Bundle,
    "model-export": ModelShow,
    "model-run": ModelRun,
    "model-show": ModelShow,
    "new": Changed,
    "clean": Removed,
    "cache-info": CacheInfo,
    "cache-prune": CachePrune,
    "cache-stop": CacheStop,
    "sdk-list": SdkList,
    "sdk-list-available": SdkListAvailable,
    "sdk-show": SdkShow,
    "sdk-install": SdkInstall,
    "sdk-remove": Removed,
    "flags": Flags,
    "env": BuildVariables,
    "ide": Changed,
    "source-setup": SourceSetup,
    "source-build": SourceBuild,
    "source-install": SourceInstall,
    "source-options": SourceOptions,
    "source-where": SourceWhere,
    "source-ci": SourceCi,
    "source-try-report": SourceTry,
    "doctor": Doctor,
    "explain": Explain,
    "check": Check,
    "bundle-manifest": Manifest,
    "would-install": WouldInstall,
    "would-run": WouldRun,
}


def schema_text() -> str:
    references, parts = msgspec.json.schema_components(DOCUMENTS.values(), schema_hook=lambda _: {"type": "string"})
    entries = {**dict(zip(DOCUMENTS, references, strict=True)), **dict(sorted(parts.items()))}
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(shape)}" for name, shape in entries.items())
    return f'{{"$schema": "https://json-schema.org/draft/2020-12/schema", "$defs": {{\n{lines}\n}}}}\n'
