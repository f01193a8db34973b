"""Promotion: measure once more, then write one standalone file."""

import hashlib
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from harness.core.bundle import Entry, bundle
from harness.core.events import Promotion
from harness.core.files import kept_notice, write_keeping
from harness.core.records import Record
from harness.core.sources import ENTRY_FILE, Source
from harness.core.statuses import is_final
from harness.core.text import one_line
from harness.errors import HarnessError, UsageError
from harness.evaluate.protocol import Job
from harness.lab import Lab
from harness.lab.rechecks import recheck
from harness.lab.speedups import pair_with_baselines
from harness.lab.upkeep import refresh
from harness.results.speedups import speedup_phrases, tf32_in_words


@dataclass(frozen=True)
class Outcome:
    promoted: bool
    id: str | None
    path: str | None
    reason: str
    kept: str | None = None  # where the file's old content is, if the archive could not make it again


class _Refused(Exception):
    pass


def promote(
    lab: Lab, source_id: str | None, path: Path, force: bool, directives: Sequence[str] = ()
) -> Outcome:
    """Promotes a candidate, by default the leader. `directives` become the file's first lines."""
    if path.is_dir():
        raise UsageError("bad_path", f"{path} is a folder. Name a file with --to, such as submission.py.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UsageError("bad_path", f"Cannot write in {folder}. Name another file with --to.")
    if source_id:
        lab.require_own(source_id)
    try:
        _check_target(lab, path, force)
        source_id = source_id or _leader(lab)
        source = lab.archive.source(source_id)
        previous = _previous(lab, path)
        if previous and previous.source == source_id and _digest_of(path) == previous.digest:
            raise _Refused(f"{source_id} is already promoted to {path.name}, and is no faster than itself.")
        _verify(lab, source)
        reason = _compare(lab, source, _previous(lab, path))  # it may have failed a recheck meanwhile
        pair_with_baselines(lab, source_id)
        record = _passing_record(lab, source)
        reason = f"{reason} {_speedups(record)}".strip()
        text = _file_text(lab, source, record, directives)
        if lab.rules or not text.endswith(source.files[ENTRY_FILE]):
            _check_file(lab, source, text)
        _check_target(lab, path, force)  # minutes may have passed
    except _Refused as refusal:
        return Outcome(False, source_id, None, str(refusal))
    # A file that was promoted for another problem, contract or device is not replaced by a better one.
    ours = {each.digest for each in lab.history().events(Promotion) if each.ranking == lab.ranking}
    kept = write_keeping(path, text, lambda old: _digest_of(old) in ours)
    digest = hashlib.sha256(text.encode()).hexdigest()
    lab.archive.append(
        Promotion(source=source_id, ranking=lab.ranking, score_us=record.score_us or 0, digest=digest)
    )
    return Outcome(True, source_id, str(path), reason + kept_notice(kept), str(kept) if kept else None)


def _digest_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _check_target(lab: Lab, path: Path, force: bool) -> None:
    ours = {promotion.digest for promotion in lab.history().events(Promotion)}
    if not force and (path.is_symlink() or (path.exists() and _digest_of(path) not in ours)):
        raise _Refused(
            f"{path} exists, and is not as a promotion left it. Choose another with --to, or pass --force."
        )


def _leader(lab: Lab) -> str:
    refresh(lab, shapes=False)
    if (leader := lab.leader()) is None:
        raise _Refused(f"No candidate is verified on {lab.ranking.device} yet. Run `harness search` first.")
    return leader.id


def _previous(lab: Lab, path: Path) -> Promotion | None:
    """The faster of the last promotion made here and the one in the file, which may have been imported.

    One whose kernel has since failed sets no bar.
    """
    standing = [
        (record.score_us, promotion)
        for promotion in lab.history().events(Promotion)
        if promotion.ranking == lab.ranking and (record := lab.record(promotion.source)) and record.score_us
    ]
    digest = _digest_of(path)
    in_file = [each for each in standing if each[1].digest == digest]
    own = [each for each in standing if each[1].site == lab.archive.site]
    return min(in_file[-1:] + own[-1:], key=lambda each: each[0], default=(0.0, None))[1]


def _verify(lab: Lab, source: Source) -> None:
    known = lab.record(source.id)
    if not known or not is_final(known):
        lab.ensure_baseline()
        # Otherwise `contend` verifies it, which measures it too.
        if not (known and known.status == "ok" and not known.verified and lab.measured_here(source.id)):
            lab.say(f"Measuring {source.id[:8]} again.")
            verdict = lab.measure(source, verify=bool(known and known.verified))
            if verdict.status == "inconclusive":
                message = f"The machine gave no verdict: {verdict.message} Try again."
                raise HarnessError("inconclusive", message)
        recheck(lab, shapes=False)  # it is about to meet the leader
        lab.contend(source, verify_anyway=True)
    _passing_record(lab, source)
    if not lab.measured_here(source.id, verified=True):
        raise _Refused(f"{source.id} could not be verified on this machine. Try again when it is idle.")


def _passing_record(lab: Lab, source: Source) -> Record:
    record = lab.stored_record(source.id)
    if record.status != "ok":
        raise _Refused(f"{source.id} is {record.status}: {record.message}")
    return record


def _speedups(record: Record) -> str:
    return f"Speed: {'; '.join(phrases)}." if (phrases := speedup_phrases(record)) else ""


def _compare(lab: Lab, source: Source, previous: Promotion | None) -> str:
    if previous is None:
        return "It is verified, and it is the first promotion."
    if previous.source == source.id:
        return "It is the kernel promoted before, verified again."
    comparison = lab.compare(source, lab.archive.source(previous.source))
    if comparison is None:
        if lab.stored_record(previous.source).status != "ok":
            return f"It is verified, and {previous.source}, promoted before, now fails."
        message = lab.stored_record(source.id).message
        raise _Refused(f"The paired measurement against {previous.source} did not finish. {message}".strip())
    figures = f"{comparison.ratio:.3f} of its time, p = {comparison.p_value:.2g}"
    if not comparison.gain:
        raise _Refused(
            f"{source.id} is not measurably faster than {previous.source}, promoted before ({figures})."
        )
    return f"It is faster than {previous.source}, promoted before ({figures})."


def _check_file(lab: Lab, source: Source, text: str) -> None:
    """The file is what the user will run, so it is evaluated too."""
    lab.say("Checking the standalone file.")
    verdict = lab.ask(Job(Source({ENTRY_FILE: text}), verify=True, label=source.id))
    if (verdict.status, verdict.stage) == ("wrong", "robustness"):
        # It passed the tests, so the fault is the kernel's. Another try must not pass it by luck.
        lab.store_verdict(source.id, verdict)
    if verdict.status != "ok":
        raise _Refused(f"As one file it is {verdict.status}: {verdict.message}")


def _file_text(lab: Lab, source: Source, record: Record, directives: Sequence[str]) -> str:
    if directives:  # the contest's server has the problem's modules, and keeps no cache
        return bundle(source, [*directives, *_header(lab, record, Entry())])
    entry = lab.problem.entry(lab.backend_info.verified_forms)
    # Read as text: importing it would bring in torch.
    nvrtc_cache = (files("harness") / "evaluate/worker/nvrtc_cache.py").read_text(encoding="utf-8")
    return bundle(source, _header(lab, record, entry), lab.problem.support_files(), entry, nvrtc_cache)


def _header(lab: Lab, record: Record, entry: Entry) -> list[str]:
    versions = ", ".join(
        f"{name} {version}" for name, version in lab.backend_info.environment.versions.items()
    )
    speedups = [phrase.replace("×", "x") for phrase in speedup_phrases(record)]
    # Python takes "coding:" in the first two lines for an encoding, so they hold nobody else's text.
    paragraphs = [
        f"Candidate {record.id}, promoted by Kernel Harness.",
        f"Use: import {' or '.join(entry.names)} from this file.",
        f"Problem {record.problem}, {lab.ranking.contract} contract, on {record.device} ({versions}).",
        f"Geometric mean {record.score_us:,.1f} us.",
        *(f"Speed: {phrase}." for phrase in speedups),
        tf32_in_words(record.tf32),
        f"Verified: {lab.backend_info.verified_by}" if lab.backend_info.verified_by else "",
        *entry.notes,
        *([] if lab.rules else [f"Idea {record.idea}. {record.note}"]),  # a note could break a server's rules
    ]
    return [f"# {line}" for paragraph in paragraphs for line in textwrap.wrap(one_line(paragraph), 108)]
