"""Open a page in a real browser: on a desktop, on a phone, and as printed."""

import shutil
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER = next(filter(None, map(shutil.which, NAMES)), None)
QUIET = [
    f"--disable-{what}"
    for what in ("gpu", "quic", "background-networking", "component-update", "sync")
]
VIEWS = {"desktop": (1280, "screen"), "phone": (360, "screen"), "A4": (688, "print")}


# On a screen a wide table may scroll in its own box. Paper cannot scroll.
OVERFLOWING = """scrolls => {
    const width = document.documentElement.clientWidth;
    const found = [...document.body.querySelectorAll("*")].filter(element =>
        element.getBoundingClientRect().right > width + 1 && !element.closest("svg *") &&
        !(scrolls && element.parentElement.closest(".wide")));
    const names = found.map(element => element.tagName);
    return document.documentElement.scrollWidth > width + 1 ? ["the page", ...names] : names;
}"""
BROKEN_IMAGES = "[...document.images].filter(i => !i.naturalWidth).map(i => `image ${i.alt}`)"


@contextmanager
def launched():
    if BROWSER is None:
        pytest.skip(f"no page can be opened: none of {', '.join(NAMES)} is on PATH")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=BROWSER, args=QUIET)) as browser,
    ):
        yield browser


def check_page(path):
    """End a test with it, since it skips where there is no browser."""
    with launched() as browser:
        assert faults_of(browser, path) == []


def faults_of(browser, path):
    """No request is let through, and a dialog means that someone's text ran as a script."""
    faults, context = [], browser.new_context(bypass_csp=True)  # else it would hide the faults
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(f"script: {error}"))
    page.on("console", lambda said: said.type == "error" and faults.append(f"log: {said.text}"))
    page.on("dialog", lambda dialog: (faults.append("dialog"), dialog.dismiss()))

    def route(asked):
        if asked.request.url == path.as_uri():
            return asked.continue_()
        faults.append(f"request: {asked.request.url}")
        return asked.abort()

    page.route("**/*", route)
    page.goto(path.as_uri())
    faults += page.evaluate(BROKEN_IMAGES)
    for view, (width, media) in VIEWS.items():
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        if names := page.evaluate(OVERFLOWING, media == "screen"):
            faults.append(f"overflow on {view}: {names[:5]}")
    context.close()
    return faults
