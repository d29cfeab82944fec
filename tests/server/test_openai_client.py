"""OpenAI's own client against a server on loopback."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxspec
from jaxspec.engine.sequence import Sequence
from tests.server import checkpoint
from tests.server.checkpoint import dictated

openai, app = pytest.importorskip("openai"), pytest.importorskip("jaxspec.server.app")

HELLO = [{"role": "user", "content": "the tide comes in"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {}}}]
ENDLESS = {"model": "tiny", "prompt": "the", "max_tokens": 32000, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    target = jaxspec.load_target(
        checkpoint.write(tmp_path_factory.mktemp("tiny")), weights="random"
    )
    options = {"tree": jaxspec.Tree(3), "batch": 4, "max_queue": 28, "cache_tokens": 33000}
    with jaxspec.Engine(target, draft=jaxspec.load_draft("ngram", target), **options) as engine:
        yield app.Served("tiny", target, engine)


@pytest.fixture(scope="module")
def client(served):
    server = app.make_server(served, app.Limits(32, 10_000, "key"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        with openai.OpenAI(base_url=address, api_key="key", max_retries=0) as client:
            yield client
        server.should_exit = True
        thread.join()


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(**{"model": "tiny", "messages": messages} | options)


def complete(client, prompt="the tide", **options):
    return client.completions.create(model="tiny", prompt=prompt, **options)


def get(client, path):
    return client.get(str(client.base_url.join(path)), cast_to=str)


def metric(client, name):
    lines = (
        line for line in get(client, "/metrics").splitlines() if line.startswith(f"jaxspec_{name} ")
    )
    return float(next(lines, "- 0").split()[1])


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_models_and_health(client):
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("tiny").id]
        == ["tiny"]
    )
    assert json.loads(get(client.with_options(api_key="wrong"), "/health")) == {"status": "ok"}


def test_a_response_format_gives_valid_json_after_the_reasoning(client):
    pydantic = pytest.importorskip("pydantic")

    class Tide(pydantic.BaseModel):
        high: bool
        hour: int = pydantic.Field(ge=0, lt=24)

    parse = client.chat.completions.parse
    message = (
        parse(model="tiny", messages=HELLO, response_format=Tide, extra_body=dictated())
        .choices[0]
        .message
    )
    assert isinstance(message.parsed, Tide)
    assert message.reasoning_content == "Hm."
    closing = {"logit_bias": {str(ord(x) - 33): 100 for x in "{}"}, "max_tokens": 9}
    stream = complete(
        client, stream=True, extra_body={"response_format": {"type": "json_object"}}, **closing
    )
    assert "".join(chunk.choices[0].text for chunk in stream) == "{}"
    reply = complete(client, n=3, extra_body={"structured_outputs": {"choice": ["ebb", "flood"]}})
    assert {choice.text for choice in reply.choices} <= {"ebb", "flood"}


def test_a_chat_gives_the_librarys_samples_streamed_or_not(client, served):
    options = {"seed": 3, "n": 2, "top_logprobs": 2}
    sampling = jaxspec.Sampling(top_p=0.9)
    (wanted,) = served.engine.generate([HELLO], sampling=sampling, max_new_tokens=40, **options)
    options |= {"top_p": 0.9, "logprobs": True, "max_completion_tokens": 40}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    for index, (choice, completion) in enumerate(zip(whole.choices, wanted, strict=True)):
        assert (choice.message.content, choice.finish_reason) == (
            completion.text,
            completion.finish_reason,
        )
        assert [x.logprob for x in choice.logprobs.content] == completion.logprobs
        assert [y.logprob for y in choice.logprobs.content[0].top_logprobs] == list(
            completion.top_logprobs[0].values()
        )
        own = [x.choices[0] for x in chunks if x.choices[0].index == index]
        assert "".join(x.delta.content or "" for x in own) == choice.message.content
        assert [y for x in own for y in x.logprobs.content] == choice.logprobs.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert last.usage == whole.usage
    assert whole.usage.total_tokens == wanted[0].prompt_tokens + sum(len(c.tokens) for c in wanted)


def test_completions_echo_and_score_their_prompts(client, served):
    ids = served.target.tokenizer.encode("the tide")
    options = {"echo": True, "logprobs": 1, "seed": 1, "max_tokens": 5}
    text, as_ids = (
        complete(client, **options).choices[0],
        complete(client, [[7], ids], **options).choices[1],
    )
    assert (as_ids.index, as_ids.text, as_ids.logprobs) == (1, text.text, text.logprobs)
    assert text.text.startswith("the tide")
    (score,) = served.engine.score([ids[:1]], [ids[1:]])
    assert text.logprobs.token_logprobs[: len(ids)] == [None, *score.logprobs]
    assert "".join(text.logprobs.tokens[: len(ids)]) == "the tide"
    assert (len(text.logprobs.tokens), text.logprobs.text_offset[len(ids)]) == (len(ids) + 5, 8)
    assert "".join(x.choices[0].text for x in complete(client, stream=True, **options)) == text.text
    only = complete(client, **options | {"max_tokens": 0}).choices[0]
    assert (only.text, only.logprobs.token_logprobs) == ("the tide", [None, *score.logprobs])
    assert complete(client, extra_body={"ignore_eos": True}).usage.completion_tokens == 16


def test_a_stop_string_ends_the_text(client):
    choice = complete(client, stop=["k>\n\nW"], **dictated()).choices[0]
    assert (choice.text, choice.finish_reason) == ("<think>\nHm.\n</thin", "stop")
    start = {"logit_bias": {str(checkpoint.END - 1): 100}, "stop": ["", "<|im_start|>"]}
    assert complete(client, **start).usage.completion_tokens == 1


def test_the_edge_values_of_other_apis_keep_their_meaning(client):
    assert complete(client, top_p=0).choices == complete(client, temperature=0).choices
    unfiltered = complete(client, seed=1, extra_body={"top_k": -1})
    assert unfiltered.choices == complete(client, seed=1).choices


@pytest.mark.parametrize("opened", [0, 1])
def test_reasoning_and_tool_calls(client, opened):
    options = {
        "tools": TOOLS,
        "extra_body": {"chat_template_kwargs": {"think": opened}},
        **dictated(opened),
    }
    choice = chat(client, **options).choices[0]
    with client.chat.completions.stream(model="tiny", messages=HELLO, **options) as stream:
        joined = stream.get_final_completion().choices[0]
    for each in (choice, joined):
        message, (call,) = each.message, each.message.tool_calls
        assert (message.reasoning_content, message.content, each.finish_reason) == (
            "Hm.",
            "Wait.",
            "tool_calls",
        )
        assert (call.function.name, call.function.arguments) == ("tide", '{"port": "Brest"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "high"}
    without, with_call = (
        chat(client, [*HELLO, turn, result], max_tokens=1).usage.prompt_tokens
        for turn in ({"role": "assistant", "content": "Wait."}, choice.message)
    )
    assert with_call == without + len("Brest")
    assert "<tool_call>" in chat(client, tool_choice="none", **options).choices[0].message.content


def test_a_seed_gives_one_reply_alone_and_among_31_others_and_no_seed_is_random(client):
    def text(seed):
        return complete(client, seed=seed, max_tokens=30).choices[0].text

    with ThreadPoolExecutor(32) as pool:
        seeded, *others = pool.map(text, [5] + [None] * 31)
    assert seeded == text(5)
    assert len(set(others)) > 25


def test_usage_and_metrics_count_cached_and_accepted_tokens(client):
    before = metric(client, 'accepted_total{position="3"}')
    options = {"logit_bias": {"7": 100}, "max_tokens": 30}
    usages = [complete(client, [7] * 150, **options).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 128]
    assert metric(client, 'accepted_total{position="3"}') == before + 2 * 7


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"model": "other"}, 404, "Ask for 'tiny'"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort is not supported"),
        ({"response_format": {"type": "json_schema"}}, 400, "must have json_schema"),
        ({"response_format": {"type": "json_object"}, "tools": TOOLS}, 400, "cannot call tools"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            400,
            "keyword 'not'",
        ),
        ({"extra_body": {"structured_outputs": {"regex": "("}}}, 400, "invalid or unsupported"),
        (
            {"extra_body": {"structured_outputs": {"regex": "a", "choice": ["a"]}}},
            400,
            "one constraint",
        ),
        ({"tools": TOOLS, "tool_choice": "required"}, 400, "constrained tool calls"),
        ({"temperature": -1, "stream": True}, 400, "temperature=-1"),
        ({"tools": [{"function": {"name": "a", "strict": True}}]}, 400, "constrained tool calls"),
        ({"messages": [{"role": "user", "contnet": "x"}]}, 400, "no chat message"),
        ({"n": "2"}, 400, "n: Input should be a valid integer"),
        ({"n": 33}, 400, "33 sequences"),
        ({"max_tokens": 40000}, 400, "context of 32768"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logit_bias": {"the": 1}}, 400, "no token id"),
        ({"logit_bias": {"9999": 1}}, 400, "9999"),
        ({"stop": ["x"] * 17}, 400, "at most 16"),
        ({"messages": [{"role": "robot", "content": "x"}]}, 400, "the role"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, 400, "malformed tool_calls"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        (
            {"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}},
            400,
            "may not set",
        ),
        ({"user": "x" * 10_000}, 413, "10,000 bytes"),
        ({"extra_headers": {"Content-Type": "text/plain"}}, 415, "application/json"),
        ({"extra_headers": {"Authorization": "Bearer other"}}, 401, "API key"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_form(client, options, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        chat(client, **options)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")


def connect(client, body):
    content = json.dumps(body)
    headers = "Host: x\r\nAuthorization: Bearer key\r\nContent-Type: application/json"
    headers += f"\r\nContent-Length: {len(content)}"
    connection = socket.create_connection((client.base_url.host, client.base_url.port))
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
    return connection


def test_a_full_queue_gives_429_and_a_client_that_goes_is_cancelled(client, monkeypatch):
    reasons, finish = [], Sequence.finish
    monkeypatch.setattr(
        Sequence, "finish", lambda self, *why: reasons.append(why[0]) or finish(self, *why)
    )
    connections = [
        connect(client, ENDLESS | {"n": 8, "stream": index % 2 == 0}) for index in range(4)
    ]
    eventually(lambda: metric(client, "sequences_in_flight") == 32)
    with pytest.raises(openai.RateLimitError):
        complete(client)
    for connection in connections:
        connection.close()
    eventually(lambda: len(reasons) == 32 and metric(client, "sequences_in_flight") == 0)
    assert set(reasons) == {"cancelled"}
    assert complete(client, max_tokens=1).usage.completion_tokens == 1
