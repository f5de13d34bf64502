"""What the console's pages hold and its buttons do, as far as that shows without a browser."""

import html
import json
import re
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest
from pydantic import BaseModel, field_validator

from a2ad import Agent, Extension, File, Run, connect, step
from a2ad.service.admin import dead_letters
from a2ad.service.bindings.gateway.console.waterfall import Scale
from tests.console.shop import ALICE, MARKED, MARKUP, OLGA, fail, fill, pages_of
from tests.support.durable import both_stores, store  # noqa: F401
from tests.support.push_fixtures import inline, settled
from tests.support.receiver import Receiver
from tests.support.waiting import eventually


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def check_inert(text):
    for tag, attributes in Elements(text).found:
        assert not any(name == "style" or name.startswith("on") for name in attributes)
        assert attributes.get("id") != "injected"
        assert tag not in ("style", "iframe")
        assert tag != "script" or "static/console.js" in attributes["src"]
        for name in attributes.keys() & {"href", "src", "action"}:
            assert attributes[name].startswith((".", "#")), attributes


def task_ids(page):
    return re.findall(r'<tr id="task-(.*?)"', page.html)


async def send(visitor, query, **form):
    """The status, and the last frame or the error."""
    reply = await visitor.post(f"playground?{query}", json=form)
    return reply.status, json.loads(reply.html.splitlines()[-1])


def answering(frame):
    hidden = [each for tag, each in Elements(frame["html"]).found if each.get("type") == "hidden"]
    return {each["name"]: each["value"] for each in hidden}


@both_stores
async def test_markup_is_text_on_every_page(olga, shop, server):
    scene = await fill(shop, server, MARKUP, MARKED)
    for path, shows_it in pages_of(scene).items():
        page = await olga.get(path)
        assert page.status == (404 if "id=" in path else 200), path
        assert page.headers["Content-Security-Policy"].startswith("default-src 'none'; ")
        assert "unsafe" not in page.headers["Content-Security-Policy"]
        assert page.headers["Cache-Control"] == "no-store"
        check_inert(page.html)
        assert ("injected" in page.html) == shows_it, path
    _, frame = await send(olga, "agent=orders&skill=order", fields={"/item/": MARKUP})
    check_inert(frame["html"])
    assert MARKUP in html.unescape(frame["html"])


async def test_files_are_downloads_and_long_text_is_cut(olga, server):
    name, long = 'a"\r\nX: é.html', "word " * 300_000
    async with connect(f"{server.url}/help-desk", api_key=ALICE) as desk:
        task = await desk.send(long, File(b"<script>", name, "text/html"))
    assert "word" not in (await olga.get(f"tasks/{task.id}")).html
    page = await olga.get(f"tasks/{task.id}/content")
    assert len(page.html) < 60_000
    links = [each["href"] for _, each in Elements(page.html).found if "download" in each]
    replies = [await olga.get(link.removeprefix("../../")) for link in links]
    assert [reply.html for reply in replies] == [long, "<script>"] * 2
    for reply in replies:
        assert reply.content_type == "application/octet-stream"
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
        assert reply.content_disposition.type == "attachment"
    disposition = replies[1].headers["Content-Disposition"]
    assert disposition.endswith("''a%22%0D%0AX%3A%20%C3%A9.html")


@both_stores
async def test_the_list_is_filtered_and_paged(olga, orders, monkeypatch):
    monkeypatch.setattr("a2ad.service.bindings.gateway.console.views._PAGE_SIZE", 2)
    assert "No tasks yet" in (await olga.get("tasks")).html
    asking = [(await orders.send(str(n), skill="quote")).id for n in range(3)]
    failed = await fail(orders, "rent")

    first = await olga.get("tasks?state=input_required&agent=orders&caller=key:alice")
    older = html.unescape(re.search(r'rel="next" href="(.*?)"', first.html)[1])
    assert task_ids(first) + task_ids(await olga.get(older)) == asking[::-1]
    assert task_ids(await olga.get("tasks?state=failed")) == [failed.id]
    for query in ("caller=key:olga", "agent=help-desk", "state=held", "caller=%00", "agent=%FF"):
        assert "No task matches" in (await olga.get(f"tasks?{query}")).html
    assert (await olga.get(f"tasks?id=+{failed.id.upper()}")).url.name == failed.id


