"""Walking parsed JSON."""


def leaves(value, path=()):
    """Each plain value, after the keys and indices that lead to it."""
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(inner, (*path, key))
