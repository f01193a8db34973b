"""What a pairing with a baseline shows, and the words for it. Only a pairing can call a kernel faster."""

from collections.abc import Mapping

from harness.core.records import PairedSpeedup, Pairing, Record
from harness.core.text import times
from harness.results.significance import bounded_ratio, is_beyond_doubt

BASELINES = {"reference": "the reference", "compiled": "torch.compile of the reference"}
LEAST_DIFFERENCE = 1.03  # two copies of one function can stay this far apart, row after row


def paired_speedup(pairing: Pairing) -> PairedSpeedup:
    """Of the challenger over the incumbent, in a pairing that finished."""
    time = bounded_ratio(pairing)
    differs = max(time.ratio, 1 / time.ratio) > LEAST_DIFFERENCE and is_beyond_doubt(pairing)
    outcome = ("faster" if time.ratio < 1 else "slower") if differs else "level"
    return PairedSpeedup(1 / time.ratio, 1 / time.high, 1 / time.low, outcome)


def factor(ratio: float) -> str:
    """A gain of half a percent can take the lead, and must not read as 1.00×."""
    return f"{ratio:.3f}×" if 1 < ratio < 1.01 else times(ratio)


def against(ratio: float, baseline: str) -> str:
    """`ratio` is the baseline's time over the kernel's."""
    if abs(ratio - 1) < 0.0005:
        return f"as fast as {baseline}"
    if ratio > 1:
        return f"{factor(ratio)} faster than {baseline}"
    return f"{factor(1 / ratio)} slower than {baseline}"


def in_single_timings(ratio: float, baseline: str) -> str:
    return f"{factor(ratio)} the speed of {baseline}, in single timings"


def short_speedup(record: Record) -> str:
    """For a table. A ratio of single timings is marked with a tilde."""
    if is_level(record):
        return "level"
    return ("~" if is_unpaired(record) else "") + times(record.speedup)


def is_level(record: Record) -> bool:
    """Whether its pairing with the reference showed no clear difference."""
    return "reference" in record.paired and record.paired["reference"].outcome == "level"


def is_unpaired(record: Record) -> bool:
    """Whether its `speedup` is only a ratio of single timings."""
    return bool(record.speedup) and not record.is_reference and "reference" not in record.paired


def speedup_phrases(record: Record) -> list[str]:
    """One for each baseline that it has been measured against."""
    phrases = []
    if paired := record.paired.get("reference"):
        phrases.append(_in_words(paired, BASELINES["reference"]))
    elif record.speedup and not record.is_reference:
        phrases.append(in_single_timings(record.speedup, BASELINES["reference"]))
    if paired := record.paired.get("compiled"):
        if paired.outcome == "faster":
            phrases.append(_in_words(paired, BASELINES["compiled"]))
        else:
            phrases.append(f"does not beat {BASELINES['compiled']}: {_in_words(paired, 'it')}")
    elif record.compile_failure:
        phrases.append(f"{BASELINES['compiled']} could not be timed")
    return phrases


def tf32_in_words(tf32: Mapping[str, bool]) -> str:
    """Empty if the settings are not known."""
    names = {"matmul": "matrix products", "convolution": "convolutions"}
    parts = [f"{'on' if tf32[key] else 'off'} for {name}" for key, name in names.items() if key in tf32]
    return f"The reference ran with TF32 {' and '.join(parts)}." if parts else ""


def _in_words(paired: PairedSpeedup, baseline: str) -> str:
    if paired.outcome in ("faster", "slower"):
        return against(paired.ratio, baseline)
    bounds = f"({times(paired.low)} to {times(paired.high)})"
    if paired.high * LEAST_DIFFERENCE < 1:
        return f"probably slower than {baseline} {bounds}"
    if paired.low > LEAST_DIFFERENCE:
        return f"a gain over {baseline} that noise could still explain {bounds}"
    return f"no clear difference from {baseline} {bounds}"