@both_stores
async def test_what_does_not_exist_gets_one_line(olga, orders):
    own = f"tasks/{(await fail(orders, 'rent')).id}"
    for path, line in {
        "tasks/nothing": "has no task 'nothing'",
        "tasks/%00/content": "has no task",
        "tasks?state=lost": "no state 'lost'",
        "tasks?after=x": "no place in the list",
        "agents/nobody": "no agent 'nobody'",
        "playground?agent=nobody": "must be one of orders, help-desk",
        "playground?skill=dance": "no skill 'dance'",
        f"{own}/download?of=artifacts&index=3": "no such file",
        f"{own}/download": "no such file",
        "static/../app.py": "no such page",
    }.items():
        page = await olga.get(path)
        assert (page.status in (400, 404), line in html.unescape(page.html)) == (True, True), path
    for path in (
        "tasks/nothing/abort",
        f"{own}/redeliver",
        "agents/%00/pause",
        "agents/%00/unpause",
    ):
        assert (await olga.post(path)).status == 409
    for path in (f"{own}/explode", f"{own}/resume?alike=all"):
        assert (await olga.post(path)).status == 404
    assert (await olga.get(f"{own}?page=99")).url.query["page"] == "1"


async def test_groups_of_dead_letters_are_mended(olga, shop, server, orders, audited):
    scene = await fill(shop, server, "rent", ALICE)
    await fail(orders, "gas")
    assert (await olga.post(f"tasks/{scene.held}/dismiss")).status == 409
    shop.bank_is_up = True
    page = await olga.get("dead-letters")
    assert "2 tasks" in page.html
    targets = re.findall(
        r'action="\./(tasks/[^"]*(?:resume[^"]*|dismiss\?alike=webhooks))"', page.html
    )
    done = [re.search(r"(\w+: \d tasks?)\.", (await olga.post(t)).html)[1] for t in targets]
    assert done == ["Resumed: 1 task", "Resumed: 2 tasks", "Dismissed: 1 task"]
    assert len(await audited("Resume", 3)) == 3
    assert (await orders.wait(scene.held)).text == "yes"
    await eventually(lambda: shop.calls["bank"] == 4)
    assert shop.calls["reserve"] == 2
    assert "No dead letters" in (await olga.get("dead-letters")).html


async def test_only_the_refusal_that_can_be_overruled_offers_that(olga, orders, audited):
    task = f"tasks/{(await fail(orders, MARKUP, 'settle')).id}"
    page = await olga.post(f"{task}/resume")
    assert (page.status, "Resume anyway" in page.html, MARKUP in page.html) == (409, True, False)
    assert (await olga.post(f"{task}/resume-skipping-records")).status == 200
    page = await olga.post(f"{task}/resume")
    assert (page.status, "Resume anyway" in page.html) == (409, False)
    assert [line["outcome"] for line in await audited("ResumeSkippingRecords")] == ["OK"]


refunds = []


async def refund(result):
    refunds.append(result)
    if len(refunds) == 1:
        raise ConnectionError("the bank is down")


@step(undo=refund)
async def take():
    return 1


