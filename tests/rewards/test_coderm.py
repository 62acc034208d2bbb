import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rl_train_slime.errors import UserError
from rl_train_slime.rewards import Answer, Grader, Status, check_ready
from rl_train_slime.sandbox import Limits


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        status, reply = self.server.replies.pop(0) if len(self.server.replies) > 1 else self.server.replies[0]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies = [], [(200, '{"rewards": 1.5}')]
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("CODERM_URL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def dead_url():
    with contextlib.closing(socket.socket()) as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def grade(count=1):
    with Grader("coderm") as grader:
        return grader.grade([Answer("question", "thoughts</think>answer<|im_end|>", "")] * count)


def test_the_request(server, monkeypatch):
    monkeypatch.setenv("RL_TRAIN_TOKEN", "a-token")
    assert grade()[0].reward == 1.5
    assert server.requests == [("/predict", "Bearer a-token", {"question": "question", "response": "answer"})]


@pytest.mark.parametrize(("score", "reward"), [(9, 4), (-9.5, -4), (0, 0)])
def test_scores_are_clipped(server, score, reward):
    server.replies = [(200, json.dumps({"rewards": score}))]
    assert grade()[0].reward == reward


@pytest.mark.parametrize(
    "reply",
    [(500, '{"rewards": 1}'), (200, "<html>"), (200, "[]"), (200, "{}")]
    + [(200, f'{{"rewards": {score}}}') for score in ("NaN", "-Infinity", "null", "true", '"1"')],
)
def test_a_bad_reply_is_an_error_and_never_a_score(server, reply):
    server.replies = [reply]
    [verdict] = grade()
    assert (verdict.reward, verdict.status) == (None, Status.ERROR)
    assert server.url in verdict.detail


def test_a_passing_outage_is_retried(server):
    server.replies.insert(0, (503, ""))
    assert grade()[0].reward == 1.5


def test_a_dead_server_passes_its_answers_on(server, dead_url, monkeypatch):
    monkeypatch.setenv("CODERM_URL", f"{dead_url}, {server.url}/")
    assert [verdict.reward for verdict in grade(4)] == [1.5] * 4
    check_ready("coderm", Limits())


def test_the_preflight_names_a_server_that_does_not_answer(dead_url, monkeypatch):
    monkeypatch.setenv("CODERM_URL", dead_url)
    with pytest.raises(UserError, match=f"{dead_url}.*CODERM_URL"):
        check_ready("coderm", Limits())
