"""The exception that lowbit raises for errors that the user can fix."""


class LowbitError(Exception):
    """An error that the user can fix. The message states the cause and the fix."""


def format_install_hint(package: str, extra: str) -> str:
    """Return the sentence that ends the error for a missing optional dependency."""
    return f"Run 'pip install {package}', or install lowbit with its '{extra}' extra."
