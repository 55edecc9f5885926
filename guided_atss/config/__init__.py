"""Finding, loading, overriding and checking configs."""
