"""The judge, against a mock endpoint on the loopback interface."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from jaxstream.errors import UserError
from jaxstream.evaluate import evaluate
from jaxstream.evaluation import judge
from jaxstream.evaluation.judge import Judge, parse_rating


def says(text):
    return 200, {}, {"choices": [{"message": {"content": text}}]}


def echo(body):
    """The judge's answer is the reply that it was asked to rate."""
    return says(body["messages"][1]["content"].partition("Reply: ")[2])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.asked.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        status, headers, answer = server.first.pop(0) if server.first else server.respond(body)
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.encode() if isinstance(answer, str) else json.dumps(answer).encode())

    def handle(self):
        with suppress(ConnectionError):  # a judge that gives up hangs up
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """A server that gives the responses in `first`, and then those of `respond`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.first, server.respond = [], [], echo
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have slept."""
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


@pytest.fixture
def server(monkeypatch, waits):
    monkeypatch.setattr(judge, "THREADS", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv(judge.KEY_VARIABLE, "test-key")
    with serving() as server:
        yield server


@pytest.fixture
def verdicts(tmp_path):
    return tmp_path / "verdicts.jsonl"


@pytest.fixture
def rate(server, verdicts):
    def rate(*replies):
        pairs = [("What?", "A cat.", reply) for reply in replies]
        ratings = Judge(server.url, "m", verdicts).rate(pairs)
        return [ratings[pair] for pair in pairs]

    return rate


@pytest.mark.parametrize(
    ("answer", "rating"),
    [
        ("4", 4),
        ("4\n\nIt misses 1 detail.", 4),
        ("4\r\n\r\nIt misses step 2.", 4),
        ("4\n\n1. It misses 1 or 2 details.\n2. It is short.", 4),
        ("It names 2 of 3 things.\n\n**3**", 3),
        ("Rating: 5/5", 5),
        ("**Score:** 2 out of 5. It gets 1 thing right.", 2),
        ('{"score": 3}', 3),
        ("Rating: [[1]]", 1),
        ("4.0", 4),
        ("4 - it misses 1 detail", 4),
        ("4. It misses a detail.", 4),
        ("I would rate this reply a 2 because it names 1 thing.", 2),
        ("<think>Rating: 2. No,\n3\n</think>\n5", 5),
        ("<think>\n3\n", None),
        ("It misses 1 detail.", None),
        ("1 detail is missing.", None),
        ("1. The reply is good.", None),
        ("It gets 2 out of 5 details.", None),
        ("The reply is wrong: it should say 3.", None),
        ("The reference answer: 2.\nThe reply says two.\nFive out of five", None),
        ("3 or 4", None),
        ("3-4", None),
        ("Rating: 3 - 4", None),
        ("Score: 3, maybe 4.", None),
        ("3, 4", None),
        ("3\n4", None),
        ("4\nFinal rating: 3", None),
        ("3.5", None),
        ("Rating: 3,5", None),
        ("4/10", None),
        ("Score: 4 out of 10", None),
        ("-1", None),
        ("0", None),
        ("45", None),
        ("", None),
    ],
)
def test_a_rating_is_found_and_never_guessed(answer, rating):
    assert parse_rating(answer) == rating


def test_magqa_retries_and_keeps_its_verdicts(server, tmp_path):
    answers = [{"content": "A cat.", "time": [0, 4]}, {"content": "A dog.", "time": [8, 9]}]
    question = {"video": "a.mp4", "conversation": [{"role": "user", "content": "What?", "time": 0}], "answer": answers}
    texts = ["5", "5", "2\n\nIt misses 1 detail.", "4"]
    replies = [{"role": "assistant", "content": text, "time": 2 * number} for number, text in enumerate(texts)]
    truth, predictions = tmp_path / "test.json", tmp_path / "p.jsonl"
    truth.write_text(json.dumps([question | {"question_id": id} for id in "ab"]))
    predictions.write_text(json.dumps({"question_id": "a", "model_response_list": replies, "debug_data": []}))
    server.first = [(503, {}, ""), (429, {}, "")]
    for _ in range(2):
        metrics = evaluate("magqa", predictions, truth, judge=server.url, judge_model="m", baseline=False).figures
        assert (metrics["in_span_score"].value, metrics["replies"].value) == (((4 + 1) / 2 + 1) / 2, 2)
        asked = [(one.path, one.headers["Authorization"], one.body["model"]) for one in server.asked]
        assert asked == [("/v1/chat/completions", "Bearer test-key", "m")] * 4


def test_a_stored_verdict_is_not_asked_for_again(server, rate, verdicts):
    key = "9aa56a9738a5b0f39c8e491cbcf8e13608ce9f5530bff555b9d002064e97c8d6"
    verdicts.write_text(json.dumps({"key": key, "rating": 2}) + '\n{"key": "cut o')
    for _ in range(2):
        assert (rate("A dog.", "3"), len(server.asked)) == ([2, 3], 1)


def test_an_unclear_judge_is_asked_for_the_digit(server, rate):
    server.first = [says("3 or 4"), says(None)]
    assert rate("4") == [4]
    assert [message["content"] for message in server.asked[-1].body["messages"][2:]] == ["3 or 4", judge.REMINDER]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (says("3 or 4"), "answered '3 or 4'"),
        ((400, {}, {"error": {"message": "filtered"}}), "HTTP 400.*filtered"),
        ((200, {}, {"choices": []}), "not a chat completion"),
        ((200, {}, "{"), "not a chat completion"),
        ((200, {"Content-Type": "text/html"}, "<p>"), "not a chat completion"),
    ],
)
def test_one_bad_answer_does_not_lose_the_rest(server, rate, verdicts, response, cause):
    server.respond = lambda body: response if "Reply: odd" in str(body) else echo(body)
    with pytest.raises(UserError, match=f"(?s)rated 2 of 3 replies.*'odd': .*{cause}"):
        rate("odd", "2", "5")
    server.asked.clear()
    verdicts.write_text(verdicts.read_text().replace('"rating": null', '"rating": 3'))
    assert (rate("odd", "2", "5"), server.asked) == ([3, 2, 5], [])
    verdicts.write_text(verdicts.read_text().replace('"rating": 3', '"rating": 30'))
    with pytest.raises(UserError, match="line 1: the rating is 30"):
        rate("odd")


