"""The one definition of a changed file, and of a folder that now gives another answer to a search.

A build with no change ends after little more than this, so it imports only `os`.
"""

import os

State = tuple[int, ...] | None
"""None for a file that is absent."""
Search = tuple[State, frozenset[str], tuple[str, ...], dict[str, str]]
"""A folder's state, the names and the patterns that were looked for in it, and each match with its real path."""
Inputs = tuple[dict[str, State], dict[str, Search]]
"""The files that some work read and the folders that it searched, as they were then."""

UNKNOWN: State = (-1,)
"""For a file that changed while it may have been read. It matches no later state."""
BELOW = "/"
"""Among a search's patterns, it says that they hold for the folders below too. Each of those has its own search."""

SYSTEM_FOLDERS = ("/usr/bin/", "/usr/include/", "/usr/lib/", "/usr/lib64/", "/usr/libexec/", "/usr/share/")
_SITE_PACKAGES = f"{os.sep}site-packages{os.sep}"


def state_of(path: str, installed: tuple[str, ...] = ()) -> State:
    """Size and time miss a replacement that keeps both, so the inode and its time of change count too.

    Not so in Python's packages and below the `installed` folders. Only installers write there, and they change those
    two for files that stay the same: in a restored cache, a new container, or with each new hard link.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if installed and (path.startswith(installed) or _SITE_PACKAGES in path):
        return status.st_size, status.st_mtime_ns
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def has_changed(path: str, earlier: State) -> bool:
    now = state_of(path)
    return now[: len(earlier)] != earlier if now and earlier else now != earlier


def changed_since(path: str, time_ns: int) -> bool:
    return is_since(state_of(path), time_ns)


def is_since(state: State, time_ns: int) -> bool:
    # On Windows, ctime is when the file was made.
    return max((state or ())[1 if os.name == "nt" else 2 : 3], default=0) >= time_ns


def search(folder: str, names: frozenset[str], patterns: tuple[str, ...] = ()) -> Search:
    """`names` and `patterns` are in lower case, since a file system may ignore case."""
    state, found = state_of(folder), {}
    try:
        entries = os.listdir(folder)
    except (OSError, ValueError):
        entries = []
    matches = [entry for entry in entries if entry.lower() in names]
    if patterns:
        from fnmatch import fnmatchcase

        matches += [entry for pattern in patterns for entry in entries if fnmatchcase(entry.lower(), pattern)]
    real = os.path.realpath(folder) if matches else folder
    for entry in matches:
        if os.path.exists(path := os.path.join(real, entry)):
            found[entry] = os.path.realpath(path) if os.path.islink(path) else path
    return state, names, patterns, found


def changed_files(files: dict[str, State]) -> list[str]:
    return [path for path, state in files.items() if has_changed(path, state)]


def changed_matches(folders: dict[str, Search]) -> list[str]:
    """The paths that the same searches would now find, no longer find, or find to lead elsewhere."""
    paths = set()
    for folder, (state, names, patterns, found) in folders.items():
        if has_changed(folder, state):
            now = search(folder, names, patterns)[-1]
            paths |= {os.path.join(folder, entry) for entry, _ in now.items() ^ found.items()}
            paths.update(_matches_in_new_folders(folder, folders) if BELOW in patterns else ())
    return sorted(paths)


def _matches_in_new_folders(parent: str, known: dict[str, Search]) -> list[str]:
    """A new folder with no match is no change, since a program may make one on each run."""
    matches = []
    for folder, inner, _ in os.walk(parent):
        if folder == parent:
            inner[:] = [name for name in inner if not known.get(os.path.join(parent, name), (None,))[0]]
        # The walk follows no link.
        for path in (os.path.join(folder, name) for name in inner):
            matches += [os.path.join(path, entry) for entry in search(path, frozenset(), known[parent][2])[-1]]
    return matches


def any_changed(inputs: Inputs) -> bool:
    return any(map(has_changed, inputs[0], inputs[0].values())) or bool(changed_matches(inputs[1]))


def changes_in(inputs: Inputs) -> list[str]:
    return [*changed_files(inputs[0]), *changed_matches(inputs[1])]
