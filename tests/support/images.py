"""Takes a container image apart with skopeo and umoci, and starts it as an engine would."""

import json

from support.commands import WITH_PRIVATE_MOUNTS, need, need_private_mounts

_ENTER = 'mount --rbind /proc "$0/proc" && mount --rbind /dev "$0/dev" && exec unshare --root "$0" "$@"'


def inspected(shell, name, *options, transport="oci-archive"):
    need("skopeo")
    return json.loads(shell("skopeo", "inspect", *options, f"{transport}:{name}").stdout)


def layers_of(shell, name):
    """The digest of each, by what its history calls it."""
    titles = [step["created_by"].partition(": ")[2] for step in inspected(shell, name, "--config")["history"]]
    return dict(zip(titles, inspected(shell, name)["Layers"], strict=True))


def unpacked(shell, name, transport="oci-archive"):
    """Its root. The two tools check every digest on the way."""
    need("skopeo", "umoci")
    layout = f"{name}.{transport}"
    shell("skopeo", "--insecure-policy", "copy", f"{transport}:{name}", f"oci:{layout}:latest")
    shell("umoci", "unpack", "--rootless", "--image", f"{layout}:latest", f"{layout}.unpacked")
    return shell.folder / f"{layout}.unpacked/rootfs"


def run_image(shell, name, *arguments, **how):
    """With the image's own user, folder, variables and entry point, and no file of this machine."""
    need_private_mounts()
    root, config = unpacked(shell, name), inspected(shell, name, "--config")["config"]
    user, group = config["User"].split(":")
    process = (f"--map-user={user}", f"--map-group={group}", f"--wd={config['WorkingDir']}", *config["Entrypoint"])
    entering = (*WITH_PRIVATE_MOUNTS, "sh", "-c", _ENTER, root)
    return shell("env", "--ignore-environment", *config["Env"], *entering, *process, *arguments, **how).stdout
