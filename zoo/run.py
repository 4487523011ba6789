"""Trains many architectures against a plain loop: under each splitting strategy, with the flags, and in an export.

    python zoo/run.py [names or patterns] [--columns tensor_parallel export] [--verbose]

It prints a table, and fails if a cell is wrong, crashes or hangs.
"""

import argparse
import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import checks
import diffusers
import of_diffusers
import of_torch
import of_transformers
import torch
import transformers

from fulmen.errors import CheckpointError, MisconfigurationException

ARCHITECTURES = [*of_transformers.ARCHITECTURES, *of_diffusers.ARCHITECTURES, *of_torch.ARCHITECTURES]
PATIENCE_SECONDS = 90
WORST_FIRST = ("hang", "crash", "wrong", "refused", "equal")


class Cell(NamedTuple):
    outcome: str
    note: str = ""


def ranks_for(column):
    return 1 if column == "flags" else checks.RANKS


def in_rank(architecture, column, folder, rank, port, results):
    """A rank as torchrun would start it."""
    if ranks_for(column) > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(checks.RANKS))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(checks.RANKS), GROUP_RANK="0")
        os.environ.update(TORCHELASTIC_RUN_ID="zoo")
    os.chdir(folder)
    warnings.simplefilter("ignore")
    try:
        if column == "export":
            cell = Cell("equal", checks.check_export(architecture))
        elif column == "flags":
            cell = Cell("equal", checks.check_flags(architecture))
        else:
            cell = Cell("equal", checks.check_strategy(architecture, column))
    except checks.WrongResult as error:
        cell = Cell("wrong", str(error))
    except (MisconfigurationException, CheckpointError):
        cell = Cell("refused", traceback.format_exc())
    except Exception:
        cell = Cell("crash", traceback.format_exc())
    results.send(cell)


def run_cell(architecture, column):
    """In forked ranks, which have the libraries imported already."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        if column == "export":
            checks.prepare_export(architecture, Path(folder))
        pipes = [context.Pipe(duplex=False) for _ in range(ranks_for(column))]
        ranks = []
        for rank, (_, sender) in enumerate(pipes):
            ranks.append(context.Process(target=in_rank, args=(architecture, column, folder, rank, port, sender)))
            ranks[-1].start()
            sender.close()
        cells = [result_from(receiver) for receiver, _ in pipes]
        for process in ranks:
            process.kill()
            process.join()
    return min(cells, key=lambda cell: WORST_FIRST.index(cell.outcome))


def result_from(receiver):
    if not receiver.poll(PATIENCE_SECONDS):
        return Cell("hang")
    try:
        return receiver.recv()
    except EOFError:
        return Cell("crash", "the process has ended")


def applies(architecture, column):
    return column != "expert_parallel" or architecture.has_experts


def prepare_process():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    diffusers.logging.set_verbosity_error()
    for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "fulmen.trainer.trainer"):
        importlib.import_module(name)
    if hasattr(os, "SCHED_BATCH"):  # with more threads than cores, gloo is then much faster
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--columns", nargs="+", choices=checks.COLUMNS, default=checks.COLUMNS)
    parser.add_argument("--verbose", action="store_true", help="print the traceback of each cell that is not equal")
    arguments = parser.parse_args()
    chosen = [each for each in ARCHITECTURES if any(fnmatchcase(each.name, name) for name in arguments.names)]
    if not chosen:
        parser.error(f"No architecture has such a name. There are: {', '.join(each.name for each in ARCHITECTURES)}")
    prepare_process()

    counts = {column: Counter() for column in arguments.columns}
    remarks = []
    print(f"| Architecture | Kind | {' | '.join(arguments.columns)} |\n{'|---' * (len(arguments.columns) + 2)}|")
    for architecture in chosen:
        checks.plain_loop(architecture, parts=1)  # which imports its code once for all ranks
        texts = []
        for column in arguments.columns:
            if not applies(architecture, column):
                texts.append("")
                continue
            outcome, note = run_cell(architecture, column)
            counts[column][outcome] += 1
            texts.append(f"{outcome} ({note})" if outcome == "equal" and note else outcome)
            if outcome != "equal":
                cause = note if arguments.verbose else note.strip().rpartition("\n")[2]
                remarks.append(f"{architecture.name}, {column}: {cause}")
        print(f"| {architecture.name} | {architecture.kind} | {' | '.join(texts)} |", flush=True)

    totals = [f"{count['equal']} of {count.total()}" for count in counts.values()]
    print(f"| **Equal** | | {' | '.join(totals)} |\n", *remarks, sep="\n")
    if any(count["wrong"] or count["crash"] or count["hang"] for count in counts.values()):
        sys.exit("Some cells are wrong, crash or hang.")


if __name__ == "__main__":
    main()
