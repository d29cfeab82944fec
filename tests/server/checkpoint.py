"""A tiny checkpoint with Qwen's kind of chat template, and a way to dictate its answer."""

from tests import tokenizer_files as files

CALL = '{"name": "tide", "arguments": {"port": "Brest"}}'
SCRIPT = [
    "<think>",
    "\nHm.\n",
    "</th",
    "ink>\n\n",
    "Wait",
    ".\n<tool",
    "_call>\n",
    CALL,
    "\n</tool_call>",
]
TEMPLATE = (
    "{% if tools %}Answer in <tool_call> tags: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.port }}{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant {% if think %}<think>\n{% endif %}"
)
END = files.byte_level()["added_tokens"][-1]["id"]


def write(folder):
    definition = files.byte_level()
    definition["added_tokens"] += files.added(END + 1, *SCRIPT, special=False)
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE,
    }
    sizes = {
        "vocab_size": END + 1 + len(SCRIPT),
        "num_hidden_layers": 1,
        "max_position_embeddings": 32768,
    }
    return files.write(folder, definition, settings, sizes)


def dictated(first=0):
    """Options that make a model write `SCRIPT[first:]`: each token is the likeliest until used."""
    ids = [*range(END + 1 + first, END + 1 + len(SCRIPT)), END]
    bias = {str(token): 1000 - 50 * rank for rank, token in enumerate(ids)}
    return {"logit_bias": bias, "frequency_penalty": 2000, "temperature": 0}
