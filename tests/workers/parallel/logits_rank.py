"""One rank of a test that compares logits. Returns those of each model, for each `--ep-size`."""

from tests.harness.reference import BRIEF, load, scheduled_logits, sequences


def main(group, folder, *ep_sizes):
    seen = {}
    for checkpoint in sorted(folder.glob("models/*")):
        for ep_size in ep_sizes:
            model = load(checkpoint, group, tp_size=group.size, ep_size=ep_size)
            tokens = sequences(model.vocab_size, BRIEF)
            seen[checkpoint.name, ep_size] = scheduled_logits(model, tokens)
    return seen
