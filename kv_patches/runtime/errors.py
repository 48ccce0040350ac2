"""The one error that the package raises at start-up."""


class StartupRefused(RuntimeError):
    """The server would run without a patch that it was asked to have. The message has the remedy."""