async def test_an_undo_that_failed_is_retried(serve, visit):
    agent = Agent("Till", "")

    @agent.skill(durable=True, description="Take money, and fail.")
    async def sell(run: Run) -> None:
        await run.step("take", take)
        raise ValueError("sold out")

    server = await serve(agent)
    visitor = await visit(server.console_url)
    await visitor.get(server.console_url)
    await send(visitor, "", text="one")
    [[task_id]] = (await eventually(lambda: dead_letters.owed_groups(server.store))).values()
    assert "Retry all" in (await visitor.get("dead-letters")).html
    page = (await visitor.get(f"tasks/{task_id}")).html
    assert all(each in page for each in ("Retry undos", "dead letter", "the bank is down"))
    await visitor.post(f"tasks/{task_id}/resume")

    async def is_undone():
        return "undone" in (await visitor.get(f"tasks/{task_id}")).html

    await eventually(is_undone)


async def test_an_agent_is_paused_and_unpaused(olga, server, orders):
    assert "Unpause" in (await olga.post("agents/orders/pause")).html
    task = await orders.send("rent", skill="quote", wait=False)
    assert "Waiting for its agent to be unpaused" in (await olga.get(f"tasks/{task.id}")).html
    assert "Unpause" not in (await olga.post("agents/orders/unpause")).html
    assert (await orders.wait(task)).question


async def test_a_long_timeline_has_pages(olga, server, orders, monkeypatch):
    monkeypatch.setattr("a2ad.service.admin.timeline.PAGE_SIZE", 1)
    own = f"tasks/{(await fail(orders, 'rent')).id}"
    pages = [(await olga.get(f"{own}?page={number}")).html for number in (1, 2)]
    assert [re.findall('class="clip">(.*?)<', page) for page in pages] == [
        ["reserve rent"],
        ["pay"],
    ]
    assert "Page 2 of 2" in pages[1]


def test_a_long_wait_is_folded_and_work_is_not():
    plain = Scale([0, 100, 1000], [])
    assert (plain.place(100), plain.place(550), plain.folds) == (10, 55, [])
    day = 86_400_000
    folded = Scale([0, 500, 500 + day, 1000 + day], [(0, 500)])
    assert [round(folded.place(at)) for at in (500, 500 + day, 2 * day)] == [33, 67, 100]
    assert folded.folds == ["50.00%"]
    assert [since for _, since in folded.ticks(0)] == [0, 500, 500 + day]
    assert not Scale([0, 500, day], [(500, day)]).folds
    assert not Scale([0, day], []).folds
    assert Scale([7], []).place(7) == 0


# The playground


async def test_the_playground_calls_as_the_operator(serve, visit, keys):
    agent = Agent("Till", "", extensions=[Extension("urn:test:must", required=True)])
    agent.skill(id="who", description="Who.", task=False)(lambda run: f"I see {run.caller.id}")
    agent.skill(id="refund", description="Refund.", scopes=["refunds"])(lambda run: "done")
    visitor = await visit((await serve(agent, api_keys=keys, max_parts=2)).console_url)
    await visitor.log_in(OLGA)
    assert "I see key:olga" in (await send(visitor, "skill=who", text="hi"))[1]["html"]
    status, error = await send(visitor, "skill=refund", text="hi")
    assert (status, "needs the scope refunds" in error["message"]) == (403, True)
    files = [{"name": "a.txt", "type": "text/plain", "base64": "YQ=="}] * 3
    for form, problem in [
        ({"files": files}, "parts"),
        ({}, "Write a message"),
        ({"data": "{"}, "not JSON"),
        ({"data": "NaN"}, "data"),
        ({"text": 1}, "not the playground's form"),
    ]:
        status, error = await send(visitor, "skill=who", **form)
        assert (status, problem in error["message"]) == (400, True), error


async def test_the_playground_cannot_answer_for_another_caller(olga, orders):
    task = await orders.send("private words", skill="quote")
    assert (await send(olga, "", task=task.id, text="yes"))[0] == 404
    assert "private words" not in (await olga.get(f"playground?context={task.context_id}")).html


