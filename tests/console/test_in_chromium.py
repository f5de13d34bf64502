"""The console as an operator uses it, in a real browser."""

import os
import re

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from playwright.async_api import expect

from tests.console.browser import CHROMIUM, chromium
from tests.console.shop import ALICE, MARKED, MARKUP, OLGA, fail, fill, hold, pages_of
from tests.support.identity import IdentityProvider

pytestmark = pytest.mark.interop

_PATIENCE_MS = 60_000
expect.set_options(timeout=_PATIENCE_MS)


@pytest.fixture
async def page():
    """Fails the test on a script's error, an alert, or anything that the policy had to block."""
    if not CHROMIUM:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("Chromium is missing: `apt-get install chromium`")
    problems = []
    async with chromium() as browser:
        page = await browser.new_page()
        page.set_default_timeout(_PATIENCE_MS)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss())[1])
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        yield page
    assert not problems


async def log_in(page, url, credential=OLGA):
    await page.goto(url)
    await page.get_by_label("Key or token").fill(credential)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def press(within, name):
    button = within.get_by_role("button", name=name, exact=True)
    await button.wait_for()
    # A button shows before the page's script has run.
    await button.page.wait_for_load_state()
    await button.click()


async def confirm(page, name):
    await press(page.get_by_role("main"), name)
    await press(page.get_by_role("dialog"), name)


def state_of(page):
    return page.locator("h1 .badge")


async def test_a_conversation_with_typed_input_and_a_question(page, server):
    await log_in(page, f"{server.console_url}playground")
    await page.get_by_label("Skill").select_option("order")
    await page.get_by_label("Item").fill("lamp")
    await page.get_by_label("Count").fill("0")
    await press(page, "Send")
    await expect(page.get_by_role("alert")).to_contain_text("less than the minimum")
    await expect(page.get_by_label("Count")).to_be_focused()

    await page.get_by_label("Count").fill("2")
    await page.get_by_label("Speed").select_option("express")
    await page.get_by_label("City").fill("Lisbon")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("log")).to_contain_text("Send 2 lamp?")
    # The address now names the conversation.
    await page.reload()
    await page.get_by_label("Confirmed").select_option(label="Yes")
    await press(page, "Answer")

    order = '{"item":"lamp","count":2,"speed":"express","address":{"city":"Lisbon"}} True'
    await expect(page.locator(".artifact")).to_contain_text(order)
    await expect(page.get_by_label("Item")).to_have_value("")
    await page.get_by_role("link", name="Timeline").click()
    await expect(state_of(page)).to_have_text("Completed")


async def test_text_files_and_data_are_sent_and_a_reply_streams(page, server, shop):
    await log_in(page, f"{server.console_url}playground?agent=help-desk")
    await page.get_by_role("button", name="Where is my parcel?").click()
    file = {"name": "note.bin", "mimeType": "application/x-note", "buffer": bytes(range(256))}
    await page.get_by_label("Add files").set_input_files(file)
    await page.get_by_text("Add data").click()
    await page.get_by_role("textbox", name="Data").fill('{"parcel": 7}')
    await press(page, "Send")
    echo = page.locator(".artifact")
    await expect(echo).to_contain_text(re.compile(r'Where is my parcel\?.*"parcel": 7', re.DOTALL))
    async with page.expect_download() as downloading:
        await echo.get_by_role("link").click()
    download = await downloading.value
    assert download.suggested_filename == "note.bin"
    assert (await download.path()).read_bytes() == file["buffer"]

    async with page.expect_navigation():
        await page.get_by_label("Skill").select_option("dictate")
    await page.get_by_label("Message").fill("Ann")
    await page.keyboard.press("Enter")
    letter = page.locator(".artifact .text").nth(1)
    await expect(letter).to_have_text("Dear")
    await page.get_by_label("Message").fill("not sent yet")
    shop.gate.set()
    await expect(letter).to_have_text("Dear Ann")
    await expect(page.locator(".badge").last).to_have_text("Completed")
    await expect(page.get_by_label("Message")).to_have_value("not sent yet")

    async with page.expect_navigation():
        await page.get_by_label("Skill").select_option("whoami")
    for turns in (1, 2):
        await page.get_by_label("Message").fill("Who am I?")
        await press(page, "Send")
        await expect(page.locator(".from-agent", has_text="key:olga")).to_have_count(turns)


