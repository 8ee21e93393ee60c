"""A real Valkey on a free loopback port. .ci/install-tools installs it."""

import contextlib
import subprocess

from kvrelay_cli.supervisor.ports import is_listening, reserve_port
from testing.servers import wait_until

PASSWORD = "p@ss/word"


class Valkey(contextlib.ExitStack):
    """It can be killed and started again. It then has all that it had acknowledged."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self.port = folder, reserve_port("127.0.0.1", self)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()
        self.callback(self.kill)

    def start(self):
        options = {"bind": "127.0.0.1", "port": self.port, "requirepass": PASSWORD, "appendonly": "yes"}
        flags = [text for name, value in options.items() for text in (f"--{name}", str(value))]
        self.process = subprocess.Popen(
            ["valkey-server", *flags], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_until(lambda: is_listening("127.0.0.1", self.port), "Valkey to listen")

    def kill(self):
        self.process.kill()
        self.process.wait()
