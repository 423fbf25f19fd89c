"""What there is to tune for a deployment, the kernels that its stored winners need, and the results gone stale."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from surefoot.deploy.deployment import Deployment
from surefoot.runtime.variant import Variant
from surefoot.tuning import table
from surefoot.tuning.subject import Subject, key_of, outdated, winner_of


class StaleResult(NamedTuple):
    table: str
    gpu: str
    subject: str
    shape: str

    def describe(self) -> str:
        return f"{self.subject} ({self.shape}) on {self.gpu}, in {self.table}"


def subjects_of(deployment: Deployment, names: Collection[str] = ()) -> list[Subject]:
    """Those of the operators with these names, or with no names, of all but the optional ones.

    Layers that differ in nothing that the kernels' speed depends on are tuned once.
    """
    specs = (
        [(operator, spec) for operator, spec in deployment if operator.name in names]
        if names
        else deployment.required()
    )
    return _distinct(each for operator, spec in specs for each in operator.subjects(spec, deployment.gpu))


def winning_variants(deployment: Deployment, results: Mapping[table.Key, table.Result]) -> list[Variant]:
    """For any model of GPU in the table that takes this deployment's kernels."""
    found: list[Variant] = []
    for subject in _subjects_of_every_form([deployment]) if results else []:
        _, *place = key_of(subject)
        for (_, *other), result in results.items():
            if other == place and (winner := winner_of(subject, result)):
                found += winner.variants
    return found


def stale_results(deployments: Sequence[Deployment], folders: Iterable[Path]) -> list[StaleResult]:
    """Those for the deployments' shapes that no longer apply, since the kernels or the candidates have changed."""
    found = {key: folder / table.FILE for folder in folders for key in table.results_in(folder)}
    keys = outdated(_subjects_of_every_form(deployments), found) if found else []
    return [StaleResult(str(found[key]), key.gpu, key.title, key.bucket) for key in keys]


def _subjects_of_every_form(deployments: Iterable[Deployment]) -> list[Subject]:
    return _distinct(
        subject
        for deployment in deployments
        if not deployment.is_catalogue  # whose counts of heads are stand-ins
        for operator, spec in deployment
        for form in operator.forms(spec)
        for subject in operator.subjects(form, deployment.gpu)
    )


def _distinct(subjects: Iterable[Subject]) -> list[Subject]:
    return list({key_of(subject): subject for subject in subjects}.values())