async def test_a_timeline_moves_and_its_task_is_aborted(page, server, shop, orders):
    task = await orders.send("lamps", skill="pack", wait=False)
    await log_in(page, f"{server.console_url}tasks/{task.id}")
    rows = page.locator(".waterfall summary .name")
    await expect(rows).to_contain_text(["States", re.compile(r"wait for goods\s*open")])
    await rows.nth(1).click()

    shop.gate.set()
    await expect(rows).to_contain_text(["States", "wait for goods", "wrap", "sleep"])
    await expect(page.get_by_text("Waiting for a sleep")).to_be_visible()
    # What the operator had opened is still open, and has moved on too.
    await expect(page.locator("details[open]")).to_contain_text("Result")
    bar = await page.locator("details[open] rect").first.bounding_box()
    assert bar["width"] > 1

    await press(page, "Abort")
    await press(page, "Go back")
    assert (await orders.get(task)).state == "WORKING"
    await confirm(page, "Abort")
    await expect(state_of(page)).to_have_text("Canceled")
    assert (await orders.get(task)).state == "CANCELED"


async def test_a_failed_task_and_a_held_one_are_resumed(page, server, shop, orders):
    failed = await fail(orders, "rent")
    await hold(shop, server, orders, await orders.send("gas", skill="quote"))
    shop.bank_is_up = True
    await log_in(page, f"{server.console_url}dead-letters")
    await page.get_by_role("link", name=failed.id).click()
    await expect(page.locator("details.notice")).to_contain_text("the bank refused rent")
    await confirm(page, "Resume")
    await expect(state_of(page)).to_have_text("Completed")
    await expect(page.locator(".artifact")).to_contain_text("paid")
    assert (shop.calls["reserve"], shop.calls["bank"]) == (1, 2)
    assert failed.id not in page.url

    await page.get_by_role("link", name="Dead letters").click()
    await confirm(page, "Resume all")
    await expect(page.get_by_text("Resumed: 1 task")).to_be_visible()
    await page.mouse.move(0, 0)
    await page.goto(f"{server.console_url}tasks?state=completed")
    await expect(page.locator("tbody tr")).to_have_count(2)


async def test_a_task_that_ran_a_step_after_its_error_is_resumed_past_a_warning(
    page, server, shop, orders
):
    failed = await fail(orders, "Ann", "settle")
    shop.bank_is_up = True
    await log_in(page, f"{server.console_url}tasks/{failed.id}")
    await confirm(page, "Resume")
    await page.get_by_role("link", name="its timeline").click()
    await expect(state_of(page)).to_have_text("Failed")

    await confirm(page, "Resume")
    warning = "ran step 'tell Ann' after its error, which may have reversed earlier work"
    await expect(page.get_by_role("alert")).to_contain_text(warning)
    await press(page, "Resume anyway")
    await expect(page.get_by_role("dialog")).to_contain_text(warning)
    assert shop.calls["bank"] == 1
    await press(page.get_by_role("dialog"), "Resume anyway")
    await expect(state_of(page)).to_have_text("Completed")
    assert (shop.calls["bank"], shop.calls["tell"]) == (2, 1)


async def test_markup_stays_inert_and_every_page_fits_a_phone(page, server, shop):
    scene = await fill(shop, server, MARKUP, MARKED)
    await page.set_viewport_size({"width": 360, "height": 700})
    await log_in(page, server.console_url)
    for path, shows_it in pages_of(scene).items():
        await page.goto(server.console_url + path)
        assert await page.locator("#injected").count() == 0
        assert ("injected" in await page.content()) == shows_it, path
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, path

    # The script puts these in, and not the browser's own parser.
    await page.goto(f"{server.console_url}playground?skill=quote")
    await page.get_by_label("Message").fill(MARKUP)
    await press(page, "Send")
    await expect(page.locator(".from-agent")).to_have_text(f"Will that do for {MARKUP}?")
    assert await page.locator("#injected").count() == 0


