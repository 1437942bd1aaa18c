"""The exceptions that the package raises."""


class DefinitionError(ValueError):
    """An op's definition is wrong. Raised where the op is defined."""


class CompileError(RuntimeError):
    """A build failed. The message holds the compiler's own, and the user's line."""


class CallError(RuntimeError, ValueError):
    """An op was called with arguments that do not fit it. Raised before any launch."""


class BundleError(RuntimeError, ValueError):
    """A bundle is damaged, or cannot be written or used here."""
