"""The pages in a real headless browser. Skipped where there is none."""

import re
import shutil

import gallery
import pytest
from hlo_text import all_reduce, module

import schedc
from schedc.reports import page

playwright = pytest.importorskip("playwright.sync_api")
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="needs chromium")]


@pytest.fixture(scope="module")
def tab():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=BROWSER)
        yield browser.new_context(offline=True).new_page()
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a page. Any error, dialog or other request then fails the test."""
    path, events = tmp_path / "page.html", []
    listeners = {
        "pageerror": lambda error: events.append(str(error)),
        "console": lambda message: events.append(message.text),
        "dialog": lambda dialog: events.append(dialog.dismiss() or "dialog"),
        "request": lambda request: events.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(name, fragment="", width=1280, **media):
        if is_priced := hasattr(name, "html"):
            path.write_text(name.html(), encoding="utf-8")
        else:
            subject = gallery.subject(name) if isinstance(name, str) else name._subject()
            path.write_text(page.full(subject), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 720})
        tab.emulate_media(**{"media": "screen", "color_scheme": "light"} | media)
        tab.goto(path.as_uri() + fragment)
        tab.wait_for_selector("main" if is_priced else "body[data-ready]")
        return tab

    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert events == [path.as_uri()]


def cells(tab):
    return tab.locator("#cells i").all_inner_texts()


@pytest.mark.parametrize(
    "name",
    [
        "list",
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ("twisted", "slices", "graph", "once", "pod")
        ),
    ],
)
def test_the_last_round_leaves_every_cell_whole(show, name):
    tab = show(name)
    tab.locator("#scrub").fill(tab.get_attribute("#scrub", "max"))
    assert tab.locator(".held path").count() == tab.locator(".held .whole").count() == 1


@pytest.mark.parametrize("name", ["one chip", "empty", "unlowered", "silent", "cut in two"])
def test_without_rounds_there_is_a_picture_and_ir_but_no_player(show, name):
    tab = show(name)
    assert tab.is_visible(".mesh")
    assert tab.inner_text("#ir-text").startswith("schedc 2")
    assert not tab.is_visible("#play")


def test_stepping_through_the_three_chip_ring(show):
    tab = show("ring")
    assert cells(tab) == ["1", "1", "1"]
    tab.click("#next")
    assert (tab.inner_text("#now"), cells(tab)) == ("Round 1 of 4", ["1", "2", "1"])
    assert tab.locator(".wire.load5").count() == tab.locator(".wire.load0").count() == 3
    tab.keyboard.press("ArrowRight")
    tab.click(".chip[data-chip='2']")
    assert cells(tab) == ["2", "1", "3"]
    assert tab.inner_text("#traffic") == "4 B over the link to 0"
    tab.click("#back")
    assert cells(tab) == ["2", "1", "1"]


def test_a_link_can_name_a_round(show):
    assert show("ring", "#round=3").inner_text("#now") == "Round 3 of 4"


@pytest.mark.slow
def test_playing_runs_to_the_end_and_stops(show):
    tab = show("ring")
    tab.click("#play")
    playwright.expect(tab.locator("#play")).to_have_text("Pause")
    playwright.expect(tab.locator("#play")).to_have_text("Play", timeout=30_000)
    assert cells(tab) == ["3", "3", "3"]


def test_a_click_in_the_timeline_goes_to_that_message(show):
    tab = show("ring")
    tab.click(
        "#timeline", position={"x": tab.locator("#timeline").bounding_box()["width"] - 20, "y": 5}
    )
    assert tab.inner_text("#now") == "Round 4 of 4"
    assert "Link 0 \N{RIGHTWARDS ARROW} 1, busy 100%" in tab.inner_text("#pointed")


def test_the_ir_of_each_pass_is_a_click_away(show):
    tab = show("ring")
    tab.get_by_role("tab", name="input").click()
    assert "reduce_scatter" not in tab.inner_text("#ir-text")
    tab.get_by_role("tab", name="decompose").click()
    assert "reduce_scatter" in tab.inner_text("#ir-text")


def test_a_refuted_schedule_opens_at_its_fault(show):
    tab, fault = show("doubled"), gallery.subject("doubled").verdict.counterexample
    assert fault.message in tab.inner_text(".alarm")
    assert tab.inner_text("#now") == f"Round {fault.round} of 4"
    assert tab.inner_text("#chip-name") == f"Chip {fault.chip}"
    assert tab.is_visible(".fault circle")
    tab.locator("#scrub").fill("4")
    assert tab.get_attribute("#cells .blamed", "title") == "element 1: 5 of 3 inputs"


def test_failures_are_crossed_out(show):
    tab = show("failures")
    assert tab.get_attribute(".chip.failed", "data-chip") == "4"
    assert tab.locator(".broken").count() == 2 * (1 + 4)


def test_names_from_a_file_stay_text(show):
    tab = show("hostile")
    tab.click("#next")
    for where in "h1", ".badges", "#about", "#ir-text", "figcaption":
        assert gallery.HOSTILE in tab.text_content(where)
    assert tab.locator("img").count() == 0


def test_an_open_page_follows_its_link_to_another_round(show):
    tab = show("ring", "#round=3")
    tab.evaluate("location.hash = '#round=2'")
    playwright.expect(tab.locator("#now")).to_have_text("Round 2 of 4")


def press_tab_until(tab, element):
    for _ in range(12):
        tab.keyboard.press("Tab")
        if tab.evaluate("document.activeElement.id") == element:
            return
    pytest.fail(f"Tab never reaches #{element}")


def test_the_keyboard_alone_zooms_pans_and_chooses_a_chip(show):
    tab = show("pod", width=390)
    press_tab_until(tab, "zoom")
    tab.keyboard.press("Enter")
    press_tab_until(tab, "picture")
    left = tab.evaluate("picture.scrollLeft")
    tab.keyboard.press("ArrowRight")
    playwright.expect(tab.locator("#picture")).not_to_have_js_property("scrollLeft", left)
    assert tab.inner_text("#now") == "Start"
    press_tab_until(tab, "chip")
    tab.keyboard.press("ArrowDown")
    assert tab.inner_text("#chip-name") == "Chip 1"


def test_on_a_phone_nothing_is_cut_off_and_zoom_shows_the_chosen_chip(show):
    tab = show("pod", "#round=2", width=390)
    overflow = "e => e.scrollWidth - e.clientWidth"
    assert [tab.eval_on_selector(part, overflow) for part in ("html", "#controls p")] == [0, 0]
    tab.click("#zoom")
    view, chip = (tab.locator(part).first.bounding_box() for part in ("#picture", ".chosen"))
    assert 0 <= chip["x"] - view["x"] <= view["width"] - chip["width"]
    assert 0 <= chip["y"] - view["y"] <= view["height"] - chip["height"]


@pytest.mark.slow
def test_the_cells_of_a_thousand_chips_show_their_counts(show):
    topology = schedc.Topology.torus((8, 8, 16))
    tab = show(schedc.compile(schedc.AllReduce((2**16,)), topology, algorithm="per_axis"))
    tab.locator("#scrub").fill(tab.get_attribute("#scrub", "max"))
    assert set(cells(tab)) == {"1024"}


def test_a_missing_send_marks_the_chip_that_should_send_and_opens_at_a_wrong_one(show):
    rounds = [[schedc.Send(1, 0, 0, 1, True)], [schedc.Send(0, to, 0, 1) for to in (1, 2)]]
    ring = schedc.Topology.torus((3,))
    schedule = schedc.Schedule.from_rounds(schedc.AllReduce((1,)), ring, rounds)
    tab = show(schedule)
    assert tab.inner_text("#chip-name") == f"Chip {schedc.verify(schedule).counterexample.chip}"
    parts = ".fault circle", ".chip[data-chip='2']"
    mark, chip = (tab.locator(part).bounding_box() for part in parts)
    assert mark["x"] < chip["x"] < mark["x"] + mark["width"]


def contrast(tab, selector):
    """The least, over these elements, between the text and its background, as WCAG has it."""

    def luminance(colour):
        channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    styles = "all => all.map(e => getComputedStyle(e)).map(s => [s.color, s.backgroundColor])"
    pairs = (sorted(map(luminance, pair)) for pair in tab.eval_on_selector_all(selector, styles))
    return min(light / dark for dark, light in pairs)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_counts_can_be_read_on_every_shade(show, scheme):
    tab = show("ring", color_scheme=scheme)
    shades = [*(f"held{level}" for level in range(6)), "whole", "excess"]
    tab.evaluate("html => cells.innerHTML = html", "".join(f"<i class={s}>1</i>" for s in shades))
    assert contrast(tab, "#cells i") >= 4.5


@pytest.fixture(scope="module")
def priced():
    lines = (all_reduce("{}", 2**10 * n, f"a-long-name-of-an-op.{n}") for n in range(1, 46))
    return schedc.price(module(*lines), "v5e:2x4")


CLIPPED = """() => [...document.querySelectorAll('html, .scroll, #picture, #ir-text')].filter(
    e => e.scrollWidth > e.clientWidth + 1
        || (e.localName != 'html' && e.scrollHeight > e.clientHeight + 1)
).length"""


def test_in_print_nothing_is_clipped_and_the_bars_keep_their_colour(show, priced):
    tab = show(priced, width=680, media="print")
    assert tab.evaluate(CLIPPED) == 0 and tab.locator("tbody tr:visible").count() == 45
    style = "e => getComputedStyle(e).printColorAdjust"
    assert [tab.eval_on_selector(bar, style) for bar in (".track i", ".lane i")] == ["exact"] * 2


def test_a_printed_schedule_has_its_picture_and_all_its_rows_but_no_buttons(show):
    tab = show("cube", width=680, media="print")
    assert tab.evaluate(CLIPPED) == 0 and tab.is_visible(".mesh") and not tab.is_visible("#play")


def test_on_a_phone_each_op_has_its_figure_in_view_and_the_keys_show_the_rest(show, priced):
    tab = show(priced, width=390)
    assert tab.eval_on_selector("html", "e => e.scrollWidth - e.clientWidth") == 0
    right_edges = "all => all.map(e => e.getBoundingClientRect().right)"
    assert max(tab.eval_on_selector_all("td:nth-child(2), .bars .right", right_edges)) < 390
    tab.keyboard.press("Tab")
    table = tab.get_by_role("region", name="Collectives")
    playwright.expect(table).to_be_focused()
    tab.keyboard.press("ArrowRight")
    playwright.expect(table).not_to_have_js_property("scrollLeft", 0)