async def test_a_caller_without_the_scope_sees_nothing(page, server, orders):
    task = await orders.send("private words", skill="quote")
    link = f"{server.console_url}tasks/{task.id}"
    await log_in(page, link, ALICE)
    await expect(page.get_by_role("alert")).to_contain_text("needs the scope a2ad:admin")
    await page.goto(link)
    assert "private words" not in await page.content()

    await log_in(page, link)
    await expect(page.get_by_role("main")).to_contain_text("private words")
    assert await page.evaluate("document.cookie") == ""
    # An open page notices that it is no longer let in.
    await page.context.clear_cookies()
    await expect(page.get_by_label("Key or token")).to_be_visible()


async def test_another_sites_form_does_nothing(page, server, stack):
    async def trap(request):
        form = f'<form method=post action="{server.console_url}agents/orders/pause"><button>Win'
        return web.Response(text=form, content_type="text/html")

    # On another port of the same host, so the browser does send the cookie.
    other = await stack.enter_async_context(RawTestServer(trap))
    await log_in(page, server.console_url)
    await page.goto(str(other.make_url("/")))
    await press(page, "Win")
    await expect(page.get_by_role("alert")).to_contain_text("Only the console's own pages")
    assert not await server.store.paused()


async def test_the_keyboard_finds_and_opens_tasks(page, server, orders):
    first, second = [await orders.send(text, skill="quote") for text in ("rent", "gas")]
    await log_in(page, f"{server.console_url}tasks")
    for key in ("j", "j", "Enter"):
        await page.keyboard.press(key)
    await page.wait_for_url(f"**/{first.id}")
    await page.keyboard.press("/")
    await page.keyboard.insert_text(second.id)
    await page.keyboard.press("Enter")
    await page.wait_for_url(f"**/{second.id}")


async def test_the_printed_link_opens_it(page, serve, shop):
    server = await serve(shop.desk)
    await page.goto(server.console_url)
    await expect(page.get_by_role("link", name="Help desk")).to_be_visible()
    assert page.url == f"{server.url}/console/"


async def test_behind_a_proxy_with_a_long_token(page, serve, shop, stack):
    """The proxy adds a folder to the path, and names the server as the Host."""

    async def forward(request):
        url = server.url + request.raw_path.removeprefix("/team")
        headers = {name: value for name, value in request.headers.items() if name != "Host"}
        options = {"headers": headers, "data": await request.read(), "allow_redirects": False}
        async with aiohttp.request(request.method, url, **options) as reply:
            kept = [each for each in reply.headers.items() if each[0] != "Transfer-Encoding"]
            return web.Response(status=reply.status, headers=kept, body=await reply.read())

    proxy = RawTestServer(forward)
    await proxy.start_server(max_field_size=32768)
    stack.push_async_callback(proxy.close)
    issuer = await stack.enter_async_context(IdentityProvider())
    public = {"public_url": str(proxy.make_url("/team")), "prefix": "/a2a"}
    server = await serve(shop.desk, **public, **issuer.settings)

    token = issuer.token("olga", scope="a2ad:admin", groups="g" * 9000)
    await log_in(page, server.console_url.rstrip("/"), token)
    await page.get_by_role("link", name="Try it").click()
    await page.get_by_label("Message").fill("hello")
    await press(page, "Send")
    await page.get_by_role("link", name="Timeline").click()
    await expect(state_of(page)).to_have_text("Completed")
    assert {each["path"] for each in await page.context.cookies()} == {"/team/a2a/console"}
    await press(page, "Log out")
    await expect(page.get_by_label("Key or token")).to_be_visible()
    assert not await page.context.cookies()
