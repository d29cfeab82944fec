"""A chat in the terminal. Each turn reuses the KV cache of the prompts before it.

python examples/chat.py
"""

import sys

import jaxspec

target = jaxspec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct")
draft = jaxspec.load_draft("bundled", target)
messages = []

with jaxspec.Engine(target, draft=draft, batch=1, max_context=4096) as engine:
    print("Type a message and press Enter. Ctrl-D ends the chat.")
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        request = engine.submit(messages, max_new_tokens=128)
        for piece in request:
            print(piece.text, end="", flush=True)
        answer = request.result()
        messages.append({"role": "assistant", "content": answer.text})
        print(f"\n[{answer.cached_tokens} of {answer.prompt_tokens} prompt tokens were cached]")
