"""Debian's Chromium, headless, and ways to read what it shows."""

import os
from contextlib import suppress

from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests.support.server import eventually

CHROMIUM, DRIVER = "/usr/bin/chromium", "/usr/bin/chromedriver"
_FLAGS = (
    "--headless=new",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--disable-features=AutofillServerCommunication,OptimizationHints,Translate",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_TEXT = r"const text = (node) => node.innerText.replace(/\s+/g, ' ').trim();"


class Browser:
    """For the length of a `with` block. Each reading is one script, so a view that redraws itself cannot spoil it."""

    def __enter__(self):
        os.environ["SE_AVOID_STATS"] = os.environ["SE_OFFLINE"] = "true"
        options = webdriver.ChromeOptions()
        options.binary_location = CHROMIUM
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        for flag in _FLAGS:
            options.add_argument(flag)
        if os.geteuid() == 0:  # Chromium does not start as root with its sandbox
            options.add_argument("--no-sandbox")
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
        self.emulate()
        return self

    def __exit__(self, *exc_info):
        self.driver.quit()

    def emulate(self, width=1200, height=900, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def open(self, url):
        self._navigate(lambda: self.driver.get(url))

    def follow(self, label):
        """Click a link or a button, and wait for the view that it leads to."""
        self._navigate(self.driver.find_element(By.XPATH, f"//*[self::a or self::button][.='{label}']").click)

    def click(self, selector):
        """The same for the first element that a selector matches."""
        self._navigate(self.find(selector).click)

    def back(self):
        """The view may come out of the browser's memory, and then carries the mark of having been left."""
        before = self.driver.current_url
        self.driver.back()
        eventually(lambda: self.driver.current_url != before and not self.texts("[aria-busy]"))

    def choose(self, selector, label):
        """In the last menu that matches."""
        Select(self.driver.find_elements(By.CSS_SELECTOR, selector)[-1]).select_by_visible_text(label)

    def submit(self, *keys):
        """Press keys, and wait for the view that they lead to."""
        self._navigate(lambda: self.press(*keys))

    def _navigate(self, action):
        self.run("window.left = true")
        action()
        eventually(self._has_arrived)

    def _has_arrived(self):
        ready = "return !window.left && document.readyState == 'complete' && !document.querySelector('[aria-busy]')"
        with suppress(WebDriverException):  # the old document may go away under the script
            return self.run(ready)

    def press(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def run(self, script, *arguments):
        return self.driver.execute_script(_TEXT + script, *arguments)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(text)", selector)

    def text(self, selector="main"):
        return " ".join(self.texts(selector))

    def attributes(self, selector, name):
        script = "return [...document.querySelectorAll(arguments[0])].map((one) => one.getAttribute(arguments[1]))"
        return self.run(script, selector, name)

    def rows(self, within, *columns):
        """The cells of a table's rows, under the headings named."""
        script = "return [...document.querySelectorAll(arguments[0])].map((row) => [...row.cells].map(text))"
        headings, *rows = self.run(script, f"{within} tr") or [[]]
        return [tuple(row[headings.index(column)] for column in columns) for row in rows]

    def download(self, name):
        """The text of the file that a link offers under this name."""
        link = "document.querySelector(`[download='${arguments[0]}']`)"
        return self.run(f"return fetch({link}.href).then((answer) => answer.text())", name)

    def figures(self):
        """The headline figures: each label's value and remark."""
        found = self.run(
            "return [...document.querySelectorAll('.figures > div')].map((x) => [...x.children].map(text))"
        )
        return {label: (value, remark) for label, value, remark in found}

    def bar_heights(self):
        """Of the chart's bars, as shares of the tallest."""
        found = self.run("return [...document.querySelectorAll('.bar')].map((x) => x.getBoundingClientRect().height)")
        return [height / max(found) for height in found]

    def console_errors(self):
        """Those since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]

    def expect_refusals(self, *signs):
        """Chromium logs every refused request, even those that the page expects."""
        unexpected = [error for error in self.console_errors() if not any(sign in error for sign in signs)]
        assert not unexpected, unexpected
