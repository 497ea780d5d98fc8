"""Writes a data set as VERL's parquet files. Run it with the job's Python, on a machine that is online.

python prepare_data.py gsm8k                    # to data/gsm8k/{train,test}.parquet
python prepare_data.py gsm8k --source FOLDER    # offline, from FOLDER/{train,test}.jsonl
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]


def gsm8k(row: Row) -> Row:
    # VERL picks its reward function by `data_source`. This one looks for the number after "####".
    question = f'{row["question"]} Work it out step by step, and end with "#### " and the number.'
    answer = row["answer"].rpartition("####")[2].strip().replace(",", "")
    return _sample("openai/gsm8k", question, answer)


def with_example(sample: Row) -> Row:
    """One solved problem before the real one, for a model too small to follow the instruction alone."""
    question = "Mia has 4 boxes with 3 pens in each. How many pens does she have?"
    turns = [
        *gsm8k({"question": question, "answer": ""})["prompt"],
        {"role": "assistant", "content": "4 * 3 = 12\n#### 12"},
    ]
    return {**sample, "prompt": [*turns, *sample["prompt"]]}


def dialogue(row: Row) -> Row:
    """No ground truth: a reward model judges the answers."""
    return _sample("Dahoas/full-hh-rlhf", row["prompt"].strip(), "")


def maths(data_source: str) -> Callable[[Row], Row]:
    """The prompts of these sets already ask for the "Answer:" line that VERL's reward looks for."""
    return lambda row: _sample(data_source, row["prompt"][-1]["content"], str(row["reward_model"]["ground_truth"]))


class Split(NamedTuple):
    hub_id: str
    config: str | None
    hub_split: str
    convert: Callable[[Row], Row]


DATA_SETS = {
    "gsm8k": {
        "train": Split("openai/gsm8k", "main", "train", gsm8k),
        "test": Split("openai/gsm8k", "main", "test", gsm8k),
    },
    "gsm8k-one-shot": {
        "train": Split("openai/gsm8k", "main", "train", lambda row: with_example(gsm8k(row))),
        "test": Split("openai/gsm8k", "main", "test", lambda row: with_example(gsm8k(row))),
    },
    "hh-rlhf": {
        "train": Split("Dahoas/full-hh-rlhf", None, "train", dialogue),
        "test": Split("Dahoas/full-hh-rlhf", None, "test", dialogue),
    },
    "math-aime": {
        "train": Split("BytedTsinghua-SIA/DAPO-Math-17k", None, "train", maths("math_dapo")),
        "test": Split("BytedTsinghua-SIA/AIME-2024", None, "train", maths("aime2024")),
    },
}


def _sample(data_source: str, question: str, answer: str) -> Row:
    prompt = [{"role": "user", "content": question}]
    return {"data_source": data_source, "prompt": prompt, "reward_model": {"ground_truth": answer}}


def _rows(name: str, split: Split, source: Path | None) -> Iterable[Row]:
    if source:
        lines = (source / f"{name}.jsonl").read_text("utf-8-sig").split("\n")
        return [json.loads(line) for line in lines if line.strip()]
    from datasets import load_dataset

    rows: Iterable[Row] = load_dataset(split.hub_id, split.config, split=split.hub_split)
    return rows


def _distinct(samples: Iterable[Row]) -> Iterator[Row]:
    """Some sets repeat each problem many times. Here the job's epochs and `val_kwargs.n` do that."""
    seen: set[str] = set()
    for sample in samples:
        if (question := sample["prompt"][-1]["content"]) not in seen:
            yield {**sample, "extra_info": {"index": len(seen)}}
            seen.add(question)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=DATA_SETS)
    parser.add_argument("--source", type=Path, help="a folder with train.jsonl and test.jsonl, in place of the Hub")
    parser.add_argument("--out", type=Path, help="default: data/NAME beside this script")
    arguments = parser.parse_args()
    out = arguments.out or Path(os.path.abspath(__file__)).parent / "data" / arguments.name

    import pyarrow
    import pyarrow.parquet

    for name, split in DATA_SETS[arguments.name].items():
        try:
            samples = list(_distinct(map(split.convert, _rows(name, split, arguments.source))))
        except KeyError as error:
            sys.exit(f"error: a row of the {name} split has no field {error}")
        except (OSError, ValueError) as error:
            sys.exit(f"error: cannot read the {name} split: {error}")
        out.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(samples), out / f"{name}.parquet")
        print(f"{out / name}.parquet: {len(samples)} prompts")


if __name__ == "__main__":
    main()
