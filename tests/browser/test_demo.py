"""The dashboard in front of the demo's live traffic."""

import json
import re

import pytest
from playwright.async_api import expect

pytestmark = pytest.mark.slow

BRIGHTNESS = """property => {
    const [red, green, blue] = getComputedStyle(document.body)[property].match(/\\d+/g);
    return (+red + +green + +blue) / 765;
}"""


async def ask(page, text):
    """Return the body that the prompt box sent."""
    await page.get_by_label("Prompt", exact=True).fill(text)
    async with page.expect_request("**/v1/route") as sent:
        await page.get_by_role("button", name="Find its worker").click()
    return (await sent.value).post_data_json


async def test_the_demo_is_shown_working_and_updates_live(demo, visit):
    page = await visit(demo.url)
    await expect(page.get_by_role("status")).to_have_text("Cache routing is working")
    await expect(page.locator("#workers summary")).to_contain_text(
        [f"worker-{n}" for n in (1, 2, 3, 4)]
    )
    await expect(page.locator("#prefixes li").first).to_contain_text(re.compile(r"worker-\d"))
    await expect(page.locator("#reasons")).to_contain_text("Cache hit")
    for series in ("actual", "predicted"):
        line = page.locator(f"#chart .{series} .line").last
        await expect(line).not_to_have_attribute("d", await line.get_attribute("d"))
    newest = page.locator("#decisions summary").first
    await expect(newest).not_to_have_text(await newest.text_content())


async def test_pausing_stops_the_polling_until_it_is_resumed(demo, visit, updates):
    page, other = await visit(demo.url), await visit(demo.url)
    await expect(page.locator("#decisions summary").first).to_be_visible()
    await page.get_by_role("button", name="Pause").click()
    before = await page.locator("#decisions").text_content()
    await updates(other)
    assert await page.locator("#decisions").text_content() == before
    await page.get_by_role("button", name="Resume").click()
    await expect(page.locator("#decisions")).not_to_have_text(before)


async def test_rows_opened_by_keyboard_stay_open_and_focused(demo, visit, updates):
    page = await visit(demo.url)
    await expect(page.locator("#decisions summary").first).to_be_visible()
    # The demo has three system prompts, so its fourth worker can stay idle for a long time.
    await page.locator("#workers [data-key=worker-1] summary").press("Enter")
    await page.locator("#requests summary").last.focus()
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    decision = page.locator("#decisions details[open]")
    await expect(decision.locator(".candidates li")).to_have_count(4)
    await expect(decision.locator(".candidates li").first).to_contain_text(
        re.compile(r"Chosen.*Prefill [\d.]+ m?s")
    )
    worker = page.locator("#workers details[open]")
    decision_before, worker_before = await decision.text_content(), await worker.text_content()
    await updates(page)
    await expect(worker).not_to_have_text(worker_before)
    await expect(worker).to_contain_text("worker-1")
    assert await decision.text_content() == decision_before
    await expect(decision.locator("summary")).to_be_focused()


async def test_the_chart_is_read_with_the_keyboard(demo, visit):
    page = await visit(demo.url)
    await expect(page.get_by_role("status")).to_have_text("Cache routing is working")
    await page.locator("#chart").press("ArrowLeft")
    await expect(page.locator("#legend")).to_contain_text(re.compile(r"Actual \d+%Predicted \d+%"))


@pytest.mark.parametrize("region", ["#decisions", "#workers", "#prefixes", "#requests"])
async def test_selected_text_survives_updates(demo, visit, updates, region):
    page = await visit(demo.url)
    await expect(page.locator(region)).to_contain_text("worker-")
    selected = await page.locator(region).evaluate(
        "region => (getSelection().selectAllChildren(region), getSelection().toString())"
    )
    await updates(page)
    assert await page.evaluate("getSelection().toString()") == selected
    before = await page.locator(region).text_content()
    await page.evaluate("getSelection().removeAllRanges()")
    await expect(page.locator(region)).not_to_have_text(before)


async def test_the_prompt_box_finds_the_worker_that_holds_a_prompt(demo, visit):
    page, text = await visit(demo.url), " ".join(f"word{n}" for n in range(2000))
    await expect(page.get_by_label("Model", exact=True)).to_have_value("demo")
    worker = (await demo.chat(text)).worker
    sent = await ask(page, text)
    assert sent["messages"] == [{"role": "user", "content": text}]
    answer = page.locator("#answer")
    await expect(answer.get_by_role("listitem")).to_have_count(4)
    holder = answer.get_by_role("listitem").filter(has_text=worker)
    await expect(holder).to_contain_text(re.compile(r"\d,\d{3} tokens cached"))
    await expect(answer.get_by_role("heading")).to_contain_text("It would go to worker-")


async def test_the_prompt_box_takes_raw_prompts_and_pasted_json(demo, visit):
    page = await visit(demo.url)
    await page.get_by_label("Raw prompt").check()
    assert await ask(page, "a b c") == {"model": "demo", "prompt": "a b c", "explain": True}
    await expect(page.locator("#answer")).to_contain_text("Short prompt")

    messages = [{"role": "user", "content": "Hello"}]
    for pasted, expected in [
        ([1, 2, 3], {"token_ids": [1, 2, 3]}),
        (messages, {"messages": messages}),
        ({"messages": messages, "stream": True},) * 2,
        ({"block_hashes": [2**64 - 1], "block_size": 16},) * 2,
    ]:
        assert await ask(page, json.dumps(pasted)) == {"model": "demo", "explain": True} | expected
        await expect(page.locator("#answer")).to_contain_text("It would go to")
    assert (await ask(page, "words again"))["prompt"] == "words again"


async def test_the_prompt_box_says_what_is_wrong_with_a_question(demo, visit):
    page = await visit(demo.url, failed_requests=True)
    await ask(page, '{"model": "<i>absent</i>", "prompt": "Hello"}')
    await expect(page.locator("#answer .error")).to_contain_text("<i>absent</i>")
    await page.get_by_label("Prompt", exact=True).fill('{"prompt": ')
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#answer")).to_contain_text("That JSON cannot be used")


async def test_the_page_follows_the_colour_scheme(demo, visit):
    page = await visit(demo.url, color_scheme="dark")
    assert await page.evaluate(BRIGHTNESS, "backgroundColor") < 0.2
    assert await page.evaluate(BRIGHTNESS, "color") > 0.8
    await page.emulate_media(color_scheme="light")
    assert await page.evaluate(BRIGHTNESS, "backgroundColor") > 0.8
    assert await page.evaluate(BRIGHTNESS, "color") < 0.2


async def test_a_phone_never_scrolls_sideways(demo, visit):
    page = await visit(demo.url, width=320)
    await page.locator("#workers .identity").first.click()
    await page.locator("#requests summary").first.click()
    await page.locator("#decisions summary").first.click()
    await ask(page, "Hello")
    await expect(page.locator("#answer")).to_contain_text("It would go to")
    assert await page.evaluate("document.documentElement.scrollWidth") <= 320
