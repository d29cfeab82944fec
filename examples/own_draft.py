import jax.numpy as jnp
from flax import nnx

import jaxspec
from jaxspec.protocols import BufferSpec, DraftSpec, Proposal


class BigramDraft(nnx.Module):
    """Proposes, for each token, the token that followed it last."""

    spec = DraftSpec(
        "bigram", default_depth=4, state=(BufferSpec("next", ("batch", "vocab"), "int32"),)
    )

    def commit(self, plan, target, state, rows):
        table = state["next"]  # holds each follower's id plus one, so that zero means none
        for j in range(rows.tokens.shape[1] - 1):
            at = (rows.sequences, rows.tokens[:, j])
            table = table.at[at].set(
                jnp.where(j + 1 < rows.count, rows.tokens[:, j + 1] + 1, table[at])
            )
        return {"next": table}

    def propose(self, plan, target, state, context):
        sequences = jnp.arange(plan.batch)
        table = state["next"].at[sequences, context.last(1)].set(context.anchors + 1)
        chain = [context.anchors]
        for _ in range(plan.proposals):  # -1 leaves a node, and those after it, unused
            chain.append(table[sequences, jnp.maximum(chain[-1], 0)] - 1)
        return Proposal(jnp.stack(chain[1:], axis=1)), {"next": table}


if __name__ == "__main__":
    target = jaxspec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct")
    out = jaxspec.generate(
        target, "Say 'good morning' ten times.", draft=BigramDraft(), max_new_tokens=64
    )
    print(out.text, out.accepted_length)
