"""Holds every JSON document that a test gets against the published schema."""

import json
from functools import cache
from itertools import takewhile
from pathlib import Path

from jsonschema import Draft202012Validator


@cache
def _schema():
    """The published one leaves room for new fields. Here a field that it lacks is a fault."""
    schema = json.loads((Path(__file__).parents[2] / "docs/schema.json").read_text(encoding="utf-8"))
    for shape in schema["$defs"].values():
        if "properties" in shape:
            shape["additionalProperties"] = False
    return schema


def check_document(name, document):
    Draft202012Validator({**_schema(), "$ref": f"#/$defs/{name}"}).validate(document)


def check_output(words, output):
    words = list(takewhile("--".__ne__, words))
    if "--json" not in words or not output:
        return
    document, name = json.loads(output), "-".join(words[: 2 if words[0] in ("sdk", "cache", "source", "model") else 1])
    if "would_install" in document:
        name = "would-install"
    elif "--dry-run" in words and name in ("source-build", "source-install"):
        name = "would-run"
    check_document(name + "-available" * ("--available" in words), document)
