"""The playground, in a real Chromium."""

import os
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.launch import running_server
from tests.helpers.sessions import checked
from tests.helpers.support import eventually

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(
    not (CHROMIUM or os.environ.get("REQUIRE_TOOLS")), reason="no Chromium"
)

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def api(base_folder):
    with (
        running_server("lwt-nano", "microgpt", base_folder, LWT_API_KEYS="key") as server,
        httpx.Client(base_url=server.url, headers={"Authorization": "Bearer key"}) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, api):
    """With the key entered. It may raise nothing, and load nothing from elsewhere."""
    page, faults, url = browser.new_page(), [], str(api.base_url)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
    page.goto(url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill("key")
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_value("lwt-nano")
    yield page
    page.close()
    assert faults == []
    for session in checked(api.get("/v1/sessions"))["data"]:
        api.delete(f"/v1/sessions/{session['id']}")


def say(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def turns(api):
    return [session["turns"] for session in checked(api.get("/v1/sessions"))["data"]]


def test_a_chat_is_a_session_to_fork_resume_and_delete(page, api):
    page.get_by_label("Temperature").fill("0")
    say(page, QUESTION)
    expect(page.get_by_role("log")).to_contain_text("The capital of France is Paris.")
    expect(page.locator("#cached")).to_have_text(re.compile(r"\d+ of \d+"))
    expect(page.locator("#first-token")).to_have_text(re.compile(r"\d ms"))
    expect(page.locator("#rate")).to_have_text(re.compile(r"^[\d,]+$"))
    page.get_by_role("button", name="Fork").click()
    expect(page.locator(".earlier")).to_contain_text(QUESTION)
    say(page, "Name three fruits.")
    eventually(lambda: turns(api) == [2, 1])
    page.reload()
    page.get_by_role("button", name="Resume").first.click()
    expect(page.get_by_role("log")).to_contain_text("Name three fruits.")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").first.click()
    expect(page.get_by_role("log")).to_be_empty()
    assert turns(api) == [1]


@pytest.mark.parametrize("how", ["button", "key"])
def test_stop_ends_the_reply_and_drops_the_turn(page, api, how):
    page.locator("#model").select_option("base")

    def never_ending(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route("**/completions", never_ending)
    page.get_by_label("Max tokens").fill("200000")
    say(page, "Hello")
    expect(page.locator(".assistant")).not_to_be_empty()
    if how == "button":
        page.get_by_role("button", name="Stop").click()
    else:
        page.keyboard.press("Escape")
    expect(page.get_by_role("log")).to_contain_text("Stopped.")
    eventually(lambda: api.get("/health").json()["running"] == 0, patience=5)
    assert turns(api) == [0]


def test_a_stop_that_comes_too_late_says_so(page, api):
    page.route("**/completions", lambda route: (route.fetch(), page.keyboard.press("Escape")))
    say(page, QUESTION)
    expect(page.get_by_role("log")).to_contain_text("the session keeps the whole reply")
    assert (turns(api), page.locator(".dropped").count()) == ([1], 0)


def test_a_stream_that_breaks_is_explained(page):
    page.evaluate("""() => {
      const real = fetch, start = (stream) => stream.error(new TypeError("network error"));
      const broken = new Response(new ReadableStream({ start }));
      window.fetch = async (path, init) => path.endsWith("completions") ? broken : real(path, init);
    }""")
    say(page, QUESTION)
    expect(page.get_by_role("alert")).to_have_text("The connection ended before the reply did.")
    expect(page.get_by_label("Message")).to_have_value(QUESTION)


def test_a_wrong_key_is_not_called_missing(page):
    page.get_by_label("API key").fill("other")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server refused this API key.")


def test_a_fork_that_cannot_be_resumed_is_listed(page):
    say(page, QUESTION)
    page.route("**/text", lambda route: route.fulfill(status=404))
    page.get_by_role("button", name="Fork").click()
    expect(page.get_by_role("alert")).to_contain_text("404")
    expect(page.get_by_role("button", name="Resume")).to_have_count(2)


def test_a_refused_message_is_explained_and_given_back(page):
    page.locator("#model").select_option("microgpt")
    say(page, "Ann")
    expect(page.get_by_role("alert")).to_contain_text("outside this model's alphabet")
    expect(page.get_by_label("Message")).to_have_value("Ann")


def test_a_raw_completion_uses_the_settings(page, api):
    page.locator("#model").select_option("microgpt")
    page.get_by_label("Seed").fill("7")
    page.get_by_role("link", name="Complete").click()
    page.locator("#prompt").fill("an")
    page.keyboard.press("Control+Enter")
    body = {"model": "microgpt", "prompt": "an", "seed": 7}
    rest = checked(api.post("/v1/completions", json=body))["choices"][0]["text"]
    assert rest
    expect(page.locator("#prompt")).to_have_value(f"an{rest}")


def test_the_trace_is_drawn_and_explored_by_keyboard(page, api):
    page.get_by_role("link", name="Memory").focus()
    page.keyboard.press("Enter")
    expect(page.locator("#trace-text")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Control+Enter")
    trace = checked(
        api.post("/v1/trace", json={"prompt": page.locator("#trace-text").input_value()})
    )
    expect(page.locator("#tokens span")).to_have_count(len(trace["tokens"]))
    expect(page.locator("#timeline polyline")).to_have_count(4)

    def drawn_half_lives():
        return [float(cell.get_attribute("title")) for cell in page.locator("#half-lives td").all()]

    expected = [
        value for layer in (*trace["layer_half_lives"], trace["half_lives"]) for value in layer
    ]
    assert drawn_half_lives() == pytest.approx(expected, abs=0.006)
    for key in "Tab", "Tab", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    token = trace["tokens"][1]
    expect(page.get_by_role("status")).to_contain_text(f"{-token['logprob']:.2f} nats")
    assert drawn_half_lives()[:4] == pytest.approx(token["half_lives"][0], abs=0.006)
    cells = page.locator("#experts td").all_text_contents()[:8]
    assert [expert for expert, text in enumerate(cells) if text] == sorted(token["experts"][0])


def test_every_token_of_a_long_trace_can_be_seen(page):
    page.get_by_role("link", name="Memory").click()
    page.locator("#trace-text").fill("😊" + "a\n" * 60)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#token-0")).to_be_empty()
    expect(page.locator("#token-0")).to_be_visible()
    page.locator("#timeline").click()
    expect(page.locator("#tokens [aria-selected=true]")).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_contain_text("nats each")


def test_text_stays_text(page):
    say(page, MARKUP)
    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".earlier")).to_contain_text(MARKUP)
    page.get_by_role("link", name="Memory").click()
    page.get_by_role("button", name="Trace the chat").click()
    expect(page.locator("#tokens")).to_contain_text(MARKUP)
    assert page.locator("main img, main b").count() == 0


def test_it_fits_a_phone_in_light_and_dark(page):
    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "x" * 200)
    page.get_by_role("link", name="Memory").click()
    page.get_by_role("button", name="Trace", exact=True).click()
    expect(page.locator("#half-lives")).to_be_visible()
    for view in "Memory", "Complete", "Chat":
        page.get_by_role("link", name=view).click()
        expect(page.get_by_role("region", name=view)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for scheme, colour in ("light", "rgb(251, 251, 250)"), ("dark", "rgb(22, 24, 29)"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
