"""Headless Chromium, driven over its debugging pipe. It can resolve no name, so it reaches only 127.0.0.1."""

import base64
import itertools
import json
import os
import select
import signal
import subprocess

from tests.support.standin import until

OPTIONS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server", "--hide-scrollbars"),
    *("--remote-debugging-pipe", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
)
LAPTOP, PHONE = (1366, 768), (390, 740)


class NoSandboxError(Exception):
    pass


class Browser:
    def __init__(self, folder):
        options = [*OPTIONS, f"--user-data-dir={folder}/profile"]
        if os.geteuid() == 0:
            options.append("--no-sandbox")
        self._log = folder / "chromium.log"
        with self._log.open("w") as log:
            command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 0</dev/null 1>&2', "sh", *options]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True)
        self._numbers, self._unread, self._session = itertools.count(1), b"", {}
        self.complaints, self.requests = [], []
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = {"sessionId": self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]}
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.resize(LAPTOP)

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 90)[0], "Chromium does not answer"
            more = os.read(self._process.stdout.fileno(), 1 << 20)
            if not more and "No usable sandbox" in self._log.read_text():
                raise NoSandboxError
            assert more, self._log.read_text()
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        number = next(self._numbers)
        self._process.stdin.write(
            json.dumps({"id": number, "method": method, "params": params} | self._session).encode() + b"\0"
        )
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != number:
            event = message.get("method")
            if event in (
                "Runtime.exceptionThrown",
                "Runtime.consoleAPICalled",
                "Log.entryAdded",
                "Page.javascriptDialogOpening",
            ):
                self.complaints.append(message["params"])
            elif event == "Network.requestWillBeSent":
                self.requests.append(message["params"]["request"]["url"])
        return message.get("result", {})

    def value(self, script):
        """None if it throws, as it may while a page loads."""
        return self.call("Runtime.evaluate", expression=script, returnByValue=True).get("result", {}).get("value")

    def wait(self, script):
        return until(lambda: self.value(script), what=script)

    def text(self, selector="body"):
        return self.value(f"document.querySelector({json.dumps(selector)}).innerText") or ""

    def count(self, selector):
        return self.value(f"document.querySelectorAll({json.dumps(selector)}).length")

    def _arrive(self, leave):
        self.value("window.left = true")
        leave()
        self.wait("!window.left && document.readyState == 'complete'")

    def open(self, url):
        self._arrive(lambda: self.call("Page.navigate", url=url))

    def follow(self, label):
        """Click the first link or button that reads so."""
        controls = "[...document.querySelectorAll('a, button')]"
        script = f"{controls}.find(one => one.textContent == {json.dumps(label)}).click() ?? true"

        def click():
            assert self.value(script) is True, f"nothing reads {label!r}"

        self._arrive(click)

    def reload(self):
        self._arrive(lambda: self.call("Page.reload"))

    def back(self):
        here = self.value("location.href")
        self.value("history.back()")
        self.wait(f"location.href != {json.dumps(here)} && document.readyState == 'complete'")

    def choose(self, name, value):
        """In a list that sends its form."""
        script = f"one.value = {json.dumps(value)}; one.dispatchEvent(new Event('change', {{bubbles: true}}))"
        self._arrive(lambda: self.value(f"for (const one of document.getElementsByName('{name}')) {{ {script} }}"))

    def shows(self, selector, text):
        self.wait(f"document.querySelector({json.dumps(selector)}).innerText.includes({json.dumps(text)})")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(one => one.innerText.trim())")

    def resize(self, size):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=size[0], height=size[1], deviceScaleFactor=1, mobile=False
        )

    def overflows(self):
        return self.value("document.documentElement.scrollWidth > innerWidth")

    def screenshot(self, path):
        width, height = self.value("[innerWidth, Math.max(innerHeight, document.documentElement.scrollHeight)]")
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        path.write_bytes(
            base64.b64decode(self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])
        )

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
