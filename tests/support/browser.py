import json
import os
import shutil

from selenium import webdriver

DRIVER, FIREFOX_DRIVER = shutil.which("chromedriver"), shutil.which("geckodriver")


def open_firefox(downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr") or shutil.which("firefox") or ""
    options.add_argument("-headless")
    for name, value in {"download.folderList": 2, "download.dir": str(downloads)}.items():
        options.set_preference(f"browser.{name}", value)
    browser = webdriver.Firefox(options, webdriver.FirefoxService(FIREFOX_DRIVER))
    browser.set_window_size(1280, 1100)
    return browser


def open_browser(downloads=None):
    options = webdriver.ChromeOptions()
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)} if downloads else {})
    options.binary_location = shutil.which("chromium") or ""
    quiet = ["disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in ["headless", "window-size=1280,1100", "disable-dev-shm-usage", *quiet, *["no-sandbox"] * is_root]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


def requests(browser):
    """The addresses asked for since the last call, but for data inside the page."""
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    return [address for address in asked if not address.startswith(("data:", "about:", "chrome"))]
