"""A pod's container, under bubblewrap.

It has the pod's command, environment, volumes and user, a read-only root, no capabilities and process id 1.
Resource limits and seccomp are not applied.
"""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

# What a Service named kvrelay would add. The chart turns that off, and the roles must also start with it on.
_SERVICE_LINKS = {"KVRELAY_PORT": "tcp://10.96.0.7:8000", "KVRELAY_SERVICE_HOST": "10.96.0.7"}


class Container:
    def __init__(self, pod, node):
        self._pod, self._node = pod["spec"], node
        self.spec = self._pod["containers"][0]
        self._folder = node.folder / pod["metadata"]["name"]
        self._folder.mkdir()
        self._log_path = self._folder / "log"
        self._log_path.touch()
        self.popen = self.pid = None
        self._config_maps = {}  # a name -> its folder

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def start(self, host):
        command = self._confined(self.spec["command"] + self.spec.get("args", []))
        environment = self._environment()
        read, write = os.pipe()
        with host.entered(), self._log_path.open("ab") as log, open(read) as info:
            self.popen = subprocess.Popen(
                ["bwrap", "--info-fd", str(write), "--clearenv", *environment, *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[write],
            )
            os.close(write)
            self.pid = json.load(info)["child-pid"]

    def refresh_volumes(self):
        """As a kubelet does about once a minute."""
        for name, folder in self._config_maps.items():
            for key, text in self._node.config_map(name).items():
                (folder / "..new").write_text(text)
                (folder / "..new").replace(folder / key)

    def _environment(self):
        variables = self._node.image.variables | _SERVICE_LINKS
        for entry in self.spec.get("env", ()):
            if source := entry.get("valueFrom"):
                reference = source["secretKeyRef"]
                data = self._node.secret(reference["name"])
                if reference["key"] in data or not reference.get("optional"):
                    variables[entry["name"]] = base64.b64decode(data[reference["key"]]).decode()
            else:
                variables[entry["name"]] = entry["value"]
        return [word for name, text in variables.items() for word in ("--setenv", name, text)]

    def _confined(self, command):
        user = self._pod["securityContext"]
        assert self.spec["securityContext"]["readOnlyRootFilesystem"]
        flags = ["--die-with-parent", "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--chdir", "/"]
        flags += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", self._node.etc, "/etc"]
        volumes = {volume["name"]: volume for volume in self._pod.get("volumes", ())}
        for mount in self.spec.get("volumeMounts", ()):
            if mount["name"] in volumes and "projected" not in volumes[mount["name"]]:
                path = mount["mountPath"]
                flags += [*_parents(path), *self._mount(volumes[mount["name"]], mount), path]
        for path, source in {**self._node.image.files, "/sys": "/sys"}.items():
            flags += [*_parents(path), "--ro-bind-try", source, path]
        flags += ["--remount-ro", "/", "setpriv", "--reuid", user["runAsUser"], "--regid", user["runAsGroup"]]
        flags += ["--clear-groups", "--no-new-privs", "--bounding-set=-all", "--pdeathsig=KILL"]
        return [*map(str, flags), *command]

    def _mount(self, volume, mount):
        if volume.get("emptyDir", {}).get("medium") == "Memory":
            size_bytes = int(re.fullmatch(r"(\d+)Mi", volume["emptyDir"]["sizeLimit"])[1]) << 20
            return ["--perms", "1777", "--size", size_bytes, "--tmpfs"]
        if claim := volume.get("persistentVolumeClaim"):
            folder = self._node.claims[claim["claimName"]]
        else:
            folder = self._folder / volume["name"]
            folder.mkdir()
            folder.chmod(0o777)
            if secret := volume.get("secret"):
                for key, value in self._node.secret(secret["secretName"]).items():
                    (folder / key).write_bytes(base64.b64decode(value))
            if config_map := volume.get("configMap"):
                self._config_maps[config_map["name"]] = folder
                self.refresh_volumes()
        return ["--ro-bind" if mount.get("readOnly") else "--bind", folder]


def _parents(path):
    """bubblewrap would make them for root alone."""
    return [word for parent in reversed(Path(path).parents[:-1]) for word in ("--dir", parent)]
