"""The engine's tuning constants. None of them changes a result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """How work is cut up, how often it is saved, and how closely a store checks a study."""

    #: A task is long enough to hide the cost of sending it, and short enough to lose in a kill.
    task_seconds: float = 0.5
    task_bytes: int = 2**25
    #: A task is at most this many times the one before, whose timing may be a fluke.
    task_growth: int = 16

    #: Finished rows are written after this time or at this size, whichever comes first.
    checkpoint_seconds: float = 0.4
    checkpoint_bytes: int = 2**25
    #: Or after this much work: workers deliver in bursts, and the next task may be an hour away.
    most_unsaved_seconds: float = 2.0

    #: Under a timeout, a worker's child process waits this long for another task.
    idle_seconds: float = 10.0
    #: A worker looks this often whether its parent still lives.
    orphan_seconds: float = 0.2

    #: Data sets are sampled in this many cells, spread over the design.
    spread_cells: int = 4
    #: Cells with a level of text that those lack are sampled too, up to this many in all.
    most_sampled_cells: int = 12
    #: A difference is taken for a change once this many calls have given the same new value.
    most_calls: int = 5
    #: An output that never repeats has changed if its stored value is `noise_ranges` ranges of
    #: `noise_calls` new values away from them all. Normal noise gets so far twice in 10,000 times.
    noise_calls: int = 3
    noise_ranges: int = 50

    #: An audit runs this many replicates, or one in each cell if that is more. It so finds 95% of
    #: the changes that touch one row in a hundred.
    audit_replicates: int = 300
    #: It ends sooner once it has both taken this long and covered this share of the stored rows.
    audit_seconds: float = 10.0
    audit_share: float = 0.05
    #: An output that differs has changed if so many further calls repeat their new values.
    audit_repeats: int = 30


TUNING = Tuning()
