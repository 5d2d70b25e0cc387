"""Single-stream decoding with and without speculation, on tasks where it helps and on one where it cannot."""

import argparse
import math
import time

from rich.console import Console
from rich.table import Table

from lowbit import LLM, SamplingParams

CODE = '''\
def load_orders(path, skip_cancelled=True):
    """Read a CSV file of orders and return them sorted by date."""
    res = []
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            if skip_cancelled and row["status"] == "cancelled":
                continue
            order = {
                "id": int(row["id"]),
                "customer": row["customer"].strip(),
                "date": datetime.date.fromisoformat(row["date"]),
                "total": float(row["price"]) * int(row["quantity"]),
            }
            res.append(order)
    res.sort(key=lambda order: order["date"])
    return res
'''
LETTER = """\
Dear Ms Okafor, thank you for your patiance while we looked into the delay with you're order. The parcel left our \
warehouse on the third of May, but the carrier sent it to the wrong depot, where it stayed for nine days. We has now \
sent a replacement by express post, and it should reach you before Friday. Their is no need to return the first \
parcel if it turns up. We have also refunded the cost of delivery, which will appear on your next statment. Please \
write to me directly if anything else goes wrong."""
REPORT = """\
The town council voted on Tuesday to close the Mill Street bridge to cars for eighteen months, starting in \
September. Engineers found in March that salt had corroded the steel bearings under the northern span, and a weight \
limit of three tonnes has been in place since then. The repairs are expected to cost 4.2 million pounds, two thirds \
of which will come from a regional transport fund. Pedestrians and cyclists will be able to cross on a temporary \
walkway, while buses will be diverted along the ring road, adding about ten minutes to each journey. Shop owners on \
the south bank told the meeting that they fear losing a third of their trade, and asked for free parking during the \
works. The council agreed to a six-month trial of free parking on Saturdays, and will review it in the spring."""
TASKS = {
    "edit code": f"Rename the variable `res` to `orders` and give the whole function.\n\n```python\n{CODE}```",
    "edit prose": f"Correct the spelling and grammar of this letter, and change nothing else.\n\n{LETTER}",
    "summarize": f"Summarise this report in three sentences.\n\n{REPORT}",
    "free prose": "Write a short story about a lighthouse keeper who receives an unexpected letter.",
}


def measure_decoding(llm, prompt, params):
    """Return the tokens, and the seconds from the first to the last."""
    updates = llm.stream(prompt, params)
    tokens, start = list(next(updates).token_ids), time.perf_counter()
    tokens += [token for update in updates for token in update.token_ids]
    return tokens, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a draft model, instead of prompt lookup")
    parser.add_argument("-q", "--quantization")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    config = {"model": args.draft, "quantization": args.quantization} if args.draft else {"method": "ngram"}
    params = SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens, seed=0)
    table = Table("task", "tokens", "plain tokens/s", "speculating", "ratio", "drafts accepted", title=args.model)
    with LLM(args.model, quantization=args.quantization, max_model_len=1024, speculative_config=config) as llm:
        engine, speculator = llm.engine, llm.engine.speculator
        for name, task in TASKS.items():
            prompt = llm.chat_prompt([{"role": "user", "content": task}])
            min_seconds, outputs = {None: math.inf, speculator: math.inf}, set()
            before = engine.get_stats()
            for mode in [None, speculator] * args.rounds:
                engine.speculator = mode
                tokens, seconds = measure_decoding(llm, prompt, params)
                min_seconds[mode] = min(min_seconds[mode], seconds)
                outputs.add(tuple(tokens))
            if len(outputs) > 1:
                raise SystemExit(f"Speculation changed the output of '{name}'.")
            plain, fast = ((len(tokens) - 1) / seconds for seconds in min_seconds.values())
            after = engine.get_stats()
            num_accepted = after.num_accepted_tokens - before.num_accepted_tokens
            num_drafted = after.num_draft_tokens - before.num_draft_tokens
            acceptance = f"{num_accepted / max(num_drafted, 1):.0%}"
            table.add_row(name, str(len(tokens)), f"{plain:.1f}", f"{fast:.1f}", f"{fast / plain:.2f}", acceptance)
    Console().print(table)


if __name__ == "__main__":
    main()
