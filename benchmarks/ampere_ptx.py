"""Shows that kernels for `ampere` need no more than compute capability 8.0: `python benchmarks/ampere_ptx.py [NAME...]`

Each entry of each bundled example, and its gradient, is compiled for a card that need not be present. The PTX of every
generated kernel is then assembled for 8.0, 8.6 and 8.9. Nothing is run. It needs the extra `gpu` and CUDA's toolkit.
The exit status is 1 if a program does not compile, or if a kernel falls back or is refused by the assembler.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import multiprocessing
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import headrace as hr
from gpu_ptx import CARDS, Assembly, absent_device, assemble, generated
from headrace.driver.loading import bundled_examples

ARCHITECTURES = ("sm_80", "sm_86", "sm_89")
# Those in IR are schedules for other machines.
EXAMPLES = {name: file for name, file in bundled_examples().items() if file.name.endswith(".hr")}
CORPUS = sorted(Path(__file__).with_name("corpus").glob("*/*.hr"))


@dataclass(frozen=True)
class Job:
    path: str  # or an example's name
    entry: str | None
    is_gradient: bool = False

    def __str__(self) -> str:
        return Path(self.path).stem + (f".{self.entry}" if self.entry else "") + ".grad" * self.is_gradient


@dataclass
class Result:
    job: Job
    failures: list[str] = field(default_factory=list)
    assemblies: dict[str, list[Assembly]] = field(default_factory=dict)  # by the kernels' names


def jobs_for(arguments: argparse.Namespace) -> Iterator[Job]:
    for name, file in EXAMPLES.items():
        if name in arguments.names or not arguments.names:
            entries = re.findall(r"(?m)^def (\w+)\((?:(?!^def )[\s\S])*?\)\s*->", file.read_text(encoding="utf-8"))
            for entry in entries if len(entries) > 1 else [None]:
                yield Job(name, entry)
                if not arguments.forward_only:
                    yield Job(name, entry, is_gradient=True)
    for path in CORPUS if arguments.corpus else ():
        if {path.stem, path.parent.name} & {*arguments.names} or not arguments.names:
            yield Job(str(path), None)


def examine(job: Job, arguments: argparse.Namespace) -> Result | None:
    """None for a gradient that does not exist."""
    device, program, result = absent_device(CARDS[arguments.card]), hr.load(job.path, job.entry), Result(job)
    if job.is_gradient:
        try:
            (program := hr.grad(program)).elaborate({}, {}, {})
        except hr.Error:
            return None
    lowered, kernels = generated(program, device, target=arguments.target)
    emitters = [each.emitter for each in lowered.kernels]
    result.failures += [str(each) for each in lowered.remarks if "falls back" in str(each)]
    if len(kernels) < emitters.count("mosaic_gpu"):
        result.failures.append(f"there is PTX for only {len(kernels)} of {emitters.count('mosaic_gpu')} kernels")
    for name, ptx in kernels.items():
        if arguments.keep:
            (arguments.keep / f"{job}.{name}.ptx").write_text(ptx, encoding="utf-8")
        result.assemblies[name] = [assemble(ptx, each) for each in ARCHITECTURES]
        if refused := [each for each in result.assemblies[name] if not each.succeeded]:
            reasons = dict.fromkeys(re.findall(r"(?:error|fatal) *: (.*)", refused[0].log))
            result.failures.append(f"'{name}' is refused for {refused[0].architecture}: {'; '.join(reasons)}")
    return result


def examined_alone(job: Job, arguments: argparse.Namespace) -> Result | None:
    """In a process of its own: a compiler may abort, and Mosaic GPU would not dump a kernel that it has seen before."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(examine, job, arguments).result()
        except Exception as failure:  # one program's failure is a row of the table
            return Result(job, [f"{type(failure).__name__}: {failure}"])


def row(result: Result) -> str:
    found = [each for assemblies in result.assemblies.values() for each in assemblies]
    registers = max((each.registers for each in found), default="")
    spilled = max((each.spilled_bytes for each in found), default="")
    failures = " ".join(textwrap.shorten(each, 240) for each in result.failures[:3])
    return f"| {result.job} | {len(result.assemblies)} | {registers} | {spilled} | {failures} |"


def summary(results: list[Result]) -> Iterator[str]:
    kernels = [assemblies for each in results for assemblies in each.assemblies.values()]
    yield f"{len(results)} programs, of which {sum(bool(each.failures) for each in results)} failed."
    for place, architecture in enumerate(ARCHITECTURES):
        accepted = [each[place] for each in kernels if each[place].succeeded]
        spills = [each.spilled_bytes for each in accepted if each.spilled_bytes]
        yield (
            f"{architecture}: {len(accepted)} of {len(kernels)} kernels assemble, "
            f"in at most {max((each.registers for each in accepted), default=0)} registers; "
            f"{len(spills)} spill" + (f", at most {max(spills):,} bytes." if spills else ".")
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="examples, or the corpus's programs and folders")
    parser.add_argument("--corpus", action="store_true", help="also the programs in corpus/, without their gradients")
    parser.add_argument("--forward-only", action="store_true", help="leave out the gradients")
    parser.add_argument("--card", choices=CARDS, default="a100", help="what to schedule and generate PTX for")
    parser.add_argument("--target", default="ampere", help="'hopper', with --card h100, shows what a failure is like")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save the PTX there")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    arguments = parser.parse_args()
    known = {*EXAMPLES, *(name for path in CORPUS for name in (path.stem, path.parent.name))}
    if unknown := set(arguments.names) - (known if arguments.corpus else set(EXAMPLES)):
        parser.error(f"there is no program '{unknown.pop()}'")
    try:
        absent_device(CARDS[arguments.card])
    except NotImplementedError:
        parser.error("JAX has no CUDA plugin here: install the extra 'gpu'")
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)

    print("| Program | Kernels | Most registers | Most bytes spilled | Failures |\n" + "|---" * 5 + "|", flush=True)
    results = []
    with concurrent.futures.ThreadPoolExecutor(arguments.processes) as threads:
        for result in filter(None, threads.map(lambda job: examined_alone(job, arguments), jobs_for(arguments))):
            results.append(result)
            print(row(result), flush=True)
    print("", *summary(results), sep="\n")
    return int(any(each.failures for each in results))


if __name__ == "__main__":
    sys.exit(main())
