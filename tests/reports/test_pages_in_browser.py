"""The pages in Chromium, with 5,000 rows each."""

import shutil

import pytest

from tests.reports.large_results import PAGES

pytestmark = pytest.mark.outside_runtime
COUNT = 5000
OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
SHOWN = "tbody[data-status]:visible"
SORTED_BY = {"replay": "Error ÷ allowance", "locate": "Error ÷ allowance", "compare": "Added"}
CLIPPED_LABELS = """() => [...document.querySelectorAll("svg text")].filter((text) => {
    const own = text.getBoundingClientRect(), plot = text.closest("svg").getBoundingClientRect();
    return own.width && (own.left < plot.left - 1 || own.right > plot.right + 1 || own.top < plot.top - 1);
}).map((text) => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or pytest.fail("These tests need chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*OFFLINE.split(), "--disable-sync"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a page. It may ask for nothing but its own file, and must log no error."""
    pages, complaints = [], []

    def open_page(content, **settings):
        (file := tmp_path / "page.html").write_bytes(content)
        pages.append(page := browser.new_page(**settings))
        page.set_default_timeout(120_000)
        page.on("console", complaints.append)
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.url.startswith(file.as_uri()) or complaints.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


def first_row(page):
    return page.locator("tbody.shown > tr").first.inner_text()


@pytest.mark.parametrize("kind", PAGES)
def test_a_long_table_is_sorted_and_filtered(kind, opened):
    page = opened(PAGES[kind](COUNT))
    assert "culprit</td>" in first_row(page) and page.title() != "owned" and page.locator("img").count() == 0
    assert page.locator("tbody.shown").count() == 200
    page.locator("th button").first.click()
    assert "/encoder/layer.0/op" in first_row(page)
    page.locator("th button", has_text=SORTED_BY[kind]).click()
    assert "culprit" in first_row(page)
    page.fill("input[type=search]", "LAYER.499 op")
    assert page.locator("output").inner_text() == f"11 of {COUNT} rows"
    page.fill("input[type=search]", "")
    page.locator("input[type=checkbox]").first.uncheck()
    assert (
        page.locator("output").inner_text() == f"{ {'replay': 2500, 'locate': 1, 'compare': 2}[kind] } of {COUNT} rows"
    )
    assert page.evaluate(CLIPPED_LABELS) == []


def test_a_column_of_the_chart_leads_to_its_row(opened):
    page = opened(PAGES["locate"](COUNT))
    page.fill("input[type=search]", "no such op")
    page.locator("svg rect.beyond3").click()
    assert "culprit" in page.locator("tbody.chosen").inner_text() and page.locator(".chosen .details").is_visible()


@pytest.mark.parametrize("kind", PAGES)
def test_a_page_fits_a_phone_and_follows_the_colour_scheme(kind, opened):
    page = opened(PAGES[kind](3), viewport={"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390 and page.evaluate(CLIPPED_LABELS) == []
    for scheme, background in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(15, 18, 22)")):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background


def test_all_is_there_without_the_script(opened):
    page = opened(PAGES["replay"](210), java_script_enabled=False)
    assert page.locator(SHOWN).count() == 210 and not page.locator("#row-5 svg.map").is_visible()
    page.locator("#row-5 a.status").click()
    assert page.locator("#row-5 svg.map").is_visible()
