"""Headless Chromium, for tests and screenshots."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
DRIVER = shutil.which("chromedriver")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--no-proxy-server",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


class Browser(webdriver.Chrome):
    def texts(self, selector):
        """Read in one step, since the page changes all the time."""
        script = "return [...document.querySelectorAll(arguments[0])].map((one) => one.textContent)"
        return self.execute_script(script, selector)

    def text(self, selector):
        return "".join(self.texts(selector))

    def one(self, selector):
        return self.find_element("css selector", selector)

    def complaints(self):
        """Those since the last call."""
        return [entry["message"] for entry in self.get_log("browser") if entry["level"] != "INFO"]

    def emulate(self, width, height=900, *, dark=False, scale=1):
        screen = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in FLAGS:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "INFO"})
    with Browser(options, webdriver.ChromeService(DRIVER)) as browser:
        browser.emulate(1280)
        yield browser