@pytest.mark.parametrize(
    ("typed", "field"),
    [
        ({"/item/": " "}, "/item/"),
        ({"/item/": "lamp", "/count/": "0"}, "/count/"),
        ({"/item/": "lamp", "/count/": "two"}, "/count/"),
        ({"/item/": "lamp", "/address/floor/": "2"}, "/address/city/"),
    ],
)
async def test_a_form_that_does_not_fit_names_the_field(olga, server, typed, field):
    status, error = await send(olga, "skill=order", fields=typed)
    assert (status, error["field"]) == (400, field)
    assert not await server.store.upkeep.tally()


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def _is_even(cls, number):
        if number % 2:
            raise ValueError("that is odd")
        return number


async def test_an_answer_that_the_agent_refuses_is_offered_again(serve, visit):
    agent = Agent("Picky", "")

    @agent.skill(durable=True, description="Ask for an even number.")
    async def pick(run: Run) -> str:
        return f"Got {(await run.ask('Which?', schema=Even)).number}"

    server = await serve(agent)
    visitor = await visit(server.console_url)
    await visitor.get(server.console_url)
    _, asked = await send(visitor, "", text="go")
    _, again = await send(visitor, "", fields={"/number/": "3"}, **answering(asked))
    assert "that is odd" in again["html"]
    assert 'value="3"' in again["html"]
    _, ended = await send(visitor, "", fields={"/number/": "4"}, **answering(again))
    assert "Got 4" in ended["html"]


async def test_a_secret_answer_never_shows(olga):
    _, asked = await send(olga, "agent=help-desk&skill=unlock", text="open")
    assert 'type="password"' in asked["html"]
    _, ended = await send(olga, "agent=help-desk", text="hunter2", **answering(asked))
    pages = [await olga.get(path) for path in (ended["url"], f"tasks/{answering(asked)['task']}")]
    for shown in (ended["html"], *(page.html for page in pages)):
        assert ("7 characters" in shown, "hunter2" in shown) == (True, False)


async def test_a_wait_without_end_is_shown(serve, visit):
    agent = Agent("Sleeper", "")

    @agent.skill(durable=True, description="Sleep for good.")
    async def sleep(run: Run) -> None:
        await run.sleep(datetime.max.replace(tzinfo=UTC))

    server = await serve(agent)
    visitor = await visit(server.console_url)
    await visitor.get(server.console_url)
    async with connect(server.url) as client:
        task = await client.send("now", wait=False)
    await eventually(lambda: server.store.operations(task.id))
    assert "until 9999-12-31 23:59:59 UTC" in (await visitor.get(f"tasks/{task.id}")).html


async def test_a_dismissed_task_whose_request_may_be_erased_is_not_run_again(olga, orders):
    own = f"tasks/{(await fail(orders, 'rent')).id}"
    assert "Run again" in (await olga.get(own)).html
    assert "Run again" not in (await olga.post(f"{own}/dismiss")).html
    assert (await olga.post(f"{own}/rerun")).status == 409


async def test_operators_are_not_shown_a_webhooks_secrets(serve, shop, keys, visit, dial, command):
    server = await serve(shop.orders, api_keys=keys, push_allow="127.0.0.1")
    basic = {"scheme": "Basic", "credentials": "hunter2"}
    async with Receiver(lambda call: 410) as hook:
        config = inline(f"{hook.url}/hunter2?a=hunter2", token="hunter2", authentication=basic)
        alice = await dial(server, headers={"x-api-key": ALICE})
        task = await alice.send(skill="quote", configuration=config)
        await settled(server, task)
    await (olga := await visit(server.console_url)).log_in(OLGA)
    shown = [(await olga.get(path)).html for path in (f"tasks/{task.id}", "dead-letters")]
    for line in (["inspect", task.id], ["dead-letters"]):
        shown += [await command(*line), await command(*line, "--json")]
    assert [(hook.address in each, "hunter2" in each) for each in shown] == [(True, False)] * 6
    assert "hunter2" not in (await olga.get(f"tasks/{task.id}/download?of=history")).html
