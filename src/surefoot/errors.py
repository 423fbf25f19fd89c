"""The errors Surefoot raises. A message names the argument or setting, what was found, and what is needed."""


class SurefootError(Exception):
    """The base of every error that Surefoot raises."""


class InputError(SurefootError, ValueError):
    """An argument is wrong, or asks for something that cannot be served."""


class WorkspaceError(SurefootError):
    """A workspace, or the ceiling on its size, is too small or unusable."""


class BundleError(SurefootError):
    """A kernel cannot be found, built or loaded."""


class SettingsError(SurefootError):
    """An environment variable has a value that cannot be used."""
