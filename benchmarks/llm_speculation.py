"""What guessing gains where a reply copies its prompt, and what it costs where it does not.

    .venv/bin/python benchmarks/llm_speculation.py [MODEL] [--draft MODEL] [--quant Q8_0]

The ways of decoding take turns on each task. Each starts a task with nothing learnt about its
text, and must write the same tokens. A figure is the median of the repeats' ratios.
"""

import argparse
import statistics
from contextlib import ExitStack

import fucina

CODE = """def summarise(orders, minimum_total):
    totals = {}
    for order in orders:
        if order.cancelled or order.total < minimum_total:
            continue
        customer = order.customer.strip().lower()
        totals[customer] = totals.get(customer, 0) + order.total
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    lines = [f"{rank}. {name}: {total:.2f}" for rank, (name, total) in enumerate(ranked, 1)]
    return "\\n".join(lines)
"""
NOTICE = (
    "The village libary opens at nine on weekdays and at ten on Saturdays. Members may borrow up "
    "to six books for three weeks, and may renew them twice unless another reader is waiting. The "
    "reading room on the first floor keeps local newspapers back to 1921, and maps of the old mill "
    "and its canal. Children's story hour is held every Thursday afternoon in the garden."
)
TASKS = {
    "Copy and edit code": f"Rename `totals` to `sums`, and give the whole function.\n\n{CODE}",
    "Copy and edit text": f"Fix the spelling mistake, and repeat the whole text.\n\n{NOTICE}",
    "Write a story": "Write a short story about a lighthouse keeper who finds a letter.",
    "Explain": "Explain why the sky is blue and why sunsets are red.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft")
    parser.add_argument("--quant")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    ways = {"plain": {}, "lookup": {"lookup": True}}
    ways |= {"draft": {"draft": args.draft}} if args.draft else {}
    common = {"quant": args.quant, "context": 2048, "deterministic": True}
    with ExitStack() as stack:
        models = {
            name: stack.enter_context(fucina.load(args.model, args.device, **common, **way))
            for name, way in ways.items()
        }
        for model in models.values():
            model.generate("one two three " * 4, max_tokens=24)  # This compiles the kernels.
        print(f"| Task | Tokens | Plain, tokens/s | {' | '.join(list(ways)[1:])} |")
        for task, text in TASKS.items():
            rates: dict[str, list[float]] = {name: [] for name in models}
            written = set()
            for _ in range(args.repeats):
                for name, model in models.items():
                    chat = [{"role": "user", "content": text}]
                    reply = model.generate(chat, max_tokens=args.tokens, temperature=0)
                    rates[name].append(reply.decode_steps / reply.decode_seconds)
                    written.add(tuple(reply.token_ids))
            if len(written) > 1:
                raise SystemExit(f"{task}: guessing changed the reply.")
            plain = rates.pop("plain")
            gains = (
                statistics.median(a / b for a, b in zip(each, plain, strict=True))
                for each in rates.values()
            )
            cells = " | ".join(f"{gain:.2f}×" for gain in gains)
            count = len(reply.token_ids)
            print(f"| {task} | {count} | {statistics.median(plain):.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