def test_a_judge_that_rates_nothing_is_given_up(server, rate, verdicts):
    server.respond = lambda _: (400, {}, "no such model")
    with pytest.raises(UserError, match=r"(?s)rated 0 of 100.*no such model"):
        rate(*map(str, range(100)))
    assert len(verdicts.read_text().splitlines()) == judge.MAX_FAILURES


def test_retry_after_is_honoured(server, rate, waits):
    server.first = [(429, {"Retry-After": "37"}, ""), (503, {"Retry-After": "21"}, "")]
    assert rate("4") == [4]
    assert [wait for wait in waits if wait > 10] == pytest.approx([37, 21], abs=5)


def test_an_endpoint_that_stays_down_stops_the_command(server, rate, monkeypatch):
    monkeypatch.setattr(judge, "RETRIES", 2)
    server.first, server.respond = [says("5")], lambda _: (500, {}, "down")
    with pytest.raises(UserError, match=r"HTTP 500: down.*kept in"):
        rate("a", "b", "c")
    assert (rate("a"), len(server.asked)) == ([5], 1 + 3)


def test_a_model_that_refuses_temperature(server, rate):
    refusal = 400, {}, {"error": {"message": "Unsupported value: 'temperature' does not support 0."}}
    server.respond = lambda body: refusal if "temperature" in body else echo(body)
    for _ in range(2):
        assert rate("1", "2") == [1, 2]
        assert [one.body.get("temperature") for one in server.asked] == [0, None, None]


def test_a_wrong_key_is_reported_at_once_and_not_shown(server, rate):
    server.first = [(401, {}, "test-key is wrong")]
    with pytest.raises(UserError, match=r"HTTP 401: KEY is wrong.*JAXSTREAM_JUDGE_KEY"):
        rate("1", "2")
    assert len(server.asked) == 1


@pytest.mark.parametrize("key", ["test-key", ""])
def test_nothing_else_in_the_environment_is_sent(server, rate, monkeypatch, key):
    monkeypatch.setenv(judge.KEY_VARIABLE, key)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: Bearer private")
    rate("1")
    headers = server.asked[0].headers
    assert headers["Authorization"] == (f"Bearer {key}" if key else None)
    assert "private" not in str(headers) and "urllib" not in headers["User-Agent"]


def test_a_redirect_is_not_followed(server, rate):
    with serving() as other:
        server.first = [(307, {"Location": f"{other.url}/chat/completions"}, "")]
        with pytest.raises(UserError, match=f"redirects to {other.url}"):
            rate("1")
        assert not other.asked


@pytest.mark.parametrize(("url", "cause"), [("127.0.0.1/v1", "begin with http"), ("http://127.0.0.1:x", "not a URL")])
def test_a_bad_address(verdicts, url, cause):
    with pytest.raises(UserError, match=cause):
        Judge(url, "m", verdicts).rate([("a", "b", "c")])


def test_the_client_is_imported_only_to_ask():
    check = "import sys, jaxstream.evaluate, jaxstream.evaluation.judge; assert 'openai' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
