"""Posting alerts to a webhook that is slow, busy, broken or gone."""

import email.utils
import json
import re
import socket
import time

import pytest

from gpumond.model.faults import Faults
from gpumond.model.samples import Incident
from gpumond.sinks.webhook.endpoint import Endpoint
from gpumond.sinks.webhook.sink import CAPACITY, WebhookSink, slack_json
from tests.standins.webhook import RUBBISH, SECRET, SILENCE
from tests.support.samples import sample
from tests.support.waiting import wait_until

HOST = f"[{socket.gethostname()}] ".replace(".", ".\u200b")
RETRIES = 3


def alerts(*messages):
    incidents = (Incident("alert_firing", 0, 1e9, message, alert="ecc") for message in messages)
    return sample(incidents=tuple(incidents))


@pytest.fixture
def said():
    return []


@pytest.fixture
def sink(webhook, said):
    sink = WebhookSink(Endpoint(webhook.url, 60), Faults(said.append), [0] * RETRIES, pause_s=0)
    yield sink
    sink.close(0.1)


def test_an_alert_is_posted_as_slack_text_and_other_incidents_are_not(webhook, sink, said):
    sink.write(sample(incidents=(Incident("gpu_down", 0, 1e9, "down"),)))
    sink.write(alerts("too hot"))
    sink.close(60)
    (post,) = webhook.posts
    assert post.json == {"text": f"{HOST}too hot", "mrkdwn": False}
    assert (post.path, post.headers["Content-Type"]) == (f"/services/{SECRET}", "application/json")
    assert not said


@pytest.mark.parametrize(
    "name",
    [
        *(
            "<!channel>",
            "<@U123>",
            "<#C123>",
            "@here",
            "@everyone",
            "#general",
            ":fire:",
            "&lt;!x>",
        ),
        *("<http://a.example|b>", "http://a.example", "a.example", "[a](//b)", "a@b.example"),
    ],
)
def test_a_process_name_can_neither_mention_nor_link(name):
    text = json.loads(slack_json([f"held by {name} (u1)"]))["text"]
    assert not re.search(r"[<>]|[@#:.]\w|://|\]\(", text)
    shown = text.replace("\u200b", "").replace("&lt;", "<").replace("&gt;", ">")
    assert shown.replace("&amp;", "&") == f"held by {name} (u1)"


def test_a_process_name_cannot_begin_a_line_of_its_own():
    assert "\n" not in json.loads(slack_json(["a\nResolved\udcff"]))["text"]


@pytest.mark.parametrize("answer", [500, 503, 429, 408, RUBBISH])
def test_a_passing_failure_is_retried_and_said_once(webhook, sink, said, answer):
    webhook.answers = [answer] * RETRIES
    sink.write(alerts("too hot"))
    wait_until(lambda: len(said) == 2)
    assert webhook.lines == [f"{HOST}too hot"] * (RETRIES + 1)
    assert said[0].startswith("Cannot post to the webhook: ")
    assert said[1] == "The webhook works again."
    assert SECRET not in said[0]


@pytest.mark.parametrize(
    "answers", [[500] * (RETRIES + 1), [404], [400], [(302, {"Location": "/elsewhere"})]]
)
def test_it_gives_up_in_the_end_and_owns_up_with_the_next_alert(webhook, sink, answers):
    webhook.answers = list(answers)
    sink.write(alerts("first"))
    wait_until(lambda: len(webhook.posts) == len(answers))
    sink.write(alerts("second"))
    wait_until(lambda: webhook.lines[-1].endswith("second"))
    assert webhook.lines[len(answers) :] == [
        f"{HOST}Earlier alerts that were not delivered: 1.",
        f"{HOST}second",
    ]


@pytest.mark.parametrize("failures_before", [0, RETRIES])
def test_retry_after_is_honoured_even_by_the_next_alert(webhook, sink, failures_before):
    webhook.answers = [500] * failures_before + [(429, {"Retry-After": "1"})]
    sink.write(alerts("first"))
    wait_until(lambda: len(webhook.posts) > failures_before)
    sink.write(alerts("second"))
    wait_until(lambda: len(webhook.posts) > failures_before + 1)
    refused, following = webhook.posts[failures_before : failures_before + 2]
    assert following.received_s - refused.received_s >= 0.99


def test_retry_after_may_be_a_date_or_nonsense(webhook):
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    headers = [date, "soon", "-5", "Mon, 01 Jan 99999999999 00:00:00 GMT"]
    webhook.answers = [(503, {"Retry-After": header}) for header in headers]
    waits_s = [Endpoint(webhook.url).post(b"{}").retry_after_s for _ in headers]
    assert waits_s == [pytest.approx(900, abs=100), 0, 0, 0]


def test_closing_does_not_wait_out_retry_after(webhook, sink, said):
    webhook.answers = [(429, {"Retry-After": "9" * 400})]
    sink.write(alerts("too hot"))
    wait_until(lambda: said)
    sink.close(1e4)
    assert len(webhook.posts) == 1
    assert said[-1].startswith("Alerts that did not reach the webhook: 1.")


def test_a_backlog_is_bounded_batched_and_in_order(webhook, sink):
    webhook.answers = [SILENCE]
    sink.write(alerts("first"))
    wait_until(lambda: webhook.posts)
    sink.write(alerts(*map(str, range(1000))))
    webhook.released.set()
    wait_until(lambda: webhook.lines[-1].endswith(" 999"))
    notice, *rest = [line.removeprefix(HOST) for line in webhook.lines[2:]]
    assert notice == f"Earlier alerts that were not delivered: {1000 - CAPACITY}."
    assert rest == [str(number) for number in range(1000 - CAPACITY, 1000)]
    assert len(webhook.posts) == 2 + CAPACITY / 10


def test_a_webhook_that_never_answers_times_out(webhook):
    webhook.answers = [SILENCE]
    assert Endpoint(webhook.url, timeout_s=0.1).post(b"{}").cause == "it does not answer"


@pytest.mark.usefixtures("webhook")
def test_a_closed_port_is_named_as_such():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        failure = Endpoint(f"http://127.0.0.1:{deaf.getsockname()[1]}/{SECRET}").post(b"{}")
    assert (failure.cause, failure.retryable) == ("Connection refused", True)


def test_a_login_in_the_url_becomes_basic_authentication(webhook):
    assert Endpoint(webhook.url.replace("//", "//me:p%40ss@")).post(b"{}") is None
    assert webhook.posts[0].headers["Authorization"] == "Basic bWU6cEBzcw=="
