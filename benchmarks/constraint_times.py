"""What a constraint costs: the time to build its table, and the time of a round with and without it.

python benchmarks/constraint_times.py [--qwen3-8b]

By default it runs the real SmolLM2-135M and its bundled draft. With --qwen3-8b, it runs that model's shapes
on random weights. Its tokens then have SmolLM2's texts, but the mask still covers the whole vocabulary.
"""

import argparse
import copy
import itertools
import time

import jax
import qwen3_8b
from random_requests import compile_all

import jaxspec
from jaxspec.bench.timing import time_plan, timed_plan
from jaxspec.constraints.constraint import checked_automaton
from jaxspec.engine.request import Request, prompt_ids


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT = {"type": "string"}
CITY = record(
    name=TEXT,
    country=TEXT,
    population={"type": "integer", "minimum": 0},
    is_capital={"type": "boolean"},
    sights={"type": "array", "items": record(name=TEXT, description=TEXT), "minItems": 3},
)
SCHEMAS = {
    "a city, with 7 properties": CITY,
    "40 properties": record(**{f"property_number_{index}": TEXT for index in range(40)}),
    "any object": {"type": "object"},
    "a string of up to 800 characters": TEXT | {"maxLength": 800},
}
PROMPTS = [
    f"Describe {city} in JSON, with its name, country, population, is_capital and three sights."
    for city in ("Lisbon", "Osaka", "Nairobi", "Toronto", "Lima", "Oslo", "Cairo", "Sydney")
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--qwen3-8b", action="store_true")
parser.add_argument("--batches", type=int, nargs="+", default=[1])
args = parser.parse_args()

target = small = jaxspec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct")
if args.qwen3_8b:
    target = copy.copy(jaxspec.load_target(qwen3_8b.TARGET, weights="random"))
    target.tokenizer, target.stop_ids = small.tokenizer, small.stop_ids
    draft = jaxspec.load_draft(qwen3_8b.DSPARK, target, weights="random")
else:
    draft = jaxspec.load_draft("bundled", target)
print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")

for name, schema in {"a first, tiny one": {"type": "null"}, **SCHEMAS}.items():
    started = time.perf_counter()
    try:
        constraint = jaxspec.Constraint(json_schema=schema)
        automaton = checked_automaton(constraint, target, None, frozenset(target.stop_ids))
        result = "{:,} states by {:,} columns".format(*automaton.transitions.shape)
    except jaxspec.PlanError:
        result = "refused"
    print(f"{name}: {result} in {time.perf_counter() - started:.2f} s")

request = Request(target, draft, prompt_ids(target, draft, PROMPTS, True, None), 96)
forms = {"free": None, "constrained": jaxspec.Constraint(json_schema=CITY)}
cases = {}
for batch, (name, form) in itertools.product(args.batches, forms.items()):
    own = request.replace(constraint=form)
    cases[f"batch {batch}, {name}"] = own, timed_plan(own, batch)
compile_all(cases.values())
print("Compiled. Timing now.", flush=True)
for name, case in cases.items():
    timing = time_plan(*case, repeats=3)
    print(f"{name}: {timing.round_ms:.2f} ms a round, accepted length {timing.accepted_length:.2f}")
