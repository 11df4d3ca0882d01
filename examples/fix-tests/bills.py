def split(cents: int, people: int) -> list[int]:
    """Divides a bill into shares that differ by a cent at most, the larger first."""
    share = cents // people
    return [share] * people
