"""What there is to tune for a deployment, and the kernels that its stored winners need."""

from collections.abc import Iterable, Mapping

from surefoot.attention.spec import AttentionSpec
from surefoot.attention.tuning import subjects_for
from surefoot.deploy.deployment import Deployment, forms_of
from surefoot.devices import Gpu
from surefoot.runtime.variant import Variant
from surefoot.sampling.tuning import SamplerBackends
from surefoot.tuning.subject import Subject, key_of, winner_of
from surefoot.tuning.table import Key, Result


def subjects_of(deployment: Deployment) -> list[Subject]:
    """Layers that differ in nothing that the kernels' speed depends on are tuned once."""
    return [*_attention_subjects(deployment.specs, deployment.gpu), SamplerBackends(deployment.vocab, deployment.gpu)]


def winning_variants(deployment: Deployment, results: Mapping[Key, Result]) -> list[Variant]:
    """For any model of GPU in the table that takes this deployment's kernels."""
    found: list[Variant] = []
    forms = [form for spec in deployment.specs for form in forms_of(spec)]
    for subject in _attention_subjects(forms, deployment.gpu) if results else []:
        _, *place = key_of(subject)
        for (_, *other), result in results.items():
            if other == place and (winner := winner_of(subject, result)):
                found += winner.variants
    return found


def _attention_subjects(specs: Iterable[AttentionSpec], gpu: Gpu) -> list[Subject]:
    return list({key_of(subject): subject for spec in specs for subject in subjects_for(spec, gpu)}.values())
