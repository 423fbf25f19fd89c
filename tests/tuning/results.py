"""Stored tuning results, made with no trial."""

from surefoot.tuning import table
from surefoot.tuning.subject import forget_stored, key_of


def store(folder, subject, winner):
    table.add_to(folder, {key_of(subject): table.Result(winner, 8.0, 10.0)})
    forget_stored()
