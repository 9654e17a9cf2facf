"""The plan: what was declared before the run."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from .design import Cell, cell_key, describe, digest

_FIXED = {
    "seed": "random_state",
    "generator": "generator (its code, or a value that it reads)",
    "truth": "truth",
    "stream": "stream",
    "shared": "list of shared factors",
    "aims": "statement of aims",
    "measures": "list of measures",
    "comparator": "comparator",
    "interval": "interval rule",
}


@dataclass(frozen=True)
class Plan:
    """Aims, mechanisms, estimands, methods and measures (Morris, White and Crowther, 2019).

    Attributes
    ----------
    seed : int
        The root of every random stream.
    generator, truth : str
        Fingerprints of their code.
    methods : dict
        Each method's fingerprint.
    cells : tuple of dict
        The design.
    stopping : str
        The rule of a sequential run.
    post_hoc : tuple of str
        The cells, methods and replicates that were added after the first run.
    """

    aims: str
    seed: int
    n_replicates: int
    stream: str
    shared: tuple[str, ...]
    cells: tuple[Cell, ...]
    generator_name: str
    generator: str
    truth: str
    methods: dict[str, str]
    measures: tuple[str, ...]
    comparator: str | None
    interval: str
    moments: tuple[str, ...]
    stopping: str = ""
    post_hoc: tuple[str, ...] = ()

    @property
    def factors(self) -> list[str]:
        """The names of the factors."""
        return list(self.cells[0])

    @property
    def hash(self) -> str:
        """A hash of all that was declared, apart from the number of replicates."""
        fixed = [getattr(self, name) for name in _FIXED]
        return digest([fixed, self.methods, sorted(map(cell_key, self.cells))])[:16]

    @property
    def code_label(self) -> str:
        """The ``version`` by which a study vouches that its functions are this plan's."""
        label = self.generator.removeprefix("version ")
        return label if label != self.generator else label[:8]

    def with_code_of(self, earlier: Plan, *, truth: bool) -> Plan:
        """Take the functions to be those of an earlier plan; the `truth` too, if it is one."""
        return replace(
            self,
            generator=earlier.generator,
            truth=earlier.truth if truth else self.truth,
            methods={name: earlier.methods.get(name, code) for name, code in self.methods.items()},
        )

    def extending(self, earlier: Plan, where: str) -> Plan:
        """Return this plan with its additions marked, or refuse one that is no extension."""
        keys = set(map(cell_key, self.cells))
        changes = [
            f"the {label} differs"
            for name, label in _FIXED.items()
            if getattr(self, name) != getattr(earlier, name)
        ]
        changes += [
            f"the method {name!r} {'has changed' if name in self.methods else 'is missing'}"
            for name, code in earlier.methods.items()
            if self.methods.get(name) != code
        ]
        if lost := [cell for cell in earlier.cells if cell_key(cell) not in keys]:
            changes.append(f"the design lacks the cell ({describe(lost[0])})")
        if changes:
            vouched = self.with_code_of(earlier, truth=False)
            advice = (vouched.hash != self.hash or self.truth != earlier.truth) * (
                " Another Python version also changes how code looks. If you are sure that the "
                f"functions compute what they did, pass Study(version={earlier.code_label!r})."
            )
            raise ValueError(
                f"The store {where} belongs to another plan ({earlier.hash}, not {self.hash}): "
                f"{'; '.join(changes)}. Choose another store, or restore the plan. Cells, methods "
                f"and replicates may be added.{advice}"
            )
        known = set(map(cell_key, earlier.cells))
        added = [f"cell {describe(cell)}" for cell in self.cells if cell_key(cell) not in known]
        added += [f"method {name}" for name in self.methods if name not in earlier.methods]
        foreseen = self.stopping and self.stopping == earlier.stopping
        if self.n_replicates > earlier.n_replicates and not foreseen:
            added.append(f"replicates {earlier.n_replicates} to {self.n_replicates - 1}")
        count = max(self.n_replicates, earlier.n_replicates)
        return replace(self, n_replicates=count, post_hoc=(*earlier.post_hoc, *added))

    def as_dict(self) -> dict[str, object]:
        """Return the fields as JSON values."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
