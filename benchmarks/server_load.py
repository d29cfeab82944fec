"""The server's throughput beside its engine's, and its memory after many dropped connections.

python benchmarks/server_load.py [--qwen3-8b]

By default it serves the real SmolLM2-135M and its bundled draft. With --qwen3-8b, it serves that model's
shapes on random weights, with SmolLM2's tokenizer. The clients run in a process of their own, on loopback.
"""

import argparse
import functools
import gc
import http.client
import json
import multiprocessing
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def stream(port, tokens, drop, prompt):
    """Read a streamed reply to its end or, with `drop`, hang up after its first event."""
    body = {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    with connection.getresponse() as reply:
        assert reply.status == 200
        assert reply.readline() if drop else reply.read().endswith(b"[DONE]\n\n")
    connection.close()


def clients(count, prompts, *options):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(functools.partial(stream, *options), prompts))


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def main(args):
    import jax  # here, so that the clients' process does without it
    import qwen3_8b

    import jaxspec
    from jaxspec.server import app

    target = small = jaxspec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct")
    if args.qwen3_8b:
        target = jaxspec.load_target(qwen3_8b.TARGET, weights="random")
        target.tokenizer = small.tokenizer
        draft = jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random")
    else:
        draft = jaxspec.load_draft("bundled", target)
    engine = jaxspec.Engine(target, draft=draft, tree=jaxspec.Tree(3), max_context=1024)
    engine.wait_until_compiled()
    server = app.make_server(app.Served("model", target, engine), app.Limits(1024, 2**20, None))
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    port, process = listener.getsockname()[1], multiprocessing.get_context("spawn").Pool(1)
    prompts = [f"Here is a story about the number {index}." for index in range(args.clients)]
    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}, batch {engine.plan.batch}",
        flush=True,
    )

    options = {
        "max_new_tokens": args.tokens,
        "stop_ids": (),
        "chat_template": False,
        "progress": False,
    }
    process.apply(clients, (args.clients, prompts, port, 8, False))
    print("Compiled. Timing now.", flush=True)
    for _ in range(3):
        own = seconds(functools.partial(engine.generate, prompts, **options))
        served = seconds(process.apply, clients, (args.clients, prompts, port, args.tokens, False))
        rate = args.clients * args.tokens / own
        print(f"engine {rate:,.1f} tokens a second, server {own / served:.1%} of that", flush=True)

    scheduler = engine._worker.scheduler
    for part in range(1, 6):
        process.apply(clients, (args.clients, ["Once"] * (args.drops // 5), port, 1000, True))
        while not scheduler.is_idle:
            time.sleep(0.1)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        held = sum(pool.size - pool.free for x in scheduler.replicas for pool in x.cache.pools)
        print(
            f"{part * (args.drops // 5):,} dropped: {resident / 1e6:,.0f} MB, {held} pages held",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qwen3-8b", action="store_true")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--drops", type=int, default=1000)
    main(parser.parse_args())
