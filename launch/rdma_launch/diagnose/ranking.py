"""Weighs what the logs say: which lines are the cause, which its fallout, and who is at fault."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rdma_launch.causes import CAUSES, NODE, SITE, UNKNOWN
from rdma_launch.diagnose.circumstances import Case
from rdma_launch.diagnose.finding import Finding
from rdma_launch.diagnose.hosts import expand, is_address
from rdma_launch.diagnose.index import LogIndex, Match
from rdma_launch.diagnose.origin import message_of, seconds_between
from rdma_launch.diagnose.patterns import (
    CANCELLED,
    CRASHES,
    ERRORS,
    FINISHED,
    HYDRA_EXIT,
    LOST_A_NODE,
    MADE_WAY,
    SLURM_ENDINGS,
    SYMPTOM,
    TIME_LIMIT,
    TIMEOUT,
    TRACEBACK,
)
from rdma_launch.diagnose.reading import Log
from rdma_launch.diagnose.rule import Clue, Rule, Weight
from rdma_launch.diagnose.rules import RULES, SIGNS

_SHOWN, _SHOWN_BACKING = 4, 3
# Ray forwards each process's lines on its own, so a step may be printed after the error that ended the job.
_LATE_STEPS = 1
# Errors this close to Slurm's notice come from its signal.
_AROUND_THE_SIGNAL_S = 60
_UNKNOWN_FIX = "Start from the first error, above: later ones usually follow from it."
_ONLY_SYMPTOMS_FIX = (
    "This follows most failures, and the cause is not in these logs. Look in the other nodes' logs and in dmesg, and "
    "run with NCCL_DEBUG=INFO."
)


@dataclass(frozen=True)
class _Hit:
    clue: Clue
    seen: Match
    weight: Weight

    @property
    def rank(self) -> tuple[object, ...]:
        return self.weight, self.seen.steps_after > 0, self.seen.only_warned, self.seen.order


def diagnose(logs: Iterable[Log], addresses: Mapping[str, str | None] | None = None) -> list[Finding]:
    """The logs of one job; the likeliest cause first. `addresses` has each of its nodes, where they are known."""
    story = LogIndex(SIGNS)
    for log in logs:
        story.read(log)
    return _Verdict(Case(story, addresses or {})).findings()


def rdma_cause_of(line: str) -> str | None:
    """What one line points to, with nothing else to go by."""
    rules = {
        rule.cause for rule in RULES if CAUSES[rule.cause].of_rdma and any(clue.sign.match(line) for clue in rule.clues)
    }
    found = diagnose([Log("", io.BytesIO(line.encode(errors="replace")))]) if rules else []
    return next((it.cause for it in found if it.cause in rules), None)


class _Verdict:
    def __init__(self, case: Case) -> None:
        self._case = case
        notices = case.story.of(*SLURM_ENDINGS)
        self._endings = [it for it in notices if it.steps_after <= 2 * _LATE_STEPS and not case.began_anew_after(it)]
        cancels = case.unanswered(CANCELLED)
        self._cancels = [it for it in cancels if "job" in it.fields and not case.began_anew_after(it)][:1]
        self._all = {rule: list(self._hits_of(rule)) for rule in RULES}
        standing = {
            rule: sorted(filter(self._stands, hits), key=lambda it: it.rank) for rule, hits in self._all.items()
        }
        self._hits = {rule: hits for rule, hits in standing.items() if hits}

    def findings(self) -> list[Finding]:
        case = self._case
        weights = {rule.cause: hits[0].weight for rule, hits in self._hits.items()}
        by_weight: dict[Weight, list[Rule]] = {weight: [] for weight in Weight}
        for rule in sorted(self._hits, key=lambda rule: self._hits[rule][0].rank):
            weight = weights[rule.cause]
            if not any(weights[other] <= max(weight, Weight.FOLLOWS) for other in rule.yields_to if other in weights):
                by_weight[weight].append(rule)
        hardware, roots, following, slurm, slow = (by_weight[weight] for weight in Weight)
        fatal = [*hardware, *roots] or following
        # A job that is slow may well run out of time for that reason.
        rest = [*slow, *slurm] if case.story.of(TIME_LIMIT) else [*slurm, *slow]
        findings = [self._finding(rule) for rule in (*fatal, *rest)]
        if own_errors := self._own_errors(fatal, bool(slurm)):
            unknown = self._unknown(own_errors, _UNKNOWN_FIX)
            ended = fatal or case.exits or case.unanswered(TRACEBACK, *CRASHES)
            return [unknown, *findings] if ended else [*findings, unknown]
        if fatal or not case.failed or not (symptoms := self._symptoms(bool(slurm))):
            return findings
        unknown = self._unknown(symptoms, _ONLY_SYMPTOMS_FIX)
        return [*findings, unknown] if slow else [unknown, *findings]

    def _hits_of(self, rule: Rule) -> Iterator[_Hit]:
        for clue in rule.clues:
            for seen in self._case.story.of(clue.sign):
                if all(holds(self._case, seen) for holds in clue.circumstances):
                    yield _Hit(clue, seen, clue.weight or rule.weight)

    def _stands(self, hit: _Hit) -> bool:
        """Not if the job got over it, or was ending anyway."""
        case, seen = self._case, hit.seen
        if hit.weight is Weight.SLOW:
            return True
        if hit.weight is Weight.FOLLOWS:
            return not ((seen.steps_after and not hit.clue.lasts) or case.finished or self._from_slurms_signal(seen))
        if case.finished:
            ends = case.story.of(*FINISHED)
            return not seen.steps_after and not seen.only_warned and any(end.precedes(seen) for end in ends)
        if seen.sign in SLURM_ENDINGS:
            return seen in self._endings
        late = seen.steps_after <= _LATE_STEPS and not seen.only_warned and bool(case.errors or case.exits)
        return not seen.steps_after or late

    def _from_slurms_signal(self, seen: Match) -> bool:
        endings = self._endings[:1]
        if any(it.sign is LOST_A_NODE for it in endings):
            return False  # What follows shows which node it was.
        if any(it.precedes(seen) for it in (*endings, *self._cancels)):
            return True
        if not endings or not seen.source.steps:
            return False
        # Slurm may signal a job well before it says so, but not at the time limit.
        seconds = seconds_between(seen.text, endings[0].text)
        return endings[0].sign in MADE_WAY if seconds is None else abs(seconds) < _AROUND_THE_SIGNAL_S

    def _own_errors(self, fatal: Sequence[Rule], slurm_ended_it: bool) -> list[Match]:
        """The errors that no rule knows, where they are likelier than any that one does."""
        case = self._case
        claimed = {(hit.seen.source, hit.seen.text) for hits in self._hits.values() for hit in hits}
        errors = [
            it for it in case.unanswered(*ERRORS) if not SYMPTOM.search(it.text) and (it.source, it.text) not in claimed
        ]
        errors = [it for it in errors if not self._from_slurms_signal(it)]
        if case.finished or (slurm_ended_it and not fatal):
            errors = [it for it in errors if self._ended_a_process(it)]
        if not errors or not fatal:
            return errors
        best = self._hits[fatal[0]][0]
        if best.seen.steps_after:
            return [it for it in errors if self._ended_a_process(it)] if best.weight > Weight.HARDWARE else []
        if best.weight < Weight.FOLLOWS:
            return []
        if best.seen.only_warned:
            return errors
        return [it for it in errors if it.precedes(best.seen) and self._ended_a_process(it, before=best.seen)]

    def _ended_a_process(self, error: Match, before: Match | None = None) -> bool:
        exits = [it for it in self._case.exits if it.source is error.source and (not before or it.precedes(before))]
        # Hydra announces the exit above the traceback.
        return error.sign in CRASHES or any(error.precedes(it) or it.sign is HYDRA_EXIT for it in exits)

    def _symptoms(self, slurm_ended_it: bool) -> list[Match]:
        case = self._case
        if slurm_ended_it:
            # A job whose collectives had timed out was stuck, not short of time.
            return [it for it in case.unanswered(TIMEOUT) if not self._from_slurms_signal(it)]
        return [it for it in case.errors or case.exits if not self._from_slurms_signal(it)]

    def _unknown(self, errors: list[Match], fix: str) -> Finding:
        shown = _varied(errors)[:_SHOWN]
        summary = "The job failed for a reason that no rule knows."
        evidence, hosts = [it.text for it in shown], self._hosts(shown[:1])
        return Finding(UNKNOWN, None, evidence, fix, summary, hosts=hosts, places=[*map(_place, shown)])

    def _finding(self, rule: Rule) -> Finding:
        hits, case = self._hits[rule], self._case
        # A port that flapped earlier on another node shows that the fault is not one node's.
        every = [hit.seen for hit in self._all[rule]]
        hosts = self._peers(hits) if rule.blames_the_peer else self._hosts(every)
        if not hosts and rule.weight is Weight.HARDWARE:
            # The kernel's lines name no host, but the process that used the GPU failed first.
            hosts = self._hosts([it for it in case.errors if not SYMPTOM.search(it.text) and "CUDA" in it.text])
        alone = len(hosts) == 1
        if rule.blames_the_peer:
            alone &= case.hosts.count != 1
        else:
            alone &= case.hosts.several and all(it.origin.repeats <= case.hosts.ranks_on_each for it in every)
        if rule.weight is Weight.SLOW:
            alone &= bool(case.with_gpudirect - {*hosts, None})
        node = hosts[0] if alone and CAUSES[rule.cause].blame == NODE and not is_address(hosts[0]) else None
        blame = SITE if CAUSES[rule.cause].blame == NODE and not alone and len(hosts) > 1 else CAUSES[rule.cause].blame
        shown = _varied([hit.seen for hit in hits])[:_SHOWN]
        shown += [it for sign in rule.backed_by for it in case.story.of(sign)[:1]][:_SHOWN_BACKING]
        shown = list({it.text: it for it in shown}.values())
        evidence, says = [it.text for it in shown], hits[0].clue.says or CAUSES[rule.cause].says
        fatal = hits[0].weight is not Weight.SLOW
        return Finding(
            rule.cause, node, evidence, CAUSES[rule.cause].fix, says, blame, fatal, hosts, [*map(_place, shown)]
        )

    def _hosts(self, sightings: Sequence[Match]) -> list[str]:
        for find in (self._case.hosts.of, self._case.hosts.guess):
            if hosts := {host for it in sightings if (host := find(it))}:
                return sorted(hosts)
        return []

    def _peers(self, hits: Sequence[_Hit]) -> list[str]:
        """By the surest kind of line that names any."""
        for clue in dict.fromkeys(
            hit.clue for hit in sorted(hits, key=lambda hit: (hit.weight, "status" in hit.seen.fields))
        ):
            named = [hit.seen.fields.get("peer", "").rstrip(".,") for hit in hits if hit.clue is clue]
            if hosts := {self._case.peer(host) for it in named for host in ([it] if is_address(it) else expand(it))}:
                return sorted(hosts)
        return []


def _varied(sightings: Sequence[Match]) -> list[Match]:
    """One of each wording from each place, and each wording before any comes twice."""
    by_wording: dict[str, dict[object, Match]] = {}
    for it in sightings:
        wording = re.sub(r"^.*NCCL (?:INFO|WARN)|\d", "", message_of(it.text))
        by_wording.setdefault(wording, {}).setdefault((it.source.host, it.origin.host, it.origin.address), it)
    ranked = [(turn, it) for alike in by_wording.values() for turn, it in enumerate(alike.values())]
    return [it for _, it in sorted(ranked, key=lambda pair: pair[0])]


def _place(seen: Match) -> str:
    return f"{seen.source.name}:{seen.order[1]}" if seen.source.lines_are_counted else seen.source.name
