"""A real Chromium, and a page that fails its test on any script error."""

import contextlib
import shutil

from playwright.async_api import async_playwright, expect

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HURRY = "const later = setTimeout; window.setTimeout = (call, ms) => later(call, Math.min(ms, 300));"
PHONE = {"width": 360, "height": 740}
expect.set_options(timeout=30_000)


@contextlib.asynccontextmanager
async def chromium():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@contextlib.asynccontextmanager
async def visit(browser, url, **options):
    """Fails on any script error, breach of the page's policy, or request to another origin."""
    trouble = []
    async with await browser.new_context(**options) as context:
        page = await context.new_page()
        page.on("pageerror", trouble.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or trouble.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or trouble.append(request.url))
        await page.add_init_script(HURRY)
        await page.goto(url)
        await expect(page.locator("main")).to_be_visible()
        yield page
    assert trouble == []
